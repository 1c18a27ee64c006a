"""Finds where each sample lies in the lines of a call's `input_ids`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import AlignmentError, MoeLayout, Sample, Shard, Sharding, shard
from .._replay.call import Call
from .._replay.rows import Arrange, Rows, narrow_type


@dataclass(frozen=True, eq=False)
class ModelCall(Call):
    """`other_mask` describes an attention mask that does not lie as the tokens do."""

    other_mask: str | None = None


def prepare_samples(samples: list[Sample], layout: MoeLayout) -> Arrange:
    """The ids are checked and copied once, end to end. Each call then only needs an index into them."""
    packed = shard(samples, layout=layout, sharding=Sharding(), on_missing="fill", dtype=narrow_type(layout))
    return partial(_arrange, packed)


def _arrange(packed: Shard, call: Call | None) -> Rows:
    if not isinstance(call, ModelCall) or call.input_ids is None or call.other_mask:
        given = "a layer was called by itself" if call is None else getattr(call, "other_mask", None)
        raise AlignmentError(
            f"force(samples) reads their places from input_ids and a 2-D attention_mask, but "
            f"{given or 'the call has no input_ids'}. Force a Batch from stack or pack instead",
            field="input_ids",
        )
    input_ids, is_token = np.asarray(call.input_ids.cpu()), call.attended()
    has_mask = call.attention_mask is not None
    tokens = np.asarray(packed.token_ids)
    starts = np.append(0, np.cumsum(packed.lengths))
    if len(packed.lengths) == len(input_ids):
        firsts, counts = starts[:-1], _prefix_lengths(packed.lengths, is_token.sum(axis=1), has_mask)
    else:
        ends = starts[_ends_of_packed_lines(tokens, starts, input_ids, is_token, has_mask)]
        firsts, counts = np.append(0, ends[:-1]), np.diff(ends, prepend=0)

    whole, given = Rows.from_shard(packed), input_ids.ravel()
    if counts.sum() == len(tokens) == len(given):  # no padding and no cut, so the rows are in order already
        rows, source, differs = whole, None, tokens != given
    else:
        place_in_line = is_token.cumsum(axis=1) - 1
        is_token = (is_token & (place_in_line < counts[:, None])).ravel()
        source = np.where(is_token, (firsts[:, None] + place_in_line).ravel(), 0)

        def spread(values: NDArray[Any], padding: int) -> NDArray[Any]:
            filler = values.dtype.type(padding)
            return np.where(is_token, values[source] if len(values) else filler, filler)

        rows = Rows(whole.ids, spread(whole.is_forced, 0), spread(whole.sample, -1), spread(whole.needs_row, 0), source)
        differs = is_token & (spread(tokens, -1) != given)
    if differs.any():
        cell = int(differs.argmax())
        row = cell if source is None else int(source[cell])
        raise _other_token(packed, row, input_ids, *divmod(cell, input_ids.shape[1]))
    return rows


def _prefix_lengths(lengths: NDArray[Any], room: NDArray[Any], has_mask: bool) -> NDArray[Any]:
    if has_mask and (too_long := room > lengths).any():
        line = int(too_long.argmax())
        expected, got = int(lengths[line]), int(room[line])
        problem = f"attention_mask: line {line} has {got} tokens, but sample {line} has only {expected}"
        raise AlignmentError(problem, field="attention_mask", expected=expected, got=got)
    return np.asarray(np.minimum(lengths, room))


def _ends_of_packed_lines(
    tokens: NDArray[Any], starts: NDArray[Any], input_ids: NDArray[Any], is_token: NDArray[Any], has_mask: bool
) -> list[int]:
    """For each line, how many samples lie in it or before it."""
    samples, lines = len(starts) - 1, len(input_ids)
    ends, first = [], 0
    for line, room in enumerate(is_token.sum(axis=1).tolist() if samples > lines else ()):
        end = int(np.searchsorted(starts, starts[first] + room, side="right")) - 1
        if has_mask and (held := int(starts[end] - starts[first])) != room:
            raise AlignmentError(
                f"attention_mask: line {line} has {room} tokens, but the whole samples that fit, from sample {first} "
                f"on, have {held}. With more samples than lines, they must be packed whole and in order",
                field="attention_mask",
                expected=held,
                got=room,
            )
        if not has_mask and line < lines - 1:
            # Only the tokens show where this line's padding begins. Its first sample must be there in any case.
            expected = tokens[starts[first] : starts[end]]
            if (differing := np.flatnonzero(expected != input_ids[line, : len(expected)])).size:
                end = max(int(np.searchsorted(starts, starts[first] + differing[0], side="right")) - 1, first + 1)
        ends.append(first := end)
    if first != samples or len(ends) != lines:
        raise AlignmentError(
            f"input_ids of shape {list(input_ids.shape)} do not hold the {samples} samples, which have {len(tokens)} "
            "tokens. Give one sample for each line, or pack them whole and in order",
            field="input_ids",
            expected=samples,
            got=lines if samples < lines else first,
        )
    return ends


def _other_token(packed: Shard, row: int, input_ids: NDArray[Any], line: int, column: int) -> AlignmentError:
    sample, position = int(packed.sample[row]), int(packed.position[row])
    expected, got = int(np.asarray(packed.token_ids)[row]), int(input_ids[line, column])
    return AlignmentError(
        f"input_ids: expected token {expected} of sample {sample}, position {position}, at [{line}, {column}], "
        f"got {got}. The tokens were changed, the samples are in another order, or padding is not masked",
        field="input_ids",
        expected=expected,
        got=got,
        position=position,
    )
