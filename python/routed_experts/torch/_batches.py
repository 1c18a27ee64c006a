"""Routing that comes already laid out as the model's input: a `Batch`, a `Shard`, or one whole sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import AlignmentError, Batch, InvalidRoutingError, MoeLayout, RoutedExperts, Sample, Shard, Sharding, shard
from .._replay.call import Call
from .._replay.rows import Arrange, Rows, narrow_type


def prepare_batch(routing: object, layout: MoeLayout) -> Arrange:
    if isinstance(routing, Batch):
        return _from_batch(routing, layout)
    if isinstance(routing, Shard):
        return _from_shard(routing, layout)
    if isinstance(routing, Sample):
        return _from_sequence(routing, len(routing), layout)
    if isinstance(routing, RoutedExperts):
        # Without a filler row, nothing says whether the last row is the last token's or the one's before it.
        tokens = routing.start + len(routing)
        exact = _from_sequence(routing, tokens, layout)
        if routing.padding:
            return exact
        return lambda call: exact(call) if call and call.shape == (1, tokens) else _one_more(exact(None))(call)
    raise TypeError(
        "force takes a list of Samples, a Capture, a Batch, a Shard, a Sample or a RoutedExperts, "
        f"got {type(routing).__name__}"
    )


def _for_shape(rows: Rows, shape: tuple[int, ...], verify: Callable[[Any], None] | None = None) -> Arrange:
    def arrange(call: Call | None) -> Rows:
        if call is not None and call.shape not in (None, shape):
            problem = f"the routing is for input of shape {list(shape)}, got {list(call.shape or ())}"
            raise AlignmentError(problem, field="input_ids", expected=shape, got=call.shape)
        if call is not None and call.input_ids is not None and verify is not None:
            verify(call.input_ids)
        return rows

    return arrange


def _from_sequence(routing: Sample | RoutedExperts, tokens: int, layout: MoeLayout) -> Arrange:
    mine = shard([routing], [tokens], layout=layout, sharding=Sharding(), on_missing="fill", dtype=narrow_type(layout))
    return _for_shape(Rows.from_shard(mine), (1, tokens), None if mine.token_ids is None else mine.verify)


def _one_more(rows: Rows) -> Arrange:
    """For an input with one more token, which has no row."""
    tokens = len(rows.is_forced) + 1
    place = np.arange(tokens)
    has_row = place < tokens - 1
    longer = Rows(rows.ids, np.append(rows.is_forced, False), np.zeros_like(place), has_row, place * has_row)
    return _for_shape(longer, (1, tokens))


def _from_batch(batch: Batch, layout: MoeLayout) -> Arrange:
    is_real = np.array(batch.mask, np.bool_, ndmin=2)
    ids = np.asarray(batch.ids).reshape(is_real.size, *batch.ids.shape[-2:])
    columns = _columns_of_routers(batch.layers or layout.layers_of(ids.shape[1]), ids.shape[2], layout)
    # Only runs of real rows are read, since filler may be anything.
    edges = np.flatnonzero(np.diff(is_real.ravel(), prepend=False, append=False))
    runs = [ids[first:end] for first, end in edges.reshape(-1, 2).tolist()]
    copy = _checked_copy(runs, ids.shape[1], columns, layout)
    if copy is None:
        raise _first_fault(ids[is_real.ravel()][:, columns], is_real, layout)

    real, missing = is_real.ravel(), np.ravel(batch.missing)
    if batch.offsets is None:
        sample = np.repeat(np.arange(len(is_real)), is_real.shape[1])
    else:
        sample = np.searchsorted(batch.offsets, np.arange(len(real)), side="right") - 1
    sample = np.where(real | missing, sample, -1)
    # A sample may have a row for its last token. That is where as many tokens have come as it has.
    earlier = np.cumsum(sample >= 0) - 1
    marked = np.bincount(sample[sample >= 0], minlength=len(batch.lengths))
    last_rows = (np.cumsum(marked) - 1)[marked == batch.lengths]
    needs_row = (sample >= 0) & ~np.isin(earlier, last_rows)
    rows = Rows(copy, real, sample, needs_row, np.maximum(np.cumsum(real) - 1, 0))
    return _for_shape(rows, is_real.shape, None if batch.token_ids is None else batch.verify)


def _from_shard(given: Shard, layout: MoeLayout) -> Arrange:
    columns = _columns_of_routers(given.layers, given.ids.shape[2], layout)
    # A padded shard goes position by position, as Megatron's routers do. transformers goes line by line.
    lines = 1 if given.sharding.width is None else max(len(given.lengths), 1)
    order = np.arange(len(given.mask)).reshape(-1, lines).T
    is_real, whole = given.mask[order], Rows.from_shard(given)
    by_layer = given.ids.take(order[is_real], axis=1)
    copy = _checked_copy([by_layer[column, :, None] for column in columns], 1, [0], layout)
    if copy is None:
        raise _first_fault(by_layer[columns].swapaxes(0, 1), is_real, layout)
    real, copy = is_real.ravel(), copy.reshape(len(columns), -1, layout.top_k)
    rows = Rows(
        copy, real, whole.sample[order].ravel(), whole.needs_row[order].ravel(), np.maximum(real.cumsum() - 1, 0)
    )
    return _for_shape(rows, is_real.shape, None if given.token_ids is None else given.verify)


def _columns_of_routers(held: Sequence[int], top_k: int, layout: MoeLayout) -> list[int]:
    if top_k != layout.top_k:
        problem = f"the model's layers have top_k {layout.top_k}, got routing with {top_k}"
        raise AlignmentError(problem, field="top_k", expected=layout.top_k, got=top_k)
    if absent := [layer for layer in layout.moe_layers if layer not in held]:
        raise AlignmentError(f"the model has a router in layer {absent[0]}, which the routing lacks", field="layers")
    if max(held) >= layout.layers:
        problem = f"the model has {layout.layers} layers, got routing for layer {max(held)}"
        raise AlignmentError(problem, field="layers", expected=layout.layers, got=max(held) + 1)
    return [held.index(layer) for layer in layout.moe_layers]


def _checked_copy(runs: list[NDArray[Any]], width: int, columns: list[int], layout: MoeLayout) -> NDArray[Any] | None:
    """Those columns of runs that are `[rows, width, top_k]`, end to end and by column. None if an id is wrong."""
    as_layout = MoeLayout(width, layout.top_k, layout.num_experts, set(range(width)) - set(columns))
    options: dict[str, Any] = {"sharding": Sharding(), "on_missing": "fill", "dtype": narrow_type(layout)}
    with suppress(InvalidRoutingError):
        copy = shard(runs, map(len, runs), layout=as_layout, layers=columns, **options)
        if copy.mask.all():
            return copy.ids
    return None


def _first_fault(ids: NDArray[Any], is_real: NDArray[np.bool_], layout: MoeLayout) -> InvalidRoutingError:
    """Says where it lies in the model's input. `ids` is `[real rows, routers, top_k]`."""
    is_outside = np.asarray(((ids < 0) | (ids >= layout.num_experts)).any(axis=2))
    row, router = np.argwhere(is_outside | (np.diff(np.sort(ids)) == 0).any(axis=2))[0]
    line, position = np.argwhere(is_real)[row].tolist()
    fault = "repeat an id, which no router does"
    if is_outside[row, router]:
        fault = f"are not all among the model's {layout.num_experts}"
    place = f"input row {line}, position {position}, layer {layout.moe_layers[router]}"
    return InvalidRoutingError(f"{place}: the experts {ids[row, router].tolist()} {fault}", position=position)
