"""Reads the arguments of `Trajectory.add`: the token ids, and routing at a position that fits them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .._payloads.fields import fields_of
from .._payloads.sources import Payload, to_source
from .._values.errors import AlignmentError
from .._values.options import DEFAULTS
from .._values.parts import end_of, moved
from .._values.routing import RoutedExperts, wrap
from .._values.sample import Sample
from .._values.token_ids import common_prefix, flat_integers


def as_token_ids(token_ids: ArrayLike) -> NDArray[Any]:
    """A contiguous array of integers. The caller's own array is not copied."""
    if isinstance(token_ids, list) and (data := _core.plain_token_ids(token_ids)) is not None:
        return np.frombuffer(data, np.int32)
    ids = flat_integers(token_ids)
    # numpy would join uint64 and a signed type as floats.
    is_joinable = ids.dtype.isnative and (ids.dtype.kind == "i" or (ids.dtype.kind == "u" and ids.itemsize < 8))
    return np.ascontiguousarray(ids, None if is_joinable else np.int64)


def sample_tokens(sample: Sample, token_ids: ArrayLike | None) -> ArrayLike:
    """The sample's tokens. Any that the caller gave beside it must be the same."""
    if token_ids is not None:
        ids = flat_integers(token_ids)
        position = common_prefix(sample.token_ids, ids)
        if position < max(len(sample), len(ids)):
            problem = f"token_ids: they differ from the sample's own at position {position}"
            raise AlignmentError(problem, field="token_ids", position=position)
    return sample.token_ids


def place(payload: Payload, start: int | None, tokens: int | None, options: _core.Options) -> RoutedExperts:
    """The payload's rows at their position. `tokens` is the length of the whole sequence, if it is known."""
    if isinstance(payload, RoutedExperts):
        rows, states_start = payload, True
    else:
        rows = wrap(_core.decode(to_source(payload, "routing", options), DEFAULTS))
        states_start = rows.start > 0 or (fields_of(payload) or {}).get("start") is not None
    if start is not None:
        rows = _moved(rows, _core.count(start, "start"), states_start)
    if tokens is not None:
        if start is None and not states_start:
            _check_is_whole(rows, tokens)
        _check_ends_within(rows, tokens)
    return rows


def _moved(rows: RoutedExperts, start: int, states_start: bool) -> RoutedExperts:
    if states_start and start != rows.start:
        raise AlignmentError(
            f"start: the routing states that it starts at {rows.start}, got {start}",
            field="start",
            expected=rows.start,
            got=start,
        )
    return moved(rows, start, rows.padding)


def _check_is_whole(rows: RoutedExperts, tokens: int) -> None:
    """Too few rows may be the last ones of the sequence or the first ones, and nothing tells which."""
    if len(rows) < tokens - 1:
        raise AlignmentError(
            f"routing: it states no start, so expected {tokens - 1} or {tokens} rows for {tokens} tokens, "
            f"got {len(rows)}",
            field="routing",
            expected=tokens - 1,
            got=len(rows),
            remedy="start",
        )


def _check_ends_within(rows: RoutedExperts, tokens: int) -> None:
    # Routing without filler may end before the tokens do. But filler belongs to the last token, so it must be there.
    end = end_of(rows)
    if tokens < end - rows.padding or (rows.padding and tokens > end):
        raise AlignmentError(
            f"token_ids: expected the whole sequence, prompt and completion, of {end} tokens, got {tokens}",
            field="token_ids",
            expected=end,
            got=tokens,
        )
