"""One rank of TP 2, CP 2 and PP 2: 64 samples of 8k tokens at 48 x 8, in micro-batches of 4, to int32."""

import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import shard_peers
import workload
from bench_memory import reset_peak, resident_bytes
from routed_experts import RoutedExperts, Sample, Sharding, pack, release_memory, shard
from workload import LAYOUT

SHARDING = Sharding(cp=(0, 2), sp=(1, 2), align=8)
LAYERS, LAYER_SLICE = range(24, 48), slice(24, 48)
MICRO_BATCH = 4


def micro_batches(samples, tokens):
    ids = np.split(workload.routing(samples * (tokens - 1)), samples)
    made = [Sample(np.arange(tokens), RoutedExperts.from_numpy(rows)) for rows in ids]
    return [made[first : first + MICRO_BATCH] for first in range(0, samples, MICRO_BATCH)]


def borrowed(batch):
    """In memory that could change, as Ray's object store is. `shard` must then search every row for a missing one."""
    buffers = []
    stream = pickle.dumps(batch, 5, buffer_callback=buffers.append)
    return pickle.loads(stream, buffers=[np.array(buffer) for buffer in buffers])


ORIGINS = {"decoded": list, "unpickled": lambda batch: pickle.loads(pickle.dumps(batch, 5)), "borrowed": borrowed}


# A power of two makes the layers of a shard collide in the cache, so a length that is not one runs too.
@pytest.mark.parametrize(
    ("tokens", "memory", "origin"),
    [
        (8_192, "fresh", "decoded"),
        (8_192, "reused", "decoded"),
        (8_200, "reused", "decoded"),
        (1_000, "reused", "decoded"),
        (1_000, "reused", "unpickled"),
        (8_192, "reused", "borrowed"),
    ],
)
def test_shard_64_samples(race, tokens, memory, origin):
    batches = [ORIGINS[origin](batch) for batch in micro_batches(64, tokens)]
    arrays = [[np.asarray(sample.routing) for sample in batch] for batch in batches]
    # The peers get their index arithmetic for free, and `pack` gets memory that is already mapped.
    runs, shape = shard_peers.runs_of([tokens] * MICRO_BATCH, SHARDING), (len(LAYERS), tokens, LAYOUT.top_k)
    packed = np.zeros((MICRO_BATCH * tokens, LAYOUT.layers, LAYOUT.top_k), np.int32)
    buffers = [np.zeros(shape, np.int32) if memory == "reused" else None for _ in batches]

    def outputs():
        return (np.empty(shape, np.int32) if out is None else out for out in buffers)

    def ours(on_missing="raise"):
        options = {"layout": LAYOUT, "sharding": SHARDING, "layers": LAYERS, "on_missing": on_missing}
        return [shard(batch, out=out, **options).ids for batch, out in zip(batches, buffers, strict=True)]

    def with_numpy(copy):
        return lambda: [copy(batch, runs, LAYER_SLICE, out) for batch, out in zip(arrays, outputs(), strict=True)]

    def pack_and_slice(batch, out):
        whole = pack(batch, layout=LAYOUT, align=SHARDING.align, out=packed)
        return shard_peers.slice_packed(whole.ids, whole.offsets, runs, LAYER_SLICE, out)

    # This rank holds the first and the last quarter of samples 2 and 3. Their last tokens have no row.
    positions = np.r_[: tokens // 4, 3 * tokens // 4 : tokens - 1]
    is_real = np.arange(tokens) % (tokens // 2) != tokens // 2 - 1

    def is_right(shards):
        wanted = (np.concatenate([ids[positions, LAYER_SLICE] for ids in batch[2:]]) for batch in arrays)
        matches = [
            np.array_equal(got[:, is_real], rows.swapaxes(0, 1)) for got, rows in zip(shards, wanted, strict=True)
        ]
        for got in shards:
            got.fill(-7)  # so that a reused array cannot pass on another contender's work
        return all(matches)

    rivals = {
        # Like the peers, this does not look for missing rows among the other ranks' tokens.
        "ours with on_missing='fill'": lambda: ours("fill"),
        "numpy in two steps": with_numpy(shard_peers.copy_in_two_steps),
        "numpy directly": with_numpy(shard_peers.copy_directly),
        "pack and slice": lambda: list(map(pack_and_slice, batches, outputs())),
    }
    race(ours, rivals, is_right=is_right, nbytes=len(batches) * int(np.prod(shape)) * 4, rounds=15)


def peak_and_result(count):
    batches, options = micro_batches(count, 8_192), {"layout": LAYOUT, "sharding": SHARDING, "layers": LAYERS}
    shard([sample[:2048] for sample in batches[0]], **options)  # so that loading the code is not counted
    release_memory()
    before = reset_peak()
    shards = [shard(batch, **options) for batch in batches]
    return resident_bytes("VmHWM") - before, sum(one.ids.nbytes for one in shards)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("samples", [4, 64])
def test_shard_peak_memory(report, samples):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        peak, result = process.submit(peak_and_result, samples).result()
    report(f"{peak / 1e6:8.1f} MB = {peak / result:.3f}x the shards' ids")
