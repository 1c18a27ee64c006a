"""The rows of a trajectory, as a linked list of segments that forks share."""

from __future__ import annotations

import numpy as np

from .._model.routing import RoutedExperts


def end_of(rows: RoutedExperts) -> int:
    return rows.start + len(rows)


def between(rows: RoutedExperts, start: int, end: int) -> RoutedExperts:
    """A view of the rows for these positions."""
    return rows[start - rows.start : end - rows.start]


class RowChain:
    """Consecutive rows from position 0 on: the `last` segment, and the chain `before` it.

    A chain never changes. Growing or cutting one makes a single new link, so a fork costs the same however many turns
    came before it. `RowChain()` is empty.
    """

    __slots__ = ("before", "depth", "end", "far_before", "last")
    last: RoutedExperts
    before: RowChain
    far_before: RowChain

    def __init__(self) -> None:
        self.end = self.depth = 0

    def with_segment(self, segment: RoutedExperts) -> RowChain:
        """This chain and then `segment`, which starts at its end and has no filler."""
        chain = RowChain()
        chain.last, chain.before, chain.end, chain.depth = segment, self, end_of(segment), self.depth + 1
        # Two shortcuts of equal length merge into one, so shortcuts span 1, 3, 7, 15... links. Any link is then
        # reached in a logarithmic number of steps.
        chain.far_before = self
        if self.depth and (far := self.far_before).depth and self.depth - far.depth == far.depth - far.far_before.depth:
            chain.far_before = far.far_before
        return chain

    def cut(self, end: int) -> RowChain:
        """The rows below position `end`."""
        chain = self
        while chain.depth and chain.before.end >= end:
            chain = chain.far_before if chain.far_before.end >= end else chain.before
        return chain if chain.end <= end else chain.before.with_segment(between(chain.last, chain.before.end, end))

    def split(self, position: int) -> tuple[RowChain, list[RoutedExperts]]:
        """The chain of the segments that end by `position`, and the other segments in order."""
        chain, segments = self, []
        while chain.end > position:
            segments.append(chain.last)
            chain = chain.before
        return chain, segments[::-1]

    def segments(self) -> list[RoutedExperts]:
        return self.split(0)[1]

    def ends_with_unmarked_filler(self) -> bool:
        """Whether only the very last row is all zeros, as after a reply's routing went through a plain array."""
        if self.end < 2 or self.last.shape[2] == 1 or np.count_nonzero(np.asarray(self.last)[-1]):
            return False
        return bool(np.asarray(self.cut(self.end - 1).last)[-1].any())
