"""Brings each kind of routing into the one order that routers use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import AlignmentError, Batch, MissingRoutingError, MoeLayout, RoutedExperts, Sample, Shard
from ._forced import OWN_CHOICE, Forced

if TYPE_CHECKING:
    from numpy.typing import NDArray


def arrange(routing: Batch | Shard | Sample | RoutedExperts, layout: MoeLayout) -> Forced:
    if isinstance(routing, Batch):
        return _from_batch(routing, layout)
    if isinstance(routing, Shard):
        return _from_shard(routing, layout)
    if isinstance(routing, Sample):
        if routing.routing is None:
            raise MissingRoutingError("the sample has no routing to force")
        token_ids = routing.token_ids
        rows = _sequence_rows(routing.routing, len(token_ids), layout)
        return Forced(*rows, layout, lambda input_ids: _verify_sequence(token_ids, input_ids[0]))
    if isinstance(routing, RoutedExperts):
        # Without a filler row, nothing says whether the last row is the last token's or the one's before it.
        may_end_early = not routing.padding
        rows = _sequence_rows(routing, routing.start + len(routing) + may_end_early, layout)
        return Forced(*rows, layout, may_end_early=may_end_early)
    raise TypeError(f"force takes a Batch, a Shard, a Sample or a RoutedExperts, got {type(routing).__name__}")


def _from_batch(batch: Batch, layout: MoeLayout) -> Forced:
    is_packed = batch.mask.ndim == 1
    ids = _by_router(batch.ids[None] if is_packed else batch.ids, layout)

    def verify(input_ids: NDArray[Any]) -> None:
        batch.verify(input_ids[0] if is_packed else input_ids)

    return Forced(ids, np.atleast_2d(batch.mask), layout, None if batch.token_ids is None else verify)


def _from_shard(shard: Shard, layout: MoeLayout) -> Forced:
    held = list(shard.layers)
    if absent := [layer for layer in layout.moe_layers if layer not in held]:
        raise AlignmentError(f"the model has a router in layer {absent[0]}, which the shard lacks", field="layers")
    if max(held) >= layout.layers or shard.ids.shape[-1] != layout.top_k:
        raise _another_layout(max(held) + 1, shard.ids.shape[-1], layout)
    # A padded shard goes position by position, as Megatron's routers do. transformers goes sample by sample.
    samples = 1 if shard.sharding.width is None else max(len(shard.lengths), 1)
    ids = _take(shard.ids, [held.index(layer) for layer in layout.moe_layers])
    ids = ids.reshape(len(ids), len(shard.mask) // samples, samples, layout.top_k).swapaxes(1, 2)
    return Forced(ids, shard.mask.reshape(-1, samples).T, layout, None if shard.token_ids is None else shard.verify)


def _sequence_rows(routing: RoutedExperts, tokens: int, layout: MoeLayout) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    given = _by_router(np.asarray(routing[: len(routing) - routing.padding])[None], layout)
    span = slice(routing.start, routing.start + given.shape[2])
    ids = np.full((len(given), 1, tokens, layout.top_k), OWN_CHOICE, np.int16)
    ids[:, :, span] = given
    real = np.asarray((ids != OWN_CHOICE).any(axis=(0, 3)))
    # A last row of zeros is filler that lost its mark on the way through an array.
    if layout.top_k > 1 and given.size and not routing.padding and not given[:, :, -1].any():
        real[:, span.stop - 1] = False
    return ids, real


def _verify_sequence(token_ids: NDArray[Any], input_ids: NDArray[Any]) -> None:
    if (differing := np.flatnonzero(token_ids != input_ids)).size:
        position = int(differing[0])
        expected, got = int(token_ids[position]), int(input_ids[position])
        raise AlignmentError(
            f"input_ids: the sample has token {expected} at position {position}, got {got}",
            field="input_ids",
            expected=expected,
            got=got,
            position=position,
        )


def _by_router(ids: NDArray[Any], layout: MoeLayout) -> NDArray[Any]:
    """From `[samples, tokens, layers, top_k]`, with a column for every layer or for every router."""
    columns, top_k = ids.shape[2:]
    if top_k != layout.top_k or columns not in (layout.layers, layout.layers - len(layout.dense_layers)):
        raise _another_layout(columns, top_k, layout)
    by_layer = ids.transpose(2, 0, 1, 3)
    return _take(by_layer, layout.moe_layers) if layout.dense_layers and columns == layout.layers else by_layer


def _take(by_layer: NDArray[Any], wanted: Sequence[int]) -> NDArray[Any]:
    return by_layer if list(wanted) == list(range(len(by_layer))) else by_layer[list(wanted)]


def _another_layout(layers: int, top_k: int, layout: MoeLayout) -> AlignmentError:
    field, expected, got = (
        ("layers", layout.layers, layers) if top_k == layout.top_k else ("top_k", layout.top_k, top_k)
    )
    return AlignmentError(
        f"the model has {layout.layers} layers and top_k {layout.top_k}, got routing with {layers} and {top_k}",
        field=field,
        expected=expected,
        got=got,
    )
