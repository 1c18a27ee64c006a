"""From turns to a batch."""

from functools import partial

import numpy as np
import pytest

import peers
import workload
from routed_experts import RoutedExperts, Trajectory, check, pack
from workload import LAYOUT


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_100_turns(race, cache):
    ids = workload.routing(60_000)
    turns = [RoutedExperts.from_numpy(ids[start : start + 600], start=start) for start in range(0, len(ids), 600)]

    def stitch(count):
        trajectory = Trajectory(LAYOUT)
        for turn in turns[:count]:
            trajectory.add(turn)
        return trajectory.finish(600 * count + 1, pad=None)

    race(
        partial(stitch, 100),
        {"10 turns": partial(stitch, 10)},
        is_right=lambda got: len(got) in (6_000, 60_000) and np.array_equal(got, ids[: len(got)]),
        nbytes=ids.nbytes,
        lead_in=3 if cache == "warm" else 0,
    )


@pytest.mark.parametrize("memory", ["fresh", "reused"])
def test_pack_64_samples(race, memory):
    ids = workload.routing(64 * 8_192)
    samples = [RoutedExperts.from_numpy(sample) for sample in np.split(ids, 64)]
    out = np.empty(ids.shape, np.int32) if memory == "reused" else None

    def is_right(got):
        matches = np.array_equal(got, ids)
        got.fill(-7)  # so that a reused array cannot pass on another contender's work
        return matches

    race(
        lambda: pack(samples, [8_192] * 64, layout=LAYOUT, out=out).ids,
        {"numpy": partial(peers.numpy_pack, [np.asarray(sample) for sample in samples], out)},
        is_right=is_right,
        nbytes=2 * ids.nbytes,
        rounds=9,
    )


def test_check(race):
    ids = workload.routing(32_768)
    routing = RoutedExperts.from_numpy(ids)
    faulty = ids.copy()
    faulty[-1, -1, 0] = faulty[-1, -1, -1]
    assert not check(faulty, LAYOUT).ok
    assert not peers.numpy_check(faulty, LAYOUT.num_experts)
    rivals = {"numpy": partial(peers.numpy_check, ids, LAYOUT.num_experts)}
    race(lambda: check(routing, LAYOUT).ok, rivals, is_right=bool, nbytes=ids.nbytes)
