"""The routing of one conversation, stitched from its turns by position."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Literal, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _core
from .._payloads.sources import Payload
from .._values.errors import AlignmentError, MissingRoutingError, RoutingError
from .._values.layout import MoeLayout
from .._values.options import Options
from .._values.parts import Parts, for_pickle, moved
from .._values.routing import RoutedExperts, check_pickle_version, wrap
from .._values.sample import Sample, adopt
from .._values.sources import rows_source
from .._values.token_ids import frozen_token_ids
from .row_chain import RowChain
from .stitch import stitch
from .token_history import TokenHistory, as_token_ids
from .turn import place, sample_tokens
from .turn_values import TurnValues

# Version 1 held the token ids of the rows only. Version 2 held the whole sequence, but no mask, logprobs or extra.
_PICKLE_VERSION = 3


class Trajectory:
    """Joins the turns of one conversation into one sample, so that each request asks only for the rows that are new.

    It holds rows from position 0 on, and checks each turn's tokens against those that the rows belong to.

    Args:
        layout: The model's. With it, expert ids are checked against the number of experts.
        dtype: How the rows are stored: "int16" or "uint8".
        overlap: Where turns overlap, whether the "first" or the "last" one's row is kept. A real row always beats a
            missing or an all-zero one.

    Example:
        >>> trajectory = Trajectory()
        >>> trajectory.add(Sample([5, 6], RoutedExperts.from_numpy([[[1, 2]]])))
        >>> trajectory.next_start([5, 6, 7])
        1
        >>> trajectory.add(Sample([5, 6, 7, 8], RoutedExperts.from_numpy([[[3, 4]], [[5, 6]]], start=1)))
        >>> len(trajectory.sample())
        4
    """

    def __init__(
        self, layout: MoeLayout | None = None, dtype: DTypeLike = "int16", overlap: Literal["first", "last"] = "first"
    ) -> None:
        if overlap not in ("first", "last"):
            raise RoutingError(f"overlap must be 'first' or 'last', got {overlap!r}", field="overlap", got=overlap)
        self._options = _core.Options(layout=layout, dtype=dtype)
        self._layout, self._overlap = layout, overlap
        self._rows = RowChain()
        # Zero rows with the layers and top_k of the first turn.
        self._columns: RoutedExperts | None = None
        # As far as `add` was told. Tokens past the rows are not binding: no row depends on them yet.
        self._tokens = TokenHistory()
        self._values = TurnValues()
        self._changed_rows = 0

    def __len__(self) -> int:
        """The number of rows held."""
        return self._rows.end

    def __repr__(self) -> str:
        return f"Trajectory(rows={len(self)}, changed_rows={self._changed_rows})"

    @property
    def changed_rows(self) -> int:
        """How many overlapping rows had other sets of experts than those held."""
        return self._changed_rows

    @property
    def token_ids(self) -> NDArray[np.int32]:
        """The sequence so far, last token included, as a read-only array. It ends where `add` was not given tokens."""
        return frozen_token_ids(self._tokens.to_numpy())

    def next_start(self, prompt: ArrayLike | int) -> int:
        """The first position whose routing the next request has to ask for.

        Args:
            prompt: The request's token ids, or just their count.

        Returns:
            The number of rows held, but at most the prompt's length less one, which is all that servers accept.

        Raises:
            AlignmentError: The prompt does not begin with the tokens whose rows are held. Go on from a `fork`.
        """
        if isinstance(prompt, Integral):
            length = _core.count(prompt, "prompt")
        else:
            token_ids = as_token_ids(prompt)
            self._tokens.cut(len(self)).check_continued_by(token_ids)
            length = len(token_ids)
        if length < len(self):
            raise AlignmentError(
                f"prompt: expected at least the {len(self)} tokens whose rows are held, got {length}. "
                f"History was rewritten: go on with fork(at=...), at most {length}",
                field="prompt",
                expected=len(self),
                got=length,
            )
        return max(0, min(len(self) - self._rows.ends_with_unmarked_filler(), length - 1))

    def shared_prefix(self, token_ids: ArrayLike) -> int:
        """How many of the held rows belong to `token_ids` too: the place to `fork` at.

        Raises:
            AlignmentError: The answer depends on rows that were added without their tokens.
        """
        ids, known = as_token_ids(token_ids), self._tokens.cut(len(self))
        shared = known.common_prefix(ids)
        if shared == len(known) < min(len(self), len(ids)):
            raise self._tokens_unknown()
        return shared

    def add(
        self, routing: Sample | Payload | None, token_ids: ArrayLike | None = None, *, start: int | None = None
    ) -> None:
        """Place a turn's rows by their start, without its filler row. After an error, nothing has changed.

        Args:
            routing: A `Sample`, a `RoutedExperts`, or anything that `decode` takes. None is ignored. A `Sample`
                without routing adds only its tokens.
            token_ids: The whole sequence, prompt and completion. A `Sample` brings its own.
            start: The position of row 0, for a payload that does not state it. Without either, the rows are taken
                to cover the whole sequence.

        Raises:
            AlignmentError: A token differs from the one that a held row belongs to; the turn leaves a gap; or its
                rows do not fit its tokens, or the layers and top_k of the earlier turns.
            InvalidRoutingError: A row that would be kept has an id out of range.
        """
        sample = routing if isinstance(routing, Sample) else None
        if sample is not None:
            token_ids = sample_tokens(sample, token_ids)
        elif routing is None:
            return
        ids = None if token_ids is None else as_token_ids(token_ids)
        binding = self._tokens.cut(len(self))
        if ids is not None:
            binding.check_continued_by(ids)
        rows, columns, changed = self._rows, self._columns, 0
        for index, part in enumerate([routing] if sample is None else sample.routing_parts):
            turn = place(part, None if index else start, None if ids is None else len(ids), self._options)
            columns = turn[:0].copy() if columns is None else columns
            if self._columns is None or turn.shape[1:] != columns.shape[1:]:
                # There are no rows to compare, so this only checks layers and top_k.
                _core.compare(rows_source(columns, "the trajectory"), rows_source(turn), self._options)
            turn_wins, check_ids = self._overlap == "last", self._layout is not None
            rows, differing = stitch(rows, turn, self._options, turn_wins=turn_wins, check_ids=check_ids)
            changed += differing

        tokens = binding if rows.end > len(self) else self._tokens
        if ids is not None and len(ids) > len(binding):
            tokens = binding.extended_to(ids)
        self._values = self._values.with_turn(sample, tokens, len(binding))
        self._rows, self._columns, self._tokens = rows, columns, tokens
        self._changed_rows += changed

    def fork(self, at: int | None = None) -> Self:
        """A branch that shares the first `at` rows and tokens, or all of them, without copying.

        Raises:
            AlignmentError: `at` is above the number of rows held.
        """
        branch = type(self)(self._layout, self._options.dtype, self._overlap)
        branch._rows, branch._columns, branch._tokens = self._rows, self._columns, self._tokens
        branch._values = self._values
        if at is not None:
            end = _core.count(at, "at")
            if end > len(self):
                problem = f"at must be at most the {len(self)} rows held, got {end}"
                raise AlignmentError(problem, field="at", expected=len(self), got=end)
            branch._rows, branch._tokens = self._rows.cut(end), self._tokens.cut(end)
            # A fork after the last row drops the last token, but remembers that it was generated, in case it returns.
            if end < len(self):
                branch._values = self._values.cut(end)
        return branch

    def sample(self, **options: Unpack[Options]) -> Sample:
        """The conversation so far. The trajectory can still take more turns.

        Args:
            **options: As for `finish`. `max_seq_len` cuts the tokens too.

        Returns:
            `token_ids` with one row each. Its routing is None if no turn had any, unless `on_missing` is "fill". It
            shares its rows with the trajectory and its forks. `generated` and `logprobs` are those of all turns
            together, or None if a turn had none. In `extra`, a later turn's value wins.

        Raises:
            AlignmentError: Rows were added without their tokens, or tokens without their rows.
            MissingRoutingError: Nothing was added.
        """
        if len(self._tokens) < len(self):
            raise self._tokens_unknown()
        if not self._tokens and self._columns is None:
            raise MissingRoutingError("the trajectory is empty: add a Sample first")
        merged = self._merged(options)
        checked = _core.Options(**merged)
        ids, parts = self.token_ids, Parts()
        if self._columns is not None or options.get("on_missing") == "fill":
            parts = self._parts(len(ids), merged, checked)
        sample = self._values.applied_to(adopt(ids, None)._replace(routing_parts=parts))
        return sample[: options.get("max_seq_len")]

    def _parts(self, tokens: int, options: Options, checked: _core.Options) -> Parts:
        """The rows held, as they are if the options allow it, and then the missing rows and the filler."""
        segments = self._rows.segments()
        is_short = tokens > len(self) + 1 and options.get("on_missing") != "fill"
        if not segments or is_short or checked.dtype != self._options.dtype or "max_bytes" in options:
            return (self.finish(tokens, **options),)
        if options["layout"] != self._layout:
            for segment in segments:
                _core.check_ids(rows_source(segment), checked)
        # The ending is made after the last row, which `pad="repeat"` copies.
        uncut: Options = {**options, "max_seq_len": None}
        ending = wrap(_core.join([rows_source(segments[-1][-1:])], tokens - len(self) + 1, _core.Options(**uncut)))[1:]
        return (*segments, moved(ending, len(self), ending.padding)) if len(ending) else tuple(segments)

    def finish(self, num_tokens: int, **options: Unpack[Options]) -> RoutedExperts:
        """The routing alone: one row for each token, with filler for the last if no turn supplied it.

        Args:
            num_tokens: The length of the sequence: the number of rows held, or one more.
            **options: As for `from_response`. `on_missing="fill"` allows more tokens, and `allow_surplus` fewer.

        Raises:
            AlignmentError: `num_tokens` does not fit the rows.
            MissingRoutingError: No routing was added.
        """
        segments = self._rows.segments() or ([] if self._columns is None else [self._columns])
        checked = _core.Options(**self._merged(options))
        return wrap(_core.join([rows_source(segment) for segment in segments], num_tokens, checked))

    def _merged(self, options: Options) -> Options:
        return {"layout": self._layout, "dtype": self._options.dtype, **options}

    def _tokens_unknown(self) -> AlignmentError:
        known = len(self._tokens)
        problem = f"the rows from position {known} on came without token ids: pass token_ids to add, or a Sample"
        return AlignmentError(problem, field="token_ids", expected=len(self), got=known, position=known)

    def __getstate__(self) -> tuple[Any, ...]:
        settings, token_ids = (self._layout, self._options.dtype, self._overlap), self._tokens.to_numpy().tolist()
        segments, values = for_pickle(self._rows.segments()), self._values.to_plain(len(token_ids))
        return _PICKLE_VERSION, settings, self._columns, segments, token_ids, self._changed_rows, values

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0], _PICKLE_VERSION)
        _, settings, columns, segments, token_ids, changed_rows = state[:6]
        Trajectory.__init__(self, *settings)
        for segment in (columns, *segments):
            Trajectory.add(self, segment)
        self._tokens, self._changed_rows = TokenHistory().extended_to(as_token_ids(token_ids)), changed_rows
        if state[0] >= 3:
            self._values = TurnValues.from_plain(self._tokens, *state[6])
        elif token_ids:
            self._values = TurnValues().with_turn(None, self._tokens, 0)
