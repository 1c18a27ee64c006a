"""What a trajectory allocates, and what it does when it cannot."""

import os
import re
import subprocess
import sys
import tracemalloc
import weakref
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


@pytest.mark.parametrize("dropped", [0, 30])
def test_an_episode_grows_with_its_tokens_even_if_each_turns_logprobs_are_read(dropped):
    def episode(count):
        trajectory, tokens = Trajectory(), np.zeros(0, np.int32)
        for index in range(count):
            tokens = np.r_[tokens[: len(tokens) - dropped], np.full(200, index, np.int32)]
            start, generated = trajectory.next_start(tokens), np.arange(len(tokens)) >= len(tokens) - 100
            routing = rows(len(tokens) - 1 - start, start)
            turn = rx.Sample(tokens, routing, generated=generated, logprobs=-1.0 * generated)
            assert turn.logprobs.sum() == -turn.generated.sum()
            trajectory.add(turn)
        return trajectory

    assert traced(lambda: episode(160))[0] < 4.8 * traced(lambda: episode(40))[0]


def test_rows_that_a_later_turn_replaced_are_freed():
    trajectory, first = Trajectory(overlap="last"), rows(100)
    trajectory.add(first)
    first = weakref.ref(first)
    trajectory.add(rows(100, 100))
    assert first() is not None
    trajectory.add(rows(300, first_id=2))
    assert first() is None


def test_a_huge_empty_shape_is_refused():
    with pytest.raises(rx.LimitError):
        Trajectory().add({"data": "", "shape": [0, 2**28, 1]})


def sweep():
    """Adds a turn under a rising cap on memory. Until that succeeds, it must raise and change nothing."""
    import resource

    count = 20_000
    trajectory, tokens = Trajectory(overlap="last"), np.arange(count + 1)
    trajectory.add(rows(count, layers=8))
    ids = np.asarray(rows(count, layers=8)) + 1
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
def test_running_out_of_memory_is_an_exception():
    # glibc would otherwise serve large requests from address space that it has already taken.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"}
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr  # CPython may complain there when it is out of memory itself


if __name__ == "__main__":
    sweep()
