import io
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from saved_samples import (
    BARE_SAMPLES,
    FIXTURE,
    GRANITE_IDS,
    GRANITE_TOKENS,
    SAMPLES,
    SAMPLES_OF_VERSION_2,
    VERSION_1,
    VERSION_2,
    described,
    every_kind,
    sample,
    saved_and_loaded,
)

from routed_experts import FormatError, RoutedExperts, Sample, load, save, share_prefixes

VERSION_KEY = "routed_experts.format_version"


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "samples.parquet", iter(SAMPLES))
    return tmp_path / "samples.parquet"


def test_every_kind_of_sample_comes_back_as_it_went_in(path):
    assert described(load(path)) == described(SAMPLES)
    assert list(load(str(path))) == list(load(io.BytesIO(path.read_bytes()))) == SAMPLES


@pytest.mark.parametrize(
    ("stored", "saved"),
    [(VERSION_1, BARE_SAMPLES), (VERSION_2, SAMPLES_OF_VERSION_2), (FIXTURE, SAMPLES)],
    ids=["1", "2", "3"],
)
def test_the_stored_file_of_each_version_opens(stored, saved):
    assert described(load(stored)) == described(saved)


def test_shared_rows_are_saved_whole_and_are_not_joined(path, monkeypatch):
    # The prompt's ids fit uint8, and only some completions' do.
    group = [sample([*GRANITE_IDS[:900], *np.full((2, 24, 8), last)], 903) for last in (5, -1, 300)]
    shared = share_prefixes(group)
    assert all(len(each.routing_parts) > 1 for each in shared)
    with monkeypatch.context() as patch:
        patch.delattr(Sample, "routing")
        save(path, shared)
    assert list(load(path)) == group
    assert pq.read_table(path)["routing_stored_as"].to_pylist() == ["uint8", "int8", "int16"]


def test_the_file_is_plain_parquet_with_the_narrowest_ids(path):
    metadata = pq.read_metadata(path)
    assert metadata.metadata[VERSION_KEY.encode()] == b"3"
    assert {metadata.row_group(0).column(index).compression for index in range(metadata.num_columns)} == {"ZSTD"}
    for row, (saved, stored_as) in zip(pq.read_table(path).to_pylist(), every_kind(), strict=True):
        assert (row["token_ids"], row["routing_stored_as"]) == (saved.token_ids.tolist(), stored_as)
        if stored_as is not None:
            ids = np.frombuffer(row["routing"], stored_as).reshape(row["routing_shape"])
            np.testing.assert_array_equal(ids, saved.routing)


@st.composite
def samples(draw):
    low, high = draw(st.sampled_from([(0, 255), (-1, 127), (-1, 128), (0, 256), (-1, 32767)]))
    shape = draw(st.tuples(st.integers(0, 5), st.integers(1, 3), st.integers(1, 3)))
    ids = draw(arrays(np.int16, shape, elements=st.integers(low, high)))
    dtype = draw(st.sampled_from(["int16", "uint8"])) if high == 255 else "int16"
    start, padding = draw(st.integers(0, 3)), draw(st.integers(0, min(1, len(ids))))
    routing = RoutedExperts.from_numpy(ids, dtype=dtype, start=start, padding=padding)
    count = start + len(ids) + draw(st.integers(0, 1 - padding))
    token_ids = draw(arrays(np.int32, count, elements=st.integers(0, 2**31 - 1)))
    generated, logprobs = draw(arrays(bool, count)), draw(arrays(np.float32, count))
    known = {"generated": generated, "logprobs": np.where(generated, logprobs, 0)}
    known = {name: array for name, array in known.items() if draw(st.booleans())}
    return Sample(token_ids, draw(st.sampled_from([routing, routing, None])), **known)


@settings(max_examples=50)
@given(st.lists(samples(), max_size=4))
def test_round_trip(tmp_path, saved):
    save(tmp_path / "random", saved)
    assert described(load(tmp_path / "random")) == described(saved)


def test_granite_takes_a_third_of_int16(tmp_path):
    save(tmp_path / "granite", [sample(GRANITE_IDS, len(GRANITE_TOKENS))])
    assert 3 * (tmp_path / "granite").stat().st_size <= GRANITE_IDS.astype(np.int16).nbytes


def test_order_holds_across_row_groups(tmp_path):
    saved = [sample(np.full((1024, 512, 8), index), 1025) for index in range(5)]
    save(tmp_path / "large", saved)
    assert pq.read_metadata(tmp_path / "large").num_row_groups > 1
    assert list(load(tmp_path / "large")) == saved


def groups(count, size, system_prompt, layers):
    """Each sample has 8,192 prompt tokens, of which some begin every group, and 512 of its own. No id compresses."""
    random = np.random.default_rng(0)
    shared = random.integers(0, 256, (system_prompt, layers, 8), np.uint8)
    for _ in range(count):
        prompt = np.concatenate([shared, random.integers(0, 256, (8192 - system_prompt, layers, 8), np.uint8)])
        for _ in range(size):
            ids = np.concatenate([prompt, random.integers(0, 256, (512, layers, 8), np.uint8)])
            yield Sample(np.arange(len(ids)), ids)


@pytest.mark.parametrize(("size", "system_prompt", "layers"), [(16, 0, 48), (16, 4096, 16), (16, 0, 4), (48, 0, 16)])
def test_a_group_stores_its_prompt_once(tmp_path, size, system_prompt, layers):
    count = 96 // size if layers < 48 else 2
    save(tmp_path / "groups", groups(count, size, system_prompt, layers))
    distinct_rows = system_prompt + count * (8192 - system_prompt + size * 512)
    assert (tmp_path / "groups").stat().st_size <= 1.3 * distinct_rows * layers * 8
    pairs = zip(load(tmp_path / "groups"), groups(count, size, system_prompt, layers), strict=True)
    assert all(loaded == saved for loaded, saved in pairs)


def test_a_sample_without_routing_does_not_split_its_group_and_rows_stand_alone(tmp_path):
    group = list(groups(1, 16, 0, 24))
    group.insert(8, Sample(np.arange(8192), None))
    save(tmp_path / "group", group)
    assert (tmp_path / "group").stat().st_size <= 1.1 * 16384 * 24 * 8
    pq.write_table(pq.read_table(tmp_path / "group").take([12, 8, 3]), tmp_path / "shuffled")
    assert list(load(tmp_path / "shuffled")) == [group[12], group[8], group[3]]


def test_no_samples_make_an_empty_file():
    assert saved_and_loaded([]) == []


class ShortWrites(io.RawIOBase):
    """As a socket may, it takes only a part of what it is given."""

    def __init__(self):
        self.received = io.BytesIO()
        self.getvalue = self.received.getvalue

    def write(self, data):
        return self.received.write(data[:100])


@pytest.mark.parametrize("kind", [io.BytesIO, ShortWrites])
def test_an_open_file_is_written_and_left_open(kind):
    save(complete := kind(), SAMPLES)
    assert (complete.closed, described(load(io.BytesIO(complete.getvalue())))) == (False, described(SAMPLES))


def test_a_text_file_is_refused():
    with pytest.raises(TypeError, match="'wb'"):
        save(io.StringIO(), SAMPLES)


@pytest.mark.native
@pytest.mark.parametrize("call", ["list(rx.load(sys.argv[1]))", "rx.save(sys.argv[1], [rx.Sample([1], None)])"])
def test_ctrl_c_while_pandas_is_imported_is_not_lost(path, call):
    program = f"""if True:
        import signal, sys, routed_experts as rx
        class Interrupt:
            def find_spec(self, name, *_):
                if name == "pandas":
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, Interrupt())
        try:
            {call}
        except KeyboardInterrupt:
            sys.exit(7)"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 7


@pytest.mark.native
def test_a_killed_save_leaves_the_old_file(path):
    program = """if True:
        import os, sys, routed_experts as rx
        def samples():
            yield from [rx.Sample(range(1_000_000), None)] * 2
            os._exit(9)
        rx.save(sys.argv[1], samples())"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 9
    assert list(load(path)) == SAMPLES
    assert pq.read_table(path.parent).num_rows == len(SAMPLES)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_a_file_can_be_rewritten_from_itself_through_a_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    save(link, (saved for saved in load(link) if saved.routing is None))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert list(load(path)) == [saved for saved in SAMPLES if saved.routing is None]


@pytest.mark.parametrize(
    ("samples", "message"),
    [([SAMPLES[0], SAMPLES[0].routing], r"samples\[1\].*RoutedExperts"), ([None], "NoneType"), (SAMPLES[0], "one")],
)
def test_only_samples_are_saved(path, samples, message):
    with pytest.raises(TypeError, match=message):
        save(path, samples)
    assert list(load(path)) == SAMPLES


def test_errors_of_the_system_stay_what_they_are(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="wanted"):
        save(tmp_path / "absent" / "wanted", SAMPLES)


def test_without_pyarrow_the_error_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for call in (lambda: load(path), lambda: save(path, [])):
        with pytest.raises(ImportError, match=r"\[parquet\]"):
            call()


@pytest.mark.native
def test_no_changed_byte_gives_other_samples(tmp_path):
    saved = [Sample(each.token_ids, each.routing, logprobs=each.logprobs) for each in (SAMPLES[4], SAMPLES[1])]
    save(tmp_path / "small", saved)
    whole, refusals = (tmp_path / "small").read_bytes(), 0
    for position in range(len(whole)):
        # 0x12 turns one valid encoding into another in a page header, which Parquet's checksums do not cover.
        for bits in (0x04, 0x12):
            damaged = bytearray(whole)
            damaged[position] ^= bits
            try:
                loaded = list(load(io.BytesIO(damaged)))
            except FormatError:
                refusals += 1
            else:
                # Damage to the name of an empty column of ours makes it the user's, so `extra` is left out.
                assert [each[:3] for each in described(loaded)] == described(saved), (position, bits)
    assert refusals > len(whole)


def test_other_readers_can_verify_the_pages(path):
    damaged = bytearray(path.read_bytes())
    damaged[pq.read_metadata(path).row_group(0).column(2).data_page_offset + 1000] ^= 1
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(io.BytesIO(damaged), page_checksum_verification=True)


@pytest.mark.parametrize("end", [0, 4, 100, -1, -9])
def test_a_cut_off_file(path, end):
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(FormatError, match="damaged"):
        load(path)


def test_a_newer_version_is_refused_by_the_file_and_by_its_rows(path):
    table = pq.read_table(path)
    newer_rows = table.set_column(0, "format_version", pa.array([4] * len(table))).drop_columns("routing")
    for newer in (table.replace_schema_metadata({VERSION_KEY: "4"}), newer_rows.replace_schema_metadata()):
        pq.write_table(newer, path)
        with pytest.raises(FormatError, match="upgrade") as caught:
            list(load(path))
        assert (caught.value.field, caught.value.expected, caught.value.got) == ("format_version", 3, 4)


def test_another_table_is_named_as_such(path):
    pq.write_table(pa.table({"prompt": ["a"]}), path)
    with pytest.raises(FormatError, match="prompt"):
        load(path)


def test_loaded_rows_are_checked(path):
    table = pq.read_table(path).drop_columns("checksum")
    starts = table["routing_start"].to_pylist()
    starts[2] -= 1
    pq.write_table(table.drop_columns("routing_start").append_column("routing_start", [starts]), path)
    loaded = load(path)
    assert [next(loaded), next(loaded)] == SAMPLES[:2]
    with pytest.raises(FormatError, match=r"row 2 .* 10 tokens"):
        next(loaded)
