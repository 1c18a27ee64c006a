"""Selects the rows that `diff` and `expert_load` look at, from a sequence or a batch and an optional mask."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .._batches.batch import Batch
from .._payloads.sources import Payload, to_source
from .._values.arrays import bool_array, host_array
from .._values.errors import AlignmentError
from .._values.layout import MoeLayout
from .._values.sample import Sample
from .._values.sources import array_source


class FlatRouting(NamedTuple):
    """One sequence's routing, or a batch's with its sequences laid end to end."""

    source: _core.Source
    batch_shape: tuple[int, ...] | None  # [T] or [B, T] before flattening, or None for one sequence
    is_real: NDArray[np.bool_] | None  # a Batch's mask
    token_ids: NDArray[np.int32] | None


def source_of(routing: Sample | Payload, field: str, options: _core.Options) -> _core.Source:
    if hasattr(routing, "ids") and hasattr(routing, "mask"):
        raise TypeError(
            f"{field}: expected a Sample or its routing, got a {type(routing).__name__}. "
            "The real rows of a Batch are batch.ids[batch.mask]"
        )
    return to_source(routing.routing if isinstance(routing, Sample) else routing, field, options)


def flatten(routing: Any, field: str, layout: MoeLayout | None) -> FlatRouting:
    token_ids = routing.token_ids if isinstance(routing, (Sample, Batch)) else None
    if isinstance(routing, Batch):
        ids, is_real = host_array(routing.ids, field), bool_array(routing.mask, "mask")
    elif getattr(routing, "ndim", None) == 4:
        ids, is_real = host_array(routing, field), None
    else:
        return FlatRouting(source_of(routing, field, _core.Options(layout=layout)), None, None, token_ids)
    rows = ids.shape[:-2]
    return FlatRouting(array_source(ids.reshape(math.prod(rows), *ids.shape[-2:]), field), rows, is_real, token_ids)


def wanted_rows(mask: ArrayLike | None, *routings: FlatRouting) -> bytes | None:
    """One byte for each position, which is 1 if the position counts. None means that every position counts."""
    masks = [routing.is_real for routing in routings if routing.is_real is not None]
    masks += [] if mask is None else [bool_array(mask, "mask")]
    shape = next((routing.batch_shape for routing in routings if routing.batch_shape is not None), None)
    if shape is None:
        return _check_mask_length(masks[0], [routing.source for routing in routings]).tobytes() if masks else None
    for source, batch_shape, _, _ in routings:
        end = source.start + source.shape[0]
        # One sequence's routing may lack the row of its last token.
        lacks_last = source.padding == 0 and end + 1 == shape[-1]
        _check_rows(source.field, shape, batch_shape or (end + lacks_last,))
    wanted = np.ones(shape, np.bool_).ravel()
    for flags in masks:
        _check_rows("mask", shape, flags.shape)
        wanted &= flags.ravel()
    return wanted.tobytes()


def _check_mask_length(mask: NDArray[np.bool_], sources: list[_core.Source]) -> NDArray[np.bool_]:
    """A mask may stop after the last position that has a row, or go on to the last token."""
    least = min(source.start + source.shape[0] - source.padding for source in sources)
    most = max(source.start + source.shape[0] + (source.padding == 0) for source in sources)
    if _as_stacked(mask.shape) != (1, mask.size) or not least <= mask.size <= most:
        problem = f"mask: expected one flag for each position from 0, {least} to {most} in all, got shape {mask.shape}"
        raise AlignmentError(problem, field="mask", expected=most, got=mask.size)
    return mask


def _check_rows(field: str, expected: tuple[int, ...], got: tuple[int, ...]) -> None:
    if _as_stacked(expected) != _as_stacked(got):
        problem = f"{field}: expected rows of shape {expected}, as in the batch, got {got}"
        raise AlignmentError(problem, field=field, expected=expected, got=got)


def _as_stacked(rows: tuple[int, ...]) -> tuple[int, ...]:
    """A packed batch of shape [T] is the same as a stacked batch of shape [1, T]."""
    return (1, *rows) if len(rows) == 1 else rows
