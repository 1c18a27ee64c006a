"""How a trajectory's cost grows with its turns and forks."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

from routed_experts import RoutedExperts, Trajectory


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
    for count in (200, 2_000):
        tracemalloc.start()
        kept_chain(routings[:count])
        report(f"{count} forks: peak {tracemalloc.get_traced_memory()[1] / 1e6:.2f} MB of Python and numpy memory")
        tracemalloc.stop()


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
