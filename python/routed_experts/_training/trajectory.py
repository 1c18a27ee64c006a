"""The routing of one conversation, stitched from its turns by position."""

from __future__ import annotations

from bisect import bisect_right
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from .. import _core
from .._core import OwnedBytes
from .._model.errors import AlignmentError, RoutingError
from .._model.layout import MoeLayout
from .._model.options import DEFAULTS, Options
from .._model.payload import Payload, rows_source, to_source
from .._model.routing import RoutedExperts, check_pickle_version, wrap
from .token_history import as_token_ids, check_same_history, common_prefix

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

_PICKLE_VERSION = 1


class Trajectory:
    """Real rows from position 0 on. Where turns overlap, the `overlap` one's real row is kept."""

    def __init__(
        self, layout: MoeLayout | None = None, dtype: DTypeLike = "int16", overlap: Literal["first", "last"] = "first"
    ) -> None:
        if overlap not in ("first", "last"):
            raise RoutingError(f"overlap must be 'first' or 'last', got {overlap!r}")
        self._options = _core.Options(layout=layout, dtype=dtype)
        self._layout, self._overlap = layout, overlap
        # Consecutive, not empty and without filler. Forks share them, so they are replaced and never changed.
        self._segments: list[RoutedExperts] = []
        # Zero rows with the layers and top_k of the first turn.
        self._columns: RoutedExperts | None = None
        # For the first rows, as far as `add` was told.
        self._token_ids = as_token_ids([])
        self._changed_rows = 0

    def __len__(self) -> int:
        return _end(self._segments[-1]) if self._segments else 0

    def __repr__(self) -> str:
        return f"Trajectory(rows={len(self)}, changed_rows={self._changed_rows})"

    @property
    def changed_rows(self) -> int:
        """How many overlapping rows had other sets of experts than those held."""
        return self._changed_rows

    def next_start(self, prompt: ArrayLike | int) -> int:
        """The start to request for this prompt: its token ids, or their count."""
        if isinstance(prompt, Integral):
            length = _core.count(prompt, "prompt")
        else:
            token_ids = as_token_ids(prompt)
            check_same_history(self._token_ids, token_ids)
            length = len(token_ids)
        if length < len(self):
            raise AlignmentError(
                f"prompt: expected at least the {len(self)} tokens whose rows are held, got {length}. "
                f"History was rewritten: go on with fork(at=...), at most {length}"
            )
        return max(0, min(len(self), length - 1))

    def shared_prefix(self, token_ids: ArrayLike) -> int:
        """How many held rows belong to these tokens."""
        ids = as_token_ids(token_ids)
        shared = common_prefix(self._token_ids, ids)
        if shared == len(self._token_ids) < min(len(self), len(ids)):
            raise AlignmentError(f"the rows from position {shared} on came without token ids: pass token_ids to add")
        return shared

    def add(self, routing: Payload | None, token_ids: ArrayLike | None = None) -> None:
        """Place a turn's routing by its `start`. `token_ids` is the whole sequence. A failure changes nothing."""
        if routing is None:
            return
        if not isinstance(routing, RoutedExperts):
            routing = wrap(_core.decode(to_source(routing, "routing", self._options), DEFAULTS))
        turn, held = routing[: len(routing) - routing.padding], len(self)
        known_ids = self._token_ids
        if token_ids is not None:
            ids = as_token_ids(token_ids)
            check_same_history(known_ids, ids)
            _check_token_count(routing, len(ids))
            if len(ids) > len(known_ids):
                known_ids = ids[: max(held, _end(turn))]
        if turn.start > held:
            raise AlignmentError(
                f"routing: expected start {held} or less, got {turn.start}. "
                f"That leaves a gap: positions {held} to {turn.start - 1} have no rows"
            )
        columns = turn[:0].copy() if self._columns is None else self._columns
        # There are no rows to compare, so this only checks layers and top_k.
        _core.compare(rows_source(columns, "the trajectory"), rows_source(turn), self._options)

        first = bisect_right(self._segments, turn.start, key=_end)
        merged = [self._merge(segment, turn) for segment in self._segments[first:]]
        added = [self._keep(turn[held - turn.start :])] if _end(turn) > held else []

        self._segments[first:] = [segment for segment, _ in merged] + added
        self._changed_rows += sum(changed for _, changed in merged)
        self._columns, self._token_ids = columns, known_ids

    def fork(self, at: int | None = None) -> Self:
        """A branch that shares the first `at` rows, or all of them, without copying."""
        end = len(self) if at is None else _core.count(at, "at")
        if end > len(self):
            raise AlignmentError(f"at must be at most the {len(self)} rows held, got {end}")
        branch = type(self)(self._layout, self._options.dtype, self._overlap)
        branch._segments = [segment[: end - segment.start] for segment in self._segments if segment.start < end]
        branch._columns, branch._token_ids = self._columns, self._token_ids[:end]
        return branch

    def finish(self, num_tokens: int, **options: Unpack[Options]) -> RoutedExperts:
        """One row for each of `num_tokens` tokens, with filler for the last if no turn supplied it."""
        merged: Options = {"layout": self._layout, "dtype": self._options.dtype, **options}
        segments = self._segments or ([] if self._columns is None else [self._columns])
        return wrap(_core.join([rows_source(segment) for segment in segments], num_tokens, _core.Options(**merged)))

    def _merge(self, segment: RoutedExperts, turn: RoutedExperts) -> tuple[RoutedExperts, int]:
        """`segment` with the rows of `turn` that win, and how many rows differed."""
        found = _core.compare(rows_source(segment), rows_source(turn), self._options)
        winners = found["other_in_b"] if self._overlap == "last" else found["only_in_b"]
        if not winners:
            return segment, found["changed"]
        parts, position = [], segment.start
        for start, end in winners:
            parts += [_between(segment, position, start), _between(turn, start, end)]
            position = end
        parts.append(_between(segment, position, _end(segment)))
        sources = [rows_source(part) for part in parts]
        for source in sources[1::2]:  # checked apart, for an error to name the true position
            _core.check_ids(source, self._options)
        data, shape, dtype, _, _ = _core.join(sources, len(segment), self._options)
        return wrap((data, shape, dtype, segment.start, 0)), found["changed"]

    def _keep(self, rows: RoutedExperts) -> RoutedExperts:
        """`rows` themselves if they are most of their memory, and else a copy that lets go of the rest."""
        owner = rows.data.obj
        is_most = isinstance(owner, (OwnedBytes, bytes)) and 8 * rows.nbytes >= 7 * memoryview(owner).nbytes
        if not is_most or rows.dtype != self._options.dtype:
            return wrap(_core.decode(rows_source(rows), self._options))
        if self._layout is not None:
            _core.check_ids(rows_source(rows), self._options)
        return rows

    def __getstate__(self) -> tuple[Any, ...]:
        settings = (self._layout, self._options.dtype, self._overlap)
        return _PICKLE_VERSION, settings, self._columns, self._segments, self._token_ids.tolist(), self._changed_rows

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0], _PICKLE_VERSION)
        _, settings, columns, segments, token_ids, changed_rows = state
        Trajectory.__init__(self, *settings)
        for segment in (columns, *segments):
            self.add(segment)
        self._token_ids, self._changed_rows = as_token_ids(token_ids), changed_rows


def _end(rows: RoutedExperts) -> int:
    return rows.start + len(rows)


def _between(rows: RoutedExperts, start: int, end: int) -> RoutedExperts:
    return rows[start - rows.start : end - rows.start]


def _check_token_count(routing: RoutedExperts, tokens: int) -> None:
    # Routing without filler may have been cut short, but filler marks the last token.
    if tokens < _end(routing) - routing.padding or (routing.padding and tokens > _end(routing)):
        raise AlignmentError(
            f"token_ids: expected the whole sequence, prompt and completion, of {_end(routing)} tokens, got {tokens}"
        )
