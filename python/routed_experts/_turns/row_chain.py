"""The rows of a trajectory, as a linked list of segments that forks share."""

from __future__ import annotations

import numpy as np

from .._values.parts import between, end_of, shareable
from .._values.routing import RoutedExperts


class RowChain:
    """Consecutive rows from position 0 on: the `last` segment, and the chain `before` it.

    A chain never changes. Growing or cutting one makes a single new link, so forks need no lists of their own.
    `RowChain()` is empty.
    """

    __slots__ = ("before", "end", "last")
    last: RoutedExperts
    before: RowChain

    def __init__(self) -> None:
        self.end = 0

    def with_segment(self, segment: RoutedExperts) -> RowChain:
        """This chain and then `segment`, which starts at its end and has no filler."""
        chain = RowChain()
        chain.last, chain.before, chain.end = shareable(segment), self, end_of(segment)
        return chain

    def cut(self, end: int) -> RowChain:
        """The rows below position `end`."""
        chain, segments = self.split(end)
        return chain.with_segment(between(segments[0], chain.end, end)) if segments and chain.end < end else chain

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
