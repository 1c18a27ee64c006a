"""However `save` fails, the old file is untouched, and the samples that it consumed are kept."""

import errno
import io
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from saved_samples import SAMPLES, described

from routed_experts import Sample, load, save
from routed_experts._parquet import draft

# With two samples in a row group, the file needs a new column after its first row group.
NEW = [Sample([n, 5], [[[n, 9]]], extra={"step": n, **({"late": "a"} if n == 3 else {})}) for n in range(5)]
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs modes, pipes or resource limits")


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(draft, "_ROW_GROUP_BYTES", 2000)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """An old file, in the folder that also stands in for the temporary one."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    save(tmp_path / "old.parquet", SAMPLES)
    return tmp_path / "old.parquet"


def failing(samples, error):
    yield from samples
    raise error


def rescued(error, old):
    """The samples in the files that the error's notes name, which must be all that is left beside the old file."""
    paths = [Path(note.partition(" so far in ")[2]) for note in getattr(error, "__notes__", [])]
    assert set(old.parent.iterdir()) == {old, *paths}
    return [sample for path in paths for sample in load(path)]


@pytest.mark.parametrize("consumed", [0, 1, 2, 5])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, SystemExit, MemoryError])
def test_a_generator_that_raises(path, error, consumed):
    with pytest.raises(error) as caught:
        save(path, failing(NEW[:consumed], error))
    assert described(rescued(caught.value, path)) == described(NEW[:consumed])
    assert len(getattr(caught.value, "__notes__", [])) == min(1, consumed)
    assert described(load(path)) == described(SAMPLES)
    assert pq.read_table(path.parent).num_rows == len(SAMPLES)


def test_an_item_that_is_no_sample(path):
    with pytest.raises(TypeError, match=r"samples\[5\]") as caught:
        save(path, [*NEW, None])
    assert described(rescued(caught.value, path)) == described(NEW)


def test_two_failures_keep_two_files(path):
    for consumed in (1, 2):
        with pytest.raises(RuntimeError):
            save(path, failing(NEW[:consumed], RuntimeError))
    assert sorted(len(list(load(each))) for each in path.parent.iterdir()) == [1, 2, len(SAMPLES)]


@pytest.mark.parametrize(("owner", "name"), [(os, "fsync"), (Path, "replace")])
def test_a_file_that_cannot_take_its_place(path, monkeypatch, owner, name):
    def refuse(*_):
        raise OSError(errno.EBUSY, "busy")

    monkeypatch.setattr(owner, name, refuse)
    with pytest.raises(OSError, match="busy") as caught:
        save(path, iter(NEW))
    assert (described(rescued(caught.value, path)), list(load(path))) == (described(NEW), SAMPLES)


@pytest.mark.native
def test_ctrl_c_at_any_line_of_the_draft_loses_no_sample_and_repeats_none(path):
    old = path.read_bytes()

    def interrupt_at(wanted):
        places = set()

        def trace(frame, event, _):
            if frame.f_code.co_filename != draft.__file__:
                return None
            places.add((frame.f_lineno, event, len(consumed), frame.f_back.f_lineno))
            if len(places) > wanted:
                raise KeyboardInterrupt  # which also ends the tracing
            return trace

        return trace

    def consuming():
        for sample in NEW[1:]:
            consumed.append(sample)
            yield sample

    for wanted in count(0, 3):
        consumed, tracer = [], sys.gettrace()
        sys.settrace(interrupt_at(wanted))
        try:
            save(path, consuming())
            break
        except KeyboardInterrupt as error:
            kept, notes = rescued(error, path), getattr(error, "__notes__", [])
        finally:
            sys.settrace(tracer)
        assert (described(kept), len(notes) <= 1, path.read_bytes()) == (described(consumed), True, old), wanted
        for each in set(path.parent.iterdir()) - {path}:
            each.unlink()
    assert (wanted > 100, described(load(path))) == (True, described(NEW[1:]))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=["second ctrl-c", "full"])
def test_segments_that_cannot_be_joined_are_kept_apart(path, monkeypatch, error):
    monkeypatch.setattr(draft, "load", lambda _: failing([], error))
    with pytest.raises(type(error)) as caught:
        save(path, iter(NEW))
    assert (described(rescued(caught.value, path)), len(caught.value.__notes__)) == (described(NEW), 2)


@on_posix
@pytest.mark.native
def test_a_disk_that_fills_leaves_the_old_file_and_nothing_broken(path):
    program = """if True:
        import resource, sys, numpy as np, routed_experts as rx
        resource.setrlimit(resource.RLIMIT_FSIZE, (12 << 20, 12 << 20))
        tokens = (np.random.default_rng(n).integers(0, 2**31, 2**20) for n in range(5))
        rx.save(sys.argv[1], (rx.Sample(each, None) for each in tokens))"""
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (done.stderr.count("Traceback"), "File too large" in done.stderr.splitlines()[-1]) == (1, True), done.stderr
    assert (list(path.parent.iterdir()), list(load(path))) == ([path], SAMPLES)


@on_posix
def test_rescued_samples_are_as_private_as_the_old_file(path):
    path.chmod(0o600)
    for target in (path, io.BytesIO()):
        with pytest.raises(RuntimeError):
            save(target, failing(NEW, RuntimeError))
    assert [each.stat().st_mode & 0o777 for each in path.parent.iterdir()] == [0o600] * 3


def test_a_path_that_cannot_be_written_fails_before_a_sample_is_consumed(tmp_path):
    samples = iter(NEW)
    for target in (tmp_path, tmp_path / "absent" / "file"):
        with pytest.raises(OSError, match=target.name):
            save(target, samples)
    assert list(samples) == NEW


def test_an_open_file_gets_nothing_from_a_failed_save(path):
    with pytest.raises(RuntimeError) as caught:
        save(file := io.BytesIO(), failing(NEW, RuntimeError))
    assert (file.getvalue(), described(rescued(caught.value, path))) == (b"", described(NEW))


def test_an_open_file_that_breaks_loses_no_sample(path):
    class Upload:
        def write(self, data):
            raise ConnectionResetError

    with pytest.raises(ConnectionResetError) as caught:
        save(Upload(), iter(NEW))
    assert described(rescued(caught.value, path)) == described(NEW)


@on_posix
def test_a_pipe_gets_a_whole_file_with_its_late_column(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        save(pipe, iter(NEW))
    assert described(load(io.BytesIO(received.result()))) == described(NEW)
