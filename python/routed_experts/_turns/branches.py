"""The branches of one trajectory: which of them a new turn goes to, and which tokens each of them trains."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .stitch import NewTurn
from .tree import ROOT, SAMPLED, Turn, shared_lengths


class Branches(NamedTuple):
    """It never changes, so an `add` that fails leaves the trajectory as it was."""

    # Each branch's last turn, oldest branch first.
    tips: tuple[Turn, ...] = (ROOT,)
    # The position from which each branch trains its sampled tokens. Older branches train those before it.
    trained_from: tuple[int, ...] = (0,)
    latest_index: int = 0
    # A fork at the last row drops the last token. This is the branch with it, in case the next turn brings it back.
    uncut: Turn | None = None

    @property
    def latest(self) -> Turn:
        """The branch of the latest turn."""
        return self.tips[self.latest_index]

    def closest(self, ids: NDArray[Any]) -> tuple[int, list[int]]:
        """The index of the branch that shares the most tokens with `ids`, and how many each branch shares.

        A tie goes to the oldest. So a turn that is added twice meets its first copy, and is trained only once.
        """
        shared = shared_lengths(self.tips, ids)
        return shared.index(max(shared)), shared

    def with_turn(self, turn: NewTurn) -> tuple[Branches, int]:
        """The branches after this turn, and how many of its overlapping rows had other experts."""
        tips, trained_from, ids = list(self.tips), list(self.trained_from), turn.token_ids
        if ids is None:
            tips[self.latest_index], changed = turn.laid_over(self.latest)
            return Branches(tuple(tips), self.trained_from, self.latest_index), changed
        if self.uncut is not None:
            (agreed,) = shared_lengths([self.uncut], ids)
            return Branches((self.uncut.cut(max(agreed, self.latest.end)),)).with_turn(turn)

        index, shared = self.closest(ids)
        if shared[index] < min(tips[index].end, len(ids)):  # history was rewritten, so a branch opens there
            tips.append(tips[index].cut(shared[index]))
            trained_from.append(shared[index])
            index = len(tips) - 1
        tip, trained_from[index] = turn.overlay_values(tips[index], trained_from[index])
        tips[index], changed = turn.laid_over(tip)

        for other, count in enumerate(shared):
            if other != index:
                tips[other] = _caught_up(tips[other], count, turn, tips[index])
        is_within_latest = shared[self.latest_index] == len(ids)
        return Branches(tuple(tips), tuple(trained_from), self.latest_index if is_within_latest else index), changed

    def fork(self, at: int | None) -> Branches:
        """The latest branch alone, up to position `at`."""
        if at is None:
            return Branches((self.latest,), uncut=self.uncut)
        keeps_all_rows = at == self.latest.rows_end
        return Branches((self.latest.cut(at),), uncut=(self.uncut or self.latest) if keeps_all_rows else None)

    def sampled_elsewhere(self) -> set[int]:
        """The positions of the sampled tokens that the latest branch does not hold, without each turn's last."""
        positions: set[int] = set()
        if len(self.tips) > 1:
            for tip, shared in zip(self.tips, shared_lengths(self.tips, self.latest.arrays()[0]), strict=True):
                before, turns = tip.split(shared)
                marks = np.concatenate([ROOT.marks, *(turn.marks for turn in turns)])
                sampled = before.end + np.flatnonzero(marks == SAMPLED)
                positions |= set(sampled[sampled >= shared].tolist()) - {turn.length - 1 for turn in turns}
        return positions


def _caught_up(other: Turn, shared: int, turn: NewTurn, own: Turn) -> Turn:
    """Gives another branch what a turn brought for the `shared` tokens that they have in common.

    `own` is the branch that the turn went to.
    """
    if turn.token_ids is not None and shared == len(turn.token_ids):  # it holds the whole turn too
        other, _ = turn.overlay_values(other, trained_from=0)
        return turn.laid_over(other)[0]
    if other.rows_end < min(shared, own.rows_end):  # an aborted turn left it short of rows
        return other.with_rows(own.cut(shared).rows_from(other.rows_end))
    return other
