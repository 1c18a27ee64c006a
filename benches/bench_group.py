"""A group that holds its prompt once: 16 samples of 8,192 prompt and 512 completion tokens, at 48 x 8."""

import asyncio
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest

import peers
import workload
from bench_memory import reset_peak, resident_bytes
from routed_experts import Sharding, Trajectory, aread, read, release_memory, shard, share_prefixes, stack
from workload import LAYOUT


def read_whole(body, **options):
    return read(body, layout=LAYOUT, **options).samples()


def read_arriving(body):
    async def pieces():
        for at in range(0, len(body), peers.BLOCK):
            yield body[at : at + peers.BLOCK]

    loop = asyncio.new_event_loop()  # not asyncio.run, which may format the repr of a large result
    try:
        return loop.run_until_complete(aread(pieces(), layout=LAYOUT, size_hint=len(body))).samples()
    finally:
        loop.close()


def test_read_group(race):
    """One reply with 16 choices, to samples that share their prompt. The peers only decode the routing."""
    samples = workload.group()
    body, rows = workload.group_body(samples), [np.asarray(sample.routing)[:-1] for sample in samples]

    def is_right(got):
        if isinstance(got[0], np.ndarray):
            return all(np.array_equal(ids[: len(wanted)], wanted) for ids, wanted in zip(got, rows, strict=True))
        is_shared = all(sample.routing_parts[0] is got[0].routing_parts[0] for sample in got)
        return is_shared and got == samples and np.array_equal(got[-1].logprobs, samples[-1].logprobs)

    mapped = [np.ones(ids.size + ids[0].size, np.int16) for ids in rows]
    rivals = {
        "peer": partial(peers.group_routing, body, [None] * len(samples)),
        "peer, no page faults": partial(peers.group_routing, body, mapped),
        "floor, one pass over the body": lambda: rows if b"\0" not in body else None,
        "peer, left as uint8": partial(peers.group_routing_as_sent, body, len(samples)),
        "threads=1": partial(read_whole, body, threads=1),
        "aread": partial(read_arriving, body),
    }
    race(partial(read_whole, body), rivals, is_right=is_right, nbytes=workload.DISTINCT_BYTES)


def peak_of_reading(read_group, path):
    read_group(workload.Reply("vllm", 64, True).body)  # so that loading the code is not counted
    body = path.read_bytes()
    before = reset_peak()
    samples = read_group(body)
    peak = resident_bytes("VmHWM") - before
    assert samples == workload.group()
    return peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("read_group", [read_whole, read_arriving])
def test_group_peak(report, read_group, tmp_path):
    # Built here, so that the process that reads it has no freed memory to reuse unseen.
    (path := tmp_path / "group.json").write_bytes(workload.group_body(workload.group()))
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        peak = process.submit(peak_of_reading, read_group, path).result()
    report(f"{peak / 1e6:6.1f} MB beyond the body = {peak / workload.DISTINCT_BYTES:.2f}x the rows that differ")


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
