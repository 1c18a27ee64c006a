"""Lays a turn's rows over those that a trajectory holds."""

from __future__ import annotations

from .. import _core
from .._values.errors import AlignmentError
from .._values.parts import between, end_of, fills_its_memory, is_most, joined
from .._values.routing import RoutedExperts, wrap
from .._values.sources import rows_source
from .row_chain import RowChain

# Comparing a segment has a fixed cost. When a turn overlaps many small ones, they are joined first.
_MANY_SEGMENTS = 16
_SMALL_SEGMENT_BYTES = 16 << 10


def stitch(
    held: RowChain, turn: RoutedExperts, options: _core.Options, *, turn_wins: bool, check_ids: bool
) -> tuple[RowChain, int]:
    """The rows with this turn, and how many overlapping rows differed. Its filler is left out."""
    if turn.start > held.end:
        raise AlignmentError(
            f"routing: expected start {held.end} or less, got {turn.start}. "
            f"That leaves a gap: positions {held.end} to {turn.start - 1} have no rows",
            field="routing",
            expected=held.end,
            got=turn.start,
            position=held.end,
        )
    if turn.padding:
        turn = turn[: -turn.padding]
    chain, changed = _overlay(held, turn, options, turn_wins) if turn.start < held.end else (held, 0)
    if end_of(turn) > held.end:
        added = turn if turn.start == held.end else turn[held.end - turn.start :]
        chain = chain.with_segment(_worth_keeping(added, options, check_ids))
    return chain, changed


def _overlay(held: RowChain, turn: RoutedExperts, options: _core.Options, turn_wins: bool) -> tuple[RowChain, int]:
    chain, segments = held.split(turn.start)
    count, size = len(segments), sum(segment.nbytes for segment in segments)
    is_new = count > _MANY_SEGMENTS and size < count * _SMALL_SEGMENT_BYTES
    if is_new:
        segments = [joined(segments)]
    changed = 0
    for segment in segments:
        found = _core.compare(rows_source(segment), rows_source(turn), options)
        changed += found["changed"]
        winners = found["other_in_b"] if turn_wins else found["only_in_b"]
        is_new = is_new or bool(winners)
        for part in _patched(segment, turn, winners, options) if winners else [segment]:
            chain = chain.with_segment(part)
    # If nothing was replaced, the old links stay shared with other forks.
    return chain if is_new else held, changed


def _patched(
    segment: RoutedExperts, turn: RoutedExperts, winners: list[tuple[int, int]], options: _core.Options
) -> list[RoutedExperts]:
    """`segment`, in one or two parts, with the turn's rows in the ranges of positions `winners`."""
    parts, position = [], segment.start
    for start, end in winners:
        parts += [between(segment, position, start), _checked_copy(between(turn, start, end), options)]
        position = end
    parts.append(between(segment, position, end_of(segment)))
    # A change near the end of a long segment need not copy all of it.
    return [parts[0], joined(parts[1:])] if is_most(parts[0].nbytes, segment.nbytes) else [joined(parts)]


def _checked_copy(rows: RoutedExperts, options: _core.Options) -> RoutedExperts:
    return wrap(_core.decode(rows_source(rows), options))


def _worth_keeping(rows: RoutedExperts, options: _core.Options, check_ids: bool) -> RoutedExperts:
    """`rows` themselves if they are most of their memory, and else a copy that lets go of the rest."""
    if not fills_its_memory(rows) or rows.dtype != options.dtype:
        return _checked_copy(rows, options)
    if check_ids:
        _core.check_ids(rows_source(rows), options)
    return rows
