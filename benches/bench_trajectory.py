"""How a trajectory's cost grows with its turns and forks."""

import gc
import tracemalloc
from functools import partial

import numpy as np
import pytest

from routed_experts import RoutedExperts, Sample, Trajectory


def turns(count, rows):
    """Narrow rows, so that the bookkeeping is measured and not the routing."""
    ids = np.broadcast_to(np.arange(8), (rows, 2, 8))
    return [RoutedExperts.from_numpy(ids, start=start) for start in range(0, count * rows, rows)]


def kept_chain(routings):
    forks, tokens = [Trajectory()], np.arange(len(routings) + 1)
    for turn in routings:
        forks.append(forks[-1].fork())
        forks[-1].add(turn, tokens[: turn.start + 2])
    return forks


def test_kept_chain_of_2000_forks(race, report):
    routings = turns(2_000, rows=1)
    race(
        partial(kept_chain, routings),
        {"200 forks": partial(kept_chain, routings[:200])},
        is_right=lambda forks: [len(fork) for fork in forks] == list(range(len(forks))),
        nbytes=sum(turn.nbytes for turn in routings),
        rounds=5,
    )
    report_growth(report, "forks", lambda count: kept_chain(routings[:count]), 200)


def report_growth(report, what, build, count):
    """The routing lies outside what tracemalloc sees, so this is the bookkeeping alone."""
    sizes = []
    for each in (count, 10 * count):
        gc.collect()  # empties Python's free lists, from which the first tuples would come without being counted
        tracemalloc.start()
        _kept = build(each)
        sizes.append(tracemalloc.get_traced_memory()[0] / 1e6)
        tracemalloc.stop()
    report(f"{count} {what} hold {sizes[0]:.2f} MB, and 10 times as many {sizes[1]:.2f} = {sizes[1] / sizes[0]:.1f}x")


def episode(count, dropped):
    """Each turn adds 200 tokens and samples 100. Its prompt leaves out the last `dropped` of the turn before."""
    trajectory, tokens = Trajectory(), np.zeros(0, np.int32)
    for index in range(count):
        tokens = np.r_[tokens[: len(tokens) - dropped], np.full(200, index, np.int32)]
        start, generated = trajectory.next_start(tokens[:-100]), np.arange(len(tokens)) >= len(tokens) - 100
        routing = RoutedExperts.from_numpy(np.broadcast_to(np.arange(8), (len(tokens) - 1 - start, 2, 8)), start=start)
        turn = Sample(tokens, routing, generated=generated, logprobs=np.where(generated, -1, 0))
        assert turn.logprobs[-1] == -1  # reading them must not make the trajectory hold the whole array
        trajectory.add(turn)
    return trajectory


@pytest.mark.parametrize("history", ["kept", "rewritten"])
def test_memory_of_an_episode(report, history):
    report_growth(report, "turns", partial(episode, dropped=50 * (history == "rewritten")), 64)


def test_sample_of_400_turns(race):
    race(
        episode(400, dropped=0).sample,
        {"100 turns": episode(100, dropped=0).sample},
        is_right=lambda sample: 2 * sample.generated.sum() == len(sample),
        nbytes=400 * 200 * 9,
    )


@pytest.mark.parametrize("rows", [10, 40])
def test_10000_turns_with_token_ids(race, rows):
    """Every turn brings the whole sequence, so comparing it with the tokens held is the floor."""
    routings, tokens = turns(10_000, rows), np.arange(10_000 * rows + 1)
    held = tokens.copy()

    def add_all(with_tokens):
        trajectory = Trajectory()
        for turn in routings:
            trajectory.add(turn, tokens[: turn.start + rows + 1] if with_tokens else None)
        return len(trajectory)

    def compare_ids():
        return rows * sum(np.array_equal(held[: turn.start], tokens[: turn.start]) for turn in routings)

    race(
        partial(add_all, with_tokens=True),
        {"numpy comparing the ids": compare_ids, "without token ids": partial(add_all, with_tokens=False)},
        is_right=lambda count: count == 10_000 * rows,
        nbytes=sum(turn.nbytes for turn in routings),
        rounds=3,
    )
