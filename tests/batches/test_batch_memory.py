"""What batches and checks do when memory is short. Each scenario runs in a new process, whose memory is its own."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import routed_experts as rx
from exhaustion import is_out_of_memory

MB = 1 << 20
LAYOUT = rx.MoeLayout(4, 2, 8)
IDS = np.random.default_rng(0).random((3, 4, 8)).argsort(axis=-1)[..., :2]


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def sweep(call, most, steps=8):
    """Runs `call` in a child for each cap on memory. It must return or raise `MemoryError`, and do both somewhere."""
    import resource

    outcomes = set()
    for headroom in [*range(0, most, most // steps), 20 * most]:
        if (child := os.fork()) == 0:
            code = 1
            try:
                resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + headroom, resource.RLIM_INFINITY))
                call()
                code = 0
            except BaseException as error:
                if is_out_of_memory(error):
                    code = 3
                else:
                    print(headroom, repr(error), file=sys.stderr, flush=True)
            finally:
                os._exit(code)
        outcomes.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    assert outcomes == {0, 3}, outcomes


def garbage(tokens):
    return np.random.default_rng(0).integers(0, 8, (tokens, 4, 2), np.int16)


def large_batches():
    routing = rx.RoutedExperts.from_numpy(np.tile(IDS, (50_000, 1, 1)))
    samples = [rx.Sample(range(len(routing) + 1), routing)] * 4
    sweep(lambda: rx.stack(samples, layout=LAYOUT, side="left"), 24 * MB)
    sweep(lambda: rx.shard(samples, layout=LAYOUT, sharding=rx.Sharding(), pad="repeat"), 24 * MB)


def check_garbage():
    ids = garbage(100_000)
    sweep(lambda: rx.check(ids, LAYOUT).problems, 16 * MB)


def a_shard_costs_little_more_than_its_ids():
    layout, sharding = rx.MoeLayout(48, 8, 32), rx.Sharding(cp=(1, 2), sp=(0, 2), align=8)
    routing = rx.RoutedExperts.from_numpy(np.broadcast_to(np.arange(8, dtype=np.uint8), (8191, 48, 8)))
    samples = [rx.Sample(range(8192), routing)] * 16
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    shard = rx.shard(samples, layout=layout, sharding=sharding, layers=range(24))
    assert status("VmHWM") - before <= 1.1 * shard.ids.nbytes


def exit_while_threads_work():
    ids = garbage(100_000)

    def keep_calling(call):
        while True:
            call()

    for call in (lambda: rx.check(ids, LAYOUT).problems, lambda: rx.pack([ids], [len(ids)], layout=LAYOUT, dtype=int)):
        threading.Thread(target=keep_calling, args=[call], daemon=True).start()
    time.sleep(0.2)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        large_batches,
        check_garbage,
        a_shard_costs_little_more_than_its_ids,
        exit_while_threads_work,
    )
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", SCENARIOS)
def test_memory(name):
    done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr  # CPython may complain there when it is out of memory itself


def test_a_huge_shape_without_rows_is_refused():
    empty = {"data": "", "shape": [0, 2**28, 1]}
    for call in (lambda: rx.diff(empty, empty), lambda: rx.Trajectory().add(empty)):
        with pytest.raises(rx.LimitError):
            call()


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
