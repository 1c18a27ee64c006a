"""An episode's turns, joined into samples."""

from __future__ import annotations

from numbers import Integral
from types import MappingProxyType
from typing import Any, Literal, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _core
from .._payloads.sources import Payload
from .._values.errors import AlignmentError, MissingRoutingError, RoutingError
from .._values.layout import MoeLayout
from .._values.options import DecodeKeywords
from .._values.parts import Parts, moved
from .._values.routing import RoutedExperts, check_pickle_version, wrap
from .._values.sample import Sample, adopt
from .._values.sources import rows_source
from .._values.token_ids import frozen_token_ids
from .._values.token_values import tail_of
from . import stored
from .branches import Branches
from .placing import as_token_ids, place, sample_tokens
from .stitch import NewTurn
from .tree import GIVEN, SAMPLED, UNKNOWN, Turn, shared_lengths

_PICKLE_VERSION = 4


class Trajectory:
    """Joins the turns of an episode into samples, so that each request asks only for the rows that are new.

    A turn whose tokens agree with an earlier one's extends it. A turn that differs, as when a chat template drops
    earlier reasoning, opens a *branch* there. `samples` gives one sample for each branch. Every other member that
    describes a sequence speaks of the latest turn's branch.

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
        >>> [len(sample) for sample in trajectory.samples()]
        [4]
    """

    def __init__(
        self, layout: MoeLayout | None = None, dtype: DTypeLike = "int16", overlap: Literal["first", "last"] = "first"
    ) -> None:
        if overlap not in ("first", "last"):
            raise RoutingError(f"overlap must be 'first' or 'last', got {overlap!r}", field="overlap", got=overlap)
        self._options = _core.Options(layout=layout, dtype=dtype)
        self._layout, self._overlap = layout, overlap
        self._branches = Branches()
        # Zero rows with the layers and top_k of the first turn.
        self._columns: RoutedExperts | None = None
        self._changed_rows = 0

    def __len__(self) -> int:
        """The number of rows held."""
        return self._branches.latest.rows_end

    def __repr__(self) -> str:
        branches = f", branches={len(self._branches.tips)}" if len(self._branches.tips) > 1 else ""
        return f"Trajectory(rows={len(self)}, changed_rows={self._changed_rows}{branches})"

    @property
    def changed_rows(self) -> int:
        """How many overlapping rows had other sets of experts than those held."""
        return self._changed_rows

    @property
    def token_ids(self) -> NDArray[np.int32]:
        """The sequence so far, last token included, as a read-only array. It ends where `add` was not given tokens."""
        return frozen_token_ids(self._branches.latest.arrays()[0])

    def next_start(self, prompt: ArrayLike | int) -> int:
        """The first position whose routing the next request has to ask for.

        Args:
            prompt: The request's token ids. Their count is enough if the prompt continues the latest turn.

        Returns:
            How many of the prompt's rows some branch holds, but at most the prompt's length less one, which is all
            that servers accept.

        Raises:
            AlignmentError: The prompt is shorter than the rows held, and no token ids show where it leaves them.
        """
        if isinstance(prompt, Integral):
            branch, length, is_checked = self._branches.latest, _core.count(prompt, "prompt"), False
        else:
            ids = as_token_ids(prompt)
            index, shared = self._branches.closest(ids)
            branch, length = self._branches.tips[index], len(ids)
            if is_checked := shared[index] < branch.end:
                branch = branch.cut(shared[index])
        if length < branch.rows_end and not is_checked:
            raise AlignmentError(
                f"prompt: expected at least the {branch.rows_end} tokens whose rows are held, got {length}. "
                "If history was rewritten, give token ids to add and next_start, or go on with fork(at=...)",
                field="prompt",
                expected=branch.rows_end,
                got=length,
            )
        return max(0, min(branch.rows_end - _ends_with_unmarked_filler(branch), length - 1))

    def shared_prefix(self, token_ids: ArrayLike) -> int:
        """How many of the held rows belong to `token_ids` too.

        Raises:
            AlignmentError: The answer depends on rows that were added without their tokens.
        """
        ids = as_token_ids(token_ids)
        (shared,) = shared_lengths([self._branches.latest], ids)
        if shared == self._branches.latest.end < min(len(self), len(ids)):
            raise _tokens_unknown(self._branches.latest)
        return min(shared, len(self))

    def add(
        self, routing: Sample | Payload | None, token_ids: ArrayLike | None = None, *, start: int | None = None
    ) -> None:
        """Add a turn to the branch that shares the most tokens with it. After an error, nothing has changed.

        Args:
            routing: A `Sample`, a `RoutedExperts`, or anything that `decode` takes. None is ignored. A `Sample`
                without routing still adds its tokens and values.
            token_ids: The whole sequence, prompt and completion. A `Sample` brings its own. Without them, the rows
                go to the latest turn's branch.
            start: The position of row 0, for a payload that does not state it. Without either, the rows are taken
                to cover the whole sequence.

        Raises:
            AlignmentError: The turn's rows start too late for its branch: `expected` is the start to request. Or they
                do not fit its tokens, or the layers and top_k of the earlier turns.
            FormatError: A token id is negative or too large.
            InvalidRoutingError: A row that would be kept has an id out of range.
        """
        if routing is None:
            return
        sample = routing if isinstance(routing, Sample) else None
        token_ids = token_ids if sample is None else sample_tokens(sample, token_ids)
        ids = None if token_ids is None else as_token_ids(token_ids)
        parts = list(routing.routing_parts if isinstance(routing, Sample) else [routing])
        columns = self._columns
        if parts:
            parts[0] = first = place(parts[0], start, None if ids is None else len(ids), self._options)
            columns = first[:0].copy() if columns is None else columns
            if self._columns is None or first.shape[1:] != columns.shape[1:]:
                # There are no rows to compare, so this only checks layers and top_k.
                _core.compare(rows_source(columns, "the trajectory"), rows_source(first), self._options)
        turn = NewTurn(ids, parts, sample, self._options, wins=self._overlap == "last")
        self._branches, changed = self._branches.with_turn(turn)
        self._columns, self._changed_rows = columns, self._changed_rows + changed

    def fork(self, at: int | None = None) -> Self:
        """A separate trajectory that begins with the first `at` rows and tokens, or all. Nothing is copied.

        It holds only the latest turn's branch, and the `extra` of the turns that it holds whole.

        Raises:
            AlignmentError: `at` is above the number of rows held.
        """
        at = None if at is None else _core.count(at, "at")
        if at is not None and at > len(self):
            problem = f"at must be at most the {len(self)} rows held, got {at}"
            raise AlignmentError(problem, field="at", expected=len(self), got=at)
        fork = type(self)(self._layout, self._options.dtype, self._overlap)
        fork._branches, fork._columns = self._branches.fork(at), self._columns
        return fork

    def samples(self, **options: Unpack[DecodeKeywords]) -> list[Sample]:
        """One sample for each branch, oldest first. The trajectory can still take more turns.

        Args:
            **options: As for `finish`. `max_seq_len` cuts the tokens too.

        Returns:
            Samples that share their rows. Each sampled token is `generated` in exactly one of them, with its logprob.
            A branch with nothing to train is left out, unless it is the only one. Routing is None if no turn had any,
            unless `on_missing` is "fill". In `extra`, a later turn's value wins.

        Raises:
            AlignmentError: Rows were added without their tokens, or tokens without their rows.
            MissingRoutingError: Nothing was added.
        """
        tips, limit = self._branches.tips, _core.Options(**self._merged(options)).max_seq_len
        return [
            self._sample_of(branch, trained_from, options)
            for branch, trained_from in zip(tips, self._branches.trained_from, strict=True)
            if len(tips) == 1 or branch.arrays()[1][trained_from:limit].any()
        ]

    def sample(self, **options: Unpack[DecodeKeywords]) -> Sample:
        """The latest turn's branch, with all of its sampled tokens `generated`. Otherwise as `samples`.

        Raises:
            AlignmentError: History was rewritten, so that this would leave out a sampled token other than a turn's
                last. Use `samples`.
        """
        if (position := min(self._branches.sampled_elsewhere(), default=None)) is not None:
            raise AlignmentError(
                f"history was rewritten, so one sample would leave out the token that was sampled at position "
                f"{position}. Use samples(), which gives one sample for each branch",
                field="token_ids",
                position=position,
            )
        return self._sample_of(self._branches.latest, 0, options)

    def _sample_of(self, branch: Turn, trained_from: int, options: DecodeKeywords) -> Sample:
        if branch.end < branch.rows_end:
            raise _tokens_unknown(branch)
        if not branch.end and self._columns is None:
            raise MissingRoutingError("the trajectory is empty: add a Sample first")
        ids, marks, logprobs = branch.arrays()
        if UNKNOWN not in marks[trained_from:]:
            marks[:trained_from], logprobs[:trained_from] = GIVEN, 0
        # If no generated token has a known logprob, the sample gets None and not an array of NaN.
        is_unknown = np.isnan(logprobs)
        has_logprobs = not is_unknown.any() or (~is_unknown & ((marks == SAMPLED) | (logprobs != 0))).any()
        extra = {name: value for turn in branch.split()[1] if turn.extra for name, value in turn.extra.items()}
        sample = adopt(frozen_token_ids(ids), self._parts(branch, options), len(ids), None)._replace(
            _generated=None if UNKNOWN in marks else tail_of(marks),
            _logprobs=tail_of(logprobs) if has_logprobs else None,
            extra=MappingProxyType(extra),
        )
        return sample if options.get("max_seq_len") is None else sample[: options["max_seq_len"]]

    def _parts(self, branch: Turn, options: DecodeKeywords) -> Parts:
        """The branch's rows, as they are if the options allow it, and then the missing rows and the filler."""
        uncut = _core.Options(**self._merged({**options, "max_seq_len": None}))
        fills = options.get("on_missing") == "fill"
        if self._columns is None and not fills:
            return ()
        parts, lacking = branch.rows_from(0), branch.end - branch.rows_end
        if not parts or (lacking > 1 and not fills) or uncut.dtype != self._options.dtype or "max_bytes" in options:
            return (self._joined(branch, branch.end, options),)
        if options.get("layout", self._layout) != self._layout:
            for part in parts:
                _core.check_ids(rows_source(part), uncut)
        # The ending is made after the last row, which `pad="repeat"` copies.
        ending = wrap(_core.join([rows_source(parts[-1][-1:])], lacking + 1, uncut))[1:]
        return (*parts, moved(ending, branch.rows_end, ending.padding)) if len(ending) else tuple(parts)

    def finish(self, num_tokens: int, **options: Unpack[DecodeKeywords]) -> RoutedExperts:
        """The routing alone: one row for each token, with filler for the last if no turn supplied it.

        Args:
            num_tokens: The length of the sequence: the number of rows held, or one more.
            **options: As for `from_response`. `on_missing="fill"` allows more tokens, and `allow_surplus` fewer.

        Raises:
            AlignmentError: `num_tokens` does not fit the rows.
            MissingRoutingError: No routing was added.
        """
        return self._joined(self._branches.latest, num_tokens, options)

    def _joined(self, branch: Turn, num_tokens: int, options: DecodeKeywords) -> RoutedExperts:
        parts = branch.rows_from(0) or ([] if self._columns is None else [self._columns])
        return wrap(_core.join(list(map(rows_source, parts)), num_tokens, _core.Options(**self._merged(options))))

    def _merged(self, options: DecodeKeywords) -> DecodeKeywords:
        return {"layout": self._layout, "dtype": self._options.dtype, **options}

    def __getstate__(self) -> tuple[Any, ...]:
        settings = self._layout, self._options.dtype, self._overlap
        return _PICKLE_VERSION, settings, self._columns, stored.to_plain(self._branches), self._changed_rows

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, settings, columns, *rest = state
        check_pickle_version(version, _PICKLE_VERSION)
        Trajectory.__init__(self, *settings)
        self._columns = columns
        if version < 4:
            rows, token_ids, self._changed_rows, *values = rest
            self._branches = stored.from_one_sequence(rows, token_ids, *values)
        else:
            plain, self._changed_rows = rest
            self._branches = stored.from_plain(*plain)


def _ends_with_unmarked_filler(branch: Turn) -> bool:
    """Whether only the very last row is all zeros, as after a reply's routing went through a plain array."""
    end = branch.rows_end
    if end < 2 or np.count_nonzero(last := np.asarray(branch.rows_from(end - 1)[0])):
        return False
    return last.shape[2] > 1 and bool(np.asarray(branch.rows_from(end - 2)[0])[0].any())


def _tokens_unknown(branch: Turn) -> AlignmentError:
    problem = f"the rows from position {branch.end} on came without token ids: pass token_ids to add, or a Sample"
    return AlignmentError(problem, field="token_ids", expected=branch.rows_end, got=branch.end, position=branch.end)
