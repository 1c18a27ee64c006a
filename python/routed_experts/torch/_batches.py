"""Prepares each form that `force` takes. Most come laid out as the model's input, and only need checking."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import (
    AlignmentError,
    Batch,
    InvalidRoutingError,
    MissingRoutingError,
    MoeLayout,
    RoutedExperts,
    Sample,
    Shard,
    Sharding,
    shard,
)
from .._replay.call import Call, check_padding
from .._replay.forced import Arrange, ForcedRouting, narrow_type
from .._values.options import OnMissing
from ._samples import prepare_samples


def prepare(routing: object, layout: MoeLayout, on_missing: OnMissing) -> Arrange:
    if isinstance(routing, list):
        return prepare_samples(routing, layout, on_missing)
    if isinstance(routing, Sample):
        return _from_sample(routing, layout, on_missing)
    if isinstance(routing, RoutedExperts):
        return _from_rows(routing, layout, on_missing)
    if not isinstance(routing, (Batch, Shard)):
        raise TypeError(
            "force takes a list of Samples, a Capture, a Batch, a Shard, a Sample or a RoutedExperts, "
            f"got {type(routing).__name__}"
        )
    if on_missing == "raise" and (missing := np.count_nonzero(routing.missing)):
        if not np.any(routing.mask):  # filling would only turn replay off
            cause = "Either routing was not requested, or the server's kernel captured no routing and sent zeros"
            raise MissingRoutingError(f"no token of the batch has a row. {cause}", field="batch")
        raise MissingRoutingError(f"{missing} tokens of the batch have no row", field="batch", remedy="own_choice")
    return _from_batch(routing, layout) if isinstance(routing, Batch) else _from_shard(routing, layout)


def _for_shape(routing: ForcedRouting, shape: tuple[int, ...], verify: Callable[[Call], None] | None = None) -> Arrange:
    def arrange(call: Call | None) -> ForcedRouting:
        if call is not None and call.shape not in (None, shape):
            problem = f"the routing is for input of shape {list(shape)}, got {list(call.shape or ())}"
            raise AlignmentError(problem, field="input_ids", expected=shape, got=call.shape)
        if call is not None and verify is not None:
            verify(call)
        return routing

    return arrange


def _verify(given: Batch | Shard, is_padding: NDArray[np.bool_] | None, call: Call) -> None:
    if call.input_ids is None:
        return
    input_ids = np.asarray(call.input_ids.cpu())
    if given.token_ids is not None:
        given.verify(input_ids)
    if is_padding is not None and is_padding.any():
        check_padding(input_ids[is_padding & call.attended()])


def _from_sample(sample: Sample, layout: MoeLayout, on_missing: OnMissing) -> Arrange:
    """As a list of one. But a lone sample needs no `input_ids` to be found by, if it is the whole input."""
    as_list = prepare_samples([sample], layout, on_missing)

    def arrange(call: Call | None) -> ForcedRouting:
        if call is not None and call.input_ids is not None:
            return as_list(call)
        return _for_shape(_whole(sample, len(sample), layout, on_missing), (1, len(sample)))(call)

    return arrange


def _from_rows(rows: RoutedExperts, layout: MoeLayout, on_missing: OnMissing) -> Arrange:
    """Without a filler row, only the call shows whether the last row is the last token's, or that of the one before."""
    end = rows.start + len(rows)
    exact = _for_shape(_whole(rows, end, layout, on_missing), (1, end))

    def arrange(call: Call | None) -> ForcedRouting:
        if rows.padding or (call is not None and call.shape == (1, end)):
            return exact(call)
        return _for_shape(_whole(rows, end + 1, layout, on_missing), (1, end + 1))(call)

    return arrange


def _whole(routing: Sample | RoutedExperts, tokens: int, layout: MoeLayout, on_missing: OnMissing) -> ForcedRouting:
    dtype = narrow_type(layout)
    whole = shard([routing], [tokens], layout=layout, sharding=Sharding(), on_missing=on_missing, dtype=dtype)
    return ForcedRouting.from_shard(whole)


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

    # The samples are worked out from the masks, because a Batch that was built by hand need not have `sample`.
    real, missing = is_real.ravel(), np.ravel(batch.missing)
    if batch.offsets is None:
        sample = np.repeat(np.arange(len(is_real)), is_real.shape[1])
    else:
        sample = np.searchsorted(batch.offsets, np.arange(len(real)), side="right") - 1
    is_counted = real | missing
    sample = np.where(is_counted, sample, -1)
    # If as many of a sample's tokens are counted as it has, the last of them has a row that it does not need.
    counts = np.bincount(sample[is_counted], minlength=len(batch.lengths))
    last_tokens = (np.cumsum(counts) - 1)[counts == batch.lengths]
    needs_row = is_counted & ~np.isin(np.cumsum(is_counted) - 1, last_tokens)
    routing = ForcedRouting(copy, real, sample, needs_row, np.maximum(np.cumsum(real) - 1, 0))
    is_padding = None if batch.sample is None else np.atleast_2d(np.asarray(batch.sample) < 0)
    return _for_shape(routing, is_real.shape, partial(_verify, batch, is_padding))


def _from_shard(given: Shard, layout: MoeLayout) -> Arrange:
    columns = _columns_of_routers(given.layers, given.ids.shape[2], layout)
    # A shard with a `width` is sequence-major, for Megatron's routers. Those of transformers are batch-major.
    batch_rows = 1 if given.sharding.width is None else max(len(given.lengths), 1)
    order = np.arange(len(given.mask)).reshape(-1, batch_rows).T
    is_real = given.mask[order]
    by_layer = given.ids.take(order[is_real], axis=1)
    copy = _checked_copy([by_layer[column, :, None] for column in columns], 1, [0], layout)
    if copy is None:
        raise _first_fault(by_layer[columns].swapaxes(0, 1), is_real, layout)
    in_order = ForcedRouting.from_shard(given).reordered(order.ravel())
    ids, source = copy.reshape(len(columns), -1, layout.top_k), np.maximum(is_real.cumsum() - 1, 0)
    routing = replace(in_order, ids=ids, source=source)
    return _for_shape(routing, is_real.shape, partial(_verify, given, given.sample[order] < 0))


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
    """Joins runs of `[rows, width, top_k]` into a narrow `[columns, rows, top_k]`. None if an id is invalid."""
    as_layout = MoeLayout(width, layout.top_k, layout.num_experts, set(range(width)) - set(columns))
    options: dict[str, Any] = {"sharding": Sharding(), "on_missing": "fill", "dtype": narrow_type(layout)}
    with suppress(InvalidRoutingError):
        copy = shard(runs, map(len, runs), layout=as_layout, layers=columns, **options)
        if copy.mask.all():
            return copy.ids
    return None


def _first_fault(ids: NDArray[Any], is_real: NDArray[np.bool_], layout: MoeLayout) -> InvalidRoutingError:
    """Names the first invalid id by its place in the model's input. `ids` is `[real rows, routers, top_k]`."""
    is_outside = np.asarray(((ids < 0) | (ids >= layout.num_experts)).any(axis=2))
    row, router = np.argwhere(is_outside | (np.diff(np.sort(ids)) == 0).any(axis=2))[0]
    batch_row, position = np.argwhere(is_real)[row].tolist()
    fault = "repeat an id, which no router does"
    if is_outside[row, router]:
        fault = f"are not all among the model's {layout.num_experts}"
    place = f"input row {batch_row}, position {position}, layer {layout.moe_layers[router]}"
    return InvalidRoutingError(f"{place}: the experts {ids[row, router].tolist()} {fault}", position=position)
