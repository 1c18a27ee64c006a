"""What a trajectory allocates, and what it does when it cannot."""

import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import routed_experts as rx
from exhaustion import is_out_of_memory
from routed_experts import RoutedExperts, Trajectory


def rows(count, start=0, layers=2, first_id=1):
    return RoutedExperts.from_numpy(np.broadcast_to(first_id + np.arange(8), (count, layers, 8)), start=start)


def traced(work):
    """The bytes that Python and numpy still hold for the result of `work`, and their peak."""
    tracemalloc.start()
    try:
        _result = work()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rewritten", [0, 1])
def test_a_kept_chain_of_forks_grows_linearly(rewritten):
    def chain(count):
        forks, tokens = [Trajectory()], np.zeros(count * 10, np.int64)
        for index in range(count):
            at = max(0, len(forks[-1]) - rewritten)
            tokens[at:] = index
            forks.append(forks[-1].fork(at))
            forks[-1].add(rows(8, at), tokens[: at + 9])
        return forks

    assert traced(lambda: chain(2_000))[0] < 5 * traced(lambda: chain(500))[0] < 10 << 20


def test_a_turn_does_not_copy_the_tokens_before_it():
    trajectory, tokens = Trajectory(), np.arange(200_010)
    trajectory.add(rows(200_000), tokens[:200_001])
    turn = rows(9, 200_000)
    assert traced(lambda: (trajectory.next_start(tokens), trajectory.add(turn, tokens)))[1] < 20_000


def test_a_huge_empty_shape_is_refused():
    with pytest.raises(rx.LimitError):
        Trajectory().add({"data": "", "shape": [0, 2**28, 1]})


def sweep(name):
    """Adds a turn under a rising cap on memory. Until that succeeds, it must raise and change nothing."""
    import resource

    count = 20_000
    trajectory, tokens = Trajectory(overlap="last"), np.arange(count + 1)
    for start in range(count if name == "many turns" else 1):
        trajectory.add(rows(1 if name == "many turns" else count, start, layers=8))
    ids = np.asarray(rows(count, layers=8)).copy()
    ids[:: 8 if name == "scattered rows" else 1] += 1
    turn, failures = RoutedExperts.from_numpy(ids), 0

    for headroom in range(0, 200 << 20, 512 << 10):
        branch = trajectory.fork()
        rx.release_memory()
        size = 1024 * int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        resource.setrlimit(resource.RLIMIT_AS, (size + headroom, resource.RLIM_INFINITY))
        try:
            branch.finish(count)
            branch.add(turn, tokens)
            break
        except (MemoryError, SystemError) as error:
            if not is_out_of_memory(error):
                raise
            failures += 1
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert (branch.changed_rows, len(branch.token_ids)) == (0, 0)
    assert failures
    assert np.array_equal(branch.sample(pad=None).routing, ids)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["one turn", "scattered rows", "many turns"])
def test_running_out_of_memory_is_an_exception(name):
    # glibc would otherwise serve large requests from address space that it has already taken.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"}
    done = subprocess.run(
        [sys.executable, __file__, name], capture_output=True, text=True, env=environment, timeout=120
    )
    assert done.returncode == 0, done.stderr  # CPython may complain there when it is out of memory itself


if __name__ == "__main__":
    sweep(sys.argv[1])
