"""Finds where each of a list of samples lies in a call's `input_ids`, and verifies its tokens there."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import AlignmentError, MoeLayout, Sample, Shard, Sharding, shard
from .._replay.call import Call, check_padding, is_padding
from .._replay.forced import Arrange, ForcedRouting, narrow_type
from .._values.options import OnMissing
from .._values.token_ids import common_prefix, token_mismatch
from ._call import ModelCall


def prepare_samples(samples: list[Sample], layout: MoeLayout, on_missing: OnMissing) -> Arrange:
    """The ids are checked and copied once, end to end. Each call then only needs an index into them."""
    joined = shard(samples, layout=layout, sharding=Sharding(), on_missing=on_missing, dtype=narrow_type(layout))
    return partial(_arrange, joined)


def _arrange(joined: Shard, call: Call | None) -> ForcedRouting:
    if not isinstance(call, ModelCall) or call.input_ids is None:
        reason = "a layer was called by itself" if call is None else "the call has no input_ids"
        problem = f"force(samples) finds them in input_ids, but {reason}. Force a Batch from stack or pack instead"
        raise AlignmentError(problem, field="input_ids")
    source, routing = (
        _Placement(joined, call, np.asarray(call.input_ids.cpu())).find(),
        ForcedRouting.from_shard(joined),
    )
    return routing if source is None else routing.reordered(source.ravel())


class _Placement:
    """Works out the *source* of each cell of `input_ids`: its index in the joined samples, or -1 at padding."""

    def __init__(self, joined: Shard, call: ModelCall, input_ids: NDArray[Any]) -> None:
        self._joined, self._call, self._input_ids = joined, call, input_ids
        self._tokens = np.asarray(joined.token_ids)
        self._starts = np.append(0, np.cumsum(joined.lengths))
        self._attended = call.attended()

    def find(self) -> NDArray[Any] | None:
        """The sources under the first reading of the call whose tokens match. None if it is just the joined samples."""
        cached = 0 if self._call.cache is None else int(self._call.cache.get_seq_length())
        if (cached_mask := self._call.cached_mask) is not None and cached_mask.shape[1] not in (0, cached):
            problem = f"attention_mask: it has {cached_mask.shape[1]} more columns than input_ids, but {cached} tokens "
            raise AlignmentError(f"{problem}are cached. Force a Batch instead", field="attention_mask")
        if cached:
            return self._one_per_row(cached)
        positions = self._positions()
        readings: list[Callable[[], NDArray[Any] | None]]
        if len(self._joined.lengths) == len(self._input_ids):
            readings = [self._one_per_row]
            if positions is not None and self._call.attention_mask is None:  # they may show padding on the left
                readings.append(partial(self._by_positions, positions))
        elif positions is None:
            readings = [self._packed_whole]
        else:
            by_positions = partial(self._by_positions, positions)
            # The last is for positions that restart for another reason, such as an image.
            readings = [by_positions, partial(by_positions, without_last_tokens=True), self._packed_whole]
        errors = []
        for reading in readings:
            try:
                return reading()
            except AlignmentError as error:
                errors.append(error)
        raise errors[0]

    def _one_per_row(self, cached: int = 0) -> NDArray[Any] | None:
        """Each batch row holds its sample or the beginning of it, from where the KV cache ends."""
        lengths, room, cached_mask = self._joined.lengths, self._attended.sum(axis=1), self._call.cached_mask
        if len(lengths) != len(room):
            raise self._count_error("With a KV cache, give one sample for each batch row")
        skipped = np.full(len(room), cached)
        if cached and cached_mask is not None and cached_mask.shape[1] == cached:
            skipped = np.asarray(cached_mask.bool().sum(1).cpu())
        if self._call.attention_mask is not None and (is_too_long := skipped + room > lengths).any():
            row = int(is_too_long.argmax())
            expected, got = int(lengths[row]), int(skipped[row] + room[row])
            problem = f"attention_mask: batch row {row} has {got} tokens, but sample {row} has only {expected}"
            raise AlignmentError(problem, field="attention_mask", expected=expected, got=got)
        return self._fill_rows(self._starts[:-1] + skipped, np.minimum(lengths - skipped, room))

    def _packed_whole(self) -> NDArray[Any] | None:
        """Each batch row holds as many whole samples as fit, with no gap between them other than masked cells."""
        samples, rows, starts = len(self._joined.lengths), len(self._input_ids), self._starts
        bounds = [0]  # the first sample of each batch row
        for row, room in enumerate(self._attended.sum(axis=1).tolist() if samples > rows else ()):
            first = bounds[-1]
            end = int(np.searchsorted(starts, starts[first] + room, side="right")) - 1
            if self._call.attention_mask is None:
                if row < rows - 1:
                    # Only the tokens show where this row's padding begins. It has at least one sample.
                    matching = common_prefix(self._tokens[starts[first] : starts[end]], self._input_ids[row])
                    whole = int(np.searchsorted(starts, starts[first] + matching, side="right")) - 1
                    end = min(max(whole, first + 1), end)
            elif (held := int(starts[end] - starts[first])) != room:
                raise AlignmentError(
                    f"attention_mask: batch row {row} has {room} tokens, but the whole samples that fit, from sample "
                    f"{first} on, have {held}. Without position_ids, samples must be packed whole and in order",
                    field="attention_mask",
                    expected=held,
                    got=room,
                )
            bounds.append(end)
        if bounds[-1] != samples or len(bounds) != rows + 1:
            raise self._count_error("Give one sample for each batch row, or pack them in order, with position_ids")
        return self._fill_rows(starts[bounds[:-1]], np.diff(starts[bounds]))

    def _fill_rows(self, firsts: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any] | None:
        """The unmasked cells of batch row r begin with `counts[r]` of the joined tokens, from `firsts[r]` on."""
        is_everything = len(self._tokens) == self._input_ids.size == np.maximum(counts, 0).sum()
        if is_everything and np.array_equal(self._tokens, self._input_ids.ravel()):
            return None
        place = self._attended.cumsum(axis=1) - 1
        return self._verified(np.where(self._attended & (place < counts[:, None]), firsts[:, None] + place, -1))

    def _positions(self) -> NDArray[Any] | None:
        """The call's `position_ids` in the shape of its tokens, if they ever stop rising within a batch row."""
        given, shape = self._call.position_ids, self._input_ids.shape
        if getattr(given, "shape", ())[-2:] not in (shape, (1, shape[1])):
            return None
        # A multimodal model has several sets of positions. The first is the text's.
        positions = np.broadcast_to(np.asarray((given[0] if given.ndim == 3 else given).cpu()), shape)
        return positions if (positions[:, 1:] <= positions[:, :-1]).any() else None

    def _by_positions(self, positions: NDArray[Any], without_last_tokens: bool = False) -> NDArray[Any]:
        """Each run of rising positions holds the next sample or its beginning, and then padding. Or only padding."""
        source, sample, samples = np.full(self._input_ids.shape, -1), 0, len(self._joined.lengths)
        for row, is_attended in enumerate(self._attended):
            columns, first_in_row = np.flatnonzero(is_attended), sample
            restarts = np.flatnonzero(np.diff(positions[row, columns]) <= 0) + 1
            for run in np.split(columns, restarts) if len(columns) else ():
                if sample == samples:
                    break
                skipped = self._shared_prompt(sample, range(first_in_row, sample), int(positions[row, run[0]]))
                expected = self._tokens_of(sample)[skipped : -1 if without_last_tokens else None]
                given = self._input_ids[row, run]
                # One matching token is weak evidence, since the padding token may be the one that begins each sample.
                is_last_chance = row == len(source) - 1 and run[-1] == columns[-1]
                needed = 1 if len(expected) <= 2 or is_last_chance else 2
                if common_prefix(expected, given) >= needed or not is_padding(given):
                    covered = run[: len(expected)]
                    source[row, covered] = self._starts[sample] + skipped + np.arange(len(covered))
                    sample += 1
        self._verified(source)
        if sample < samples:
            raise self._count_error(f"The position_ids show only {sample} of them")
        return source

    def _shared_prompt(self, sample: int, earlier: range, first_position: int) -> int:
        """How many of a sample's tokens are absent because a 4-D mask lets it attend to an earlier sample's."""
        if not self._call.has_pairwise_mask or not 0 < first_position < self._joined.lengths[sample]:
            return 0
        prompt = self._tokens_of(sample)[:first_position]
        is_shared = any(np.array_equal(self._tokens_of(other)[:first_position], prompt) for other in earlier)
        return first_position if is_shared else 0

    def _tokens_of(self, sample: int) -> NDArray[Any]:
        return self._tokens[self._starts[sample] : self._starts[sample + 1]]

    def _verified(self, source: NDArray[Any]) -> NDArray[Any]:
        is_covered = source >= 0
        if (differs := is_covered & (np.append(self._tokens, -1)[source] != self._input_ids)).any():
            row, column = np.argwhere(differs)[0].tolist()
            index = source[row, column]
            raise token_mismatch(
                "input_ids",
                expected=self._tokens[index],
                got=self._input_ids[row, column],
                position=int(self._joined.position[index]),
                sample=int(self._joined.sample[index]),
                place=f"at [{row}, {column}]",
                cause="The tokens were changed, the samples are in another order, or padding is not masked",
            )
        check_padding(self._input_ids[self._attended & ~is_covered])
        return source

    def _count_error(self, advice: str) -> AlignmentError:
        samples, shape = len(self._joined.lengths), list(self._input_ids.shape)
        problem = f"input_ids of shape {shape} do not hold the {samples} samples, which have {len(self._tokens)} tokens"
        return AlignmentError(f"{problem}. {advice}", field="input_ids", expected=samples, got=shape[0])
