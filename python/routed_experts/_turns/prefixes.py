"""Finds the leading rows that samples have in common, and holds them once."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from .._values.parts import end_of, fills_its_memory, shareable
from .._values.routing import RoutedExperts, wrap
from .._values.sample import Sample
from .._values.token_ids import common_prefix
from .tree import frozen

# One sample's rows are compared with all the others' in blocks of this size, which stay in the processor's cache.
_BLOCK_BYTES = 256 << 10


def share_prefixes(samples: Iterable[Sample]) -> list[Sample]:
    """The same samples, in which leading rows that agree, in tokens and in expert ids, are held once.

    Args:
        samples: Any samples, such as several groups of completions in any order.

    Returns:
        Equal samples in the same order, with the same `generated`, `logprobs` and `extra`. They stay shared in slices
        and within one pickle. Delete the original samples afterwards, to free their copies of the shared rows.

    Example:
        >>> a, b = Sample([5, 6, 7], [[[1, 2]], [[3, 4]]]), Sample([5, 8, 9], [[[1, 2]], [[5, 6]]])
        >>> a, b = share_prefixes([a, b])
        >>> a.routing_parts[0] is b.routing_parts[0]
        True
    """
    if isinstance(samples, Sample):
        raise TypeError("samples must be a list, got one Sample")
    members = [_Member(sample, index) for index, sample in enumerate(samples)]
    alike = defaultdict(list)
    for member in members:
        if member.old_parts:
            first = member.old_parts[0]
            alike[first.shape[1:], first.dtype, first.start, member.tokens[: first.start].tobytes()].append(member)
    # Each entry is a position and a set of samples that agree before it, and already have their new parts up to it.
    pending = [(group[0].old_parts[0].start, group) for group in alike.values()]
    while pending:
        position, group = pending.pop()
        for branch in _branches(group, position):
            pending += _share_longest(branch, position).items()
    return [member.finish() for member in members]


class _Member:
    """A sample whose routing is being cut into new parts."""

    def __init__(self, sample: Sample, index: int) -> None:
        if not isinstance(sample, Sample):
            raise TypeError(f"sample {index} must be a Sample, got {type(sample).__name__}")
        self.sample, self.tokens, self.old_parts = sample, sample.token_ids, sample.routing_parts
        self.new_parts: list[RoutedExperts] = []
        if self.old_parts:
            last = self.old_parts[-1]
            self.end, self.real_end, self.row_bytes = end_of(last), end_of(last) - last.padding, last._row_bytes
            self._starts, self._data = [part.start for part in self.old_parts], [part.data for part in self.old_parts]

    def read(self, start: int, end: int) -> memoryview | bytes:
        """The expert ids for these positions. They are copied only if they lie in several parts."""
        views, index = [], bisect_right(self._starts, start) - 1
        while index < len(self._starts) and (first := self._starts[index]) < end:
            views.append(self._data[index][max(0, start - first) * self.row_bytes : (end - first) * self.row_bytes])
            index += 1
        return views[0] if len(views) == 1 else b"".join(views)

    def own_part(self, start: int, end: int) -> RoutedExperts:
        """The rows for these positions, in memory that holds little else."""
        old = self.old_parts[bisect_right(self._starts, start) - 1]
        if (old.start, end_of(old)) == (start, end) and fills_its_memory(old):
            return old
        shape, padding = (end - start, *old.shape[1:]), max(0, end - self.real_end)
        return wrap((bytes(self.read(start, end)), shape, old.dtype, start, padding))

    def finish(self) -> Sample:
        """The new sample: its shared parts, and then the rows that no other sample has."""
        sample = self.sample
        if self.old_parts:
            start = end_of(self.new_parts[-1]) if self.new_parts else self._starts[0]
            if start < self.end or not self.new_parts:
                self.new_parts.append(self.own_part(start, self.end))
        return sample._replace(token_ids=frozen(self.tokens), routing_parts=tuple(self.new_parts))


def _branches(group: list[_Member], position: int) -> list[list[_Member]]:
    """The sets of two or more samples that have the same token and row at `position`."""
    branches = defaultdict(list)
    for member in group:
        if position < member.real_end:
            branches[int(member.tokens[position]), bytes(member.read(position, position + 1))].append(member)
    return [branch for branch in branches.values() if len(branch) > 1]


def _share_longest(branch: list[_Member], start: int) -> dict[int, list[_Member]]:
    """Gives each sample the longest one's rows from `start` on, as far as they agree. Returns them by where that is."""
    leader = max(branch, key=lambda member: member.real_end)
    ends = _agreement(leader, [member for member in branch if member is not leader], start)
    stops = defaultdict(list)
    for member, end in ends.items():
        stops[end].append(member)
    ends[leader] = max(stops)
    for first, end in pairwise([start, *sorted(stops)]):
        part = shareable(leader.own_part(first, end))
        for member in branch:
            if ends[member] >= end:
                member.new_parts.append(part)
    return stops


def _agreement(leader: _Member, others: list[_Member], start: int) -> dict[_Member, int]:
    """For each of the others, the first position at which its token or its row is not the leader's."""
    ends = {
        member: start + common_prefix(member.tokens[start : member.real_end], leader.tokens[start:])
        for member in others
    }
    step = max(1, _BLOCK_BYTES // leader.row_bytes)
    while others := [member for member in others if ends[member] > start]:
        block = bytes(leader.read(start, min(start + step, max(ends[member] for member in others))))
        for member in others:
            ids = member.read(start, min(start + step, ends[member]))
            # `startswith` is a memcmp, which is faster than numpy's comparison and allocates nothing.
            if not block.startswith(ids):
                same_bytes = common_prefix(np.frombuffer(block, np.uint8), np.frombuffer(ids, np.uint8))
                ends[member] = start + same_bytes // leader.row_bytes
        start += step
    return ends
