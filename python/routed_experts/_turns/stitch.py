"""Lays a new turn over a branch. Where the two overlap, this decides whose rows and whose logprobs are kept."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._values.errors import AlignmentError
from .._values.parts import Parts, between, end_of, fills_its_memory, is_worth_a_view, joined, shareable
from .._values.routing import RoutedExperts, wrap
from .._values.sample import Sample
from .._values.sources import rows_source
from .._values.token_ids import token_id_bytes
from .._values.token_values import last_values, unknown_logprobs
from .tree import GIVEN, SAMPLED, UNKNOWN, Turn, frozen


@dataclass(slots=True)
class NewTurn:
    """What `Trajectory.add` was given."""

    token_ids: NDArray[Any] | None
    parts: list[RoutedExperts]
    sample: Sample | None
    options: _core.Options
    wins: bool  # whether its rows replace real rows that the branch holds

    def laid_over(self, branch: Turn) -> tuple[Turn, int]:
        """The branch with this turn's rows and further tokens, and how many overlapping rows had other experts."""
        rows, changed, ids = self._rows_from(branch.rows_end), 0, self.token_ids
        for part in self.parts:
            if part.start < branch.rows_end:
                branch, count = self._overlay_rows(branch, part)
                changed += count
        if ids is None:
            # Nothing shows that these rows belong to the tokens that were still waiting for theirs, so those go.
            return branch.cut(branch.rows_end).with_rows(rows) if rows else branch, changed
        new_ids = frozen(ids[branch.end :])
        if self.sample is None and _core.plain_token_ids(new_ids) is None:
            token_id_bytes(ids, "token_ids")  # refuses a bad id, by its position in the whole sequence
        marks, logprobs = self._last_values(len(new_ids))
        if branch.rows_end > branch.end:  # a turn that came without token ids may have sampled some of these
            marks = np.where((np.arange(branch.end, len(ids)) <= branch.rows_end) & (marks == GIVEN), UNKNOWN, marks)
        extra = None if self.sample is None else self.sample.extra
        return Turn(branch, new_ids, marks, logprobs, rows, len(ids), extra), changed

    def overlay_values(self, branch: Turn, trained_from: int) -> tuple[Turn, int]:
        """The branch with this turn's logprobs, where the turn generated tokens that the branch already holds.

        Older branches train the tokens before `trained_from`. If this turn sampled some of them afresh, as a retry
        does, this branch must train those too. So the new `trained_from` is returned as well.
        """
        sample = self.sample
        if sample is None or not sample._generated or len(sample) - len(sample._generated) >= branch.end:
            return branch, trained_from
        _, marks, logprobs = branch.arrays()
        new_marks, new_logprobs = self._last_values(len(sample))
        overlap = np.flatnonzero(new_marks[: branch.end])

        # A mask may also mark what earlier turns sampled. Only its last run of true values is surely this turn's.
        completion_start = np.flatnonzero(new_marks == GIVEN).max(initial=-1) + 1
        is_retried = (completion_start <= overlap) & (overlap < trained_from)
        is_fresh = is_retried | (marks[overlap] != SAMPLED)
        # A token that is only repeated keeps its logprob, unless this turn knows one.
        replaced = overlap[is_fresh | ~np.isnan(new_logprobs[overlap])]
        marks[replaced], logprobs[replaced] = SAMPLED, new_logprobs[replaced]

        branch, later = branch.split(overlap[0])
        for turn in later:
            own = slice(branch.end, turn.end)
            branch = replace(turn, parent=branch, marks=marks[own].copy(), logprobs=logprobs[own].copy())
        return branch, int(overlap[is_fresh].min(initial=trained_from))

    def _last_values(self, count: int) -> tuple[NDArray[Any], NDArray[np.float32]]:
        """The marks and the logprobs of the last `count` tokens."""
        mask, logprobs = (None, None) if self.sample is None else (self.sample._generated, self.sample._logprobs)
        marks = np.full(count, UNKNOWN, np.uint8) if mask is None else last_values(mask, count, np.uint8)
        return marks, unknown_logprobs(marks) if logprobs is None else last_values(logprobs, count, np.float32)

    def _rows_from(self, start: int) -> Parts:
        """The rows from position `start` on, checked and without filler."""
        if self.parts and (got := self.parts[0].start) > start:
            raise AlignmentError(
                f"routing: expected start {start} or less, got {got}. That leaves a gap: positions {start} to "
                f"{got - 1} have no rows for these tokens. Request the turn's routing from start {start}",
                field="routing",
                expected=start,
                got=got,
                position=start,
            )
        added = []
        for part in self.parts:
            first, end = max(0, start - part.start), len(part) - part.padding
            if first < end:
                rows = part if end - first == len(part) else part[first:end]
                # A view of a few rows would keep the whole reply alive.
                if not fills_its_memory(rows) or rows.dtype != self.options.dtype:
                    rows = _checked_copy(rows, self.options)
                elif self.options.has_layout:
                    _core.check_ids(rows_source(rows), self.options)
                added.append(shareable(rows))
        return tuple(added)

    def _overlay_rows(self, branch: Turn, rows: RoutedExperts) -> tuple[Turn, int]:
        (branch, later), changed = branch.split(rows.start), 0
        for turn in later:
            parts: list[RoutedExperts] = []
            is_patched = branch is not turn.parent
            for held in turn.rows:
                found = _core.compare(rows_source(held), rows_source(rows), self.options)
                changed += found["changed"]
                winners = found["other_in_b"] if self.wins else found["only_in_b"]
                parts += map(shareable, _patched(held, rows, winners, self.options)) if winners else [held]
                is_patched |= bool(winners)
            # Turns before the first change stay shared with other branches and forks.
            branch = replace(turn, parent=branch, rows=tuple(parts)) if is_patched else turn
        return branch, changed


def _patched(
    held: RoutedExperts, new: RoutedExperts, winners: list[tuple[int, int]], options: _core.Options
) -> list[RoutedExperts]:
    """`held`, in one or two parts, with the new rows in the ranges of positions `winners`."""
    parts, position = [], held.start
    for start, end in winners:
        parts += [between(held, position, start), _checked_copy(between(new, start, end), options)]
        position = end
    parts.append(between(held, position, end_of(held)))
    # A change near the end of a long part need not copy all of it.
    return [parts[0], joined(parts[1:])] if is_worth_a_view(parts[0].nbytes, held.nbytes) else [joined(parts)]


def _checked_copy(rows: RoutedExperts, options: _core.Options) -> RoutedExperts:
    return wrap(_core.decode(rows_source(rows), options))
