"""A group that holds its prompt once: 16 samples of 8,192 prompt and 512 completion tokens, at 48 x 8."""

import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest

import workload
from bench_memory import resident_bytes
from routed_experts import Sharding, Trajectory, release_memory, shard, share_prefixes, stack
from workload import LAYOUT


def from_forks(samples):
    """As on the clients page: the prompt's rows are added once, and each completion goes to a fork."""
    trunk = Trajectory(LAYOUT)
    trunk.add(samples[0][: workload.PROMPT])
    forks = [trunk.fork() for _ in samples]
    for fork, sample in zip(forks, samples, strict=True):
        fork.add(sample)
    return [fork.sample() for fork in forks]


def bytes_held(share):
    share([sample[:20] for sample in workload.group(2)])  # so that loading the code is not counted
    workload.group()  # and neither is what the allocator keeps from building a group
    release_memory()
    before = resident_bytes("RssAnon")
    shared = share(workload.group())
    release_memory()
    return resident_bytes("RssAnon") - before, len(pickle.dumps(shared, 5))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("share", [share_prefixes, from_forks, list])
def test_group_size(report, share, monkeypatch):
    # glibc then gives large blocks back when they are freed, so that what is resident is what is held.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "16384")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        sizes = process.submit(bytes_held, share).result()
    for name, size in zip(("memory", "pickle"), sizes, strict=True):
        report(f"{name} {size / 1e6:6.1f} MB = {size / workload.DISTINCT_BYTES:.3f}x the rows that differ")


def test_share_prefixes(race):
    samples = workload.group()
    arrays = [np.asarray(sample.routing) for sample in samples]
    copies = np.zeros((len(arrays), *arrays[0].shape), np.int16)
    race(
        partial(share_prefixes, samples),
        {"a copy into mapped memory": partial(np.stack, arrays, out=copies)},
        is_right=lambda got: got == samples if isinstance(got, list) else np.array_equal(got, arrays),
        nbytes=copies.nbytes,
    )


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(partial(stack, layout=LAYOUT), id="stack"),
        pytest.param(
            partial(shard, layout=LAYOUT, sharding=Sharding(cp=(0, 2), sp=(1, 2), align=8), layers=range(24)),
            id="shard",
        ),
    ],
)
def test_shared_group(race, build):
    samples = workload.group()
    wanted = build(samples).ids
    race(
        partial(build, share_prefixes(samples)),
        {"without sharing": partial(build, samples)},
        is_right=lambda got: np.array_equal(got.ids, wanted),
        nbytes=wanted.nbytes,
    )
