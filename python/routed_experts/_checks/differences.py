"""Where two routings of the same tokens differ."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .._batches.batch import Batch, locate
from .._batches.verify import check_same_tokens
from .._payloads.sources import Payload
from .._values.arrays import bool_array, host_array
from .._values.errors import AlignmentError
from .._values.layout import MoeLayout
from .._values.sample import Sample
from .selection import flatten, wanted_rows


@dataclass(frozen=True)
class Diff:
    """What `diff` found. The order of the experts within a layer is ignored.

    Attributes:
        compared: How many tokens have a real row on both sides.
        changed_tokens: How many of those have another set of experts in some layer.
        per_layer: For each layer, how many have another set of experts there.
        first_changed: The position of the first changed token, or None. For batches, its index in `mask.ravel()`.
        router_rate: The share of routers that differ, over all compared tokens and MoE layers.
        overlap: The mean share of a router's experts that both sides chose. It is 1 if nothing differs.
    """

    compared: int
    changed_tokens: int
    per_layer: list[int]
    first_changed: int | None
    router_rate: float = 0.0
    overlap: float = 1.0

    @property
    def token_rate(self) -> float:
        """The share of compared tokens that differ in at least one layer. It is 0 if nothing was compared."""
        return self.changed_tokens / self.compared if self.compared else 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "overlap" not in state:
            # Version 0.2.0 stored these two under other names. 0.1.0 knew neither the MoE layers nor the overlap.
            routers = state["compared"] * state.pop("_routers", len(state["per_layer"]))
            state["router_rate"] = sum(state["per_layer"]) / max(routers, 1)
            state["overlap"] = state.pop("_overlap", math.nan if state["changed_tokens"] else 1.0)
        vars(self).update(state)


def diff(
    a: Sample | Batch | Payload,
    b: Sample | Batch | Payload,
    *,
    layout: MoeLayout | None = None,
    mask: ArrayLike | None = None,
) -> Diff:
    """Compare the sets of experts of the tokens that have a real row on both sides.

    A row is real if a router chose it. Filler, a row of -1, and a row of zeros when `top_k` is above 1 are not real.

    Args:
        a: A `Sample`, a `Batch`, a `[B, T, layers, top_k]` array or tensor, or routing in any form that `decode` takes.
        b: The same. Two routings are matched by position. A batch needs the same number of rows on the other side.
        layout: The model's layout, to leave out dense and hash layers and to number the layers as the model does.
        mask: True for the tokens to compare, such as those of the completion: one flag for each position from 0, or the
            shape of a batch's `mask`.

    Returns:
        A `Diff`, with counts, `token_rate`, `router_rate` and `overlap`.

    Raises:
        AlignmentError: The shapes differ, or both sides know their tokens and those differ.
        MissingRoutingError: A side has no routing.

    Example:
        >>> found = diff([[[1, 2], [3, 4]], [[5, 6], [1, 2]]], [[[2, 1], [3, 4]], [[5, 7], [1, 2]]])
        >>> found.token_rate, found.router_rate, found.overlap
        (0.5, 0.25, 0.875)
    """
    first, second = flatten(a, "a", layout), flatten(b, "b", layout)
    wanted = wanted_rows(mask, first, second)
    _check_same_layers([side.layers for side in (a, b) if isinstance(side, Batch) and side.layers], layout)
    if isinstance(a, Batch) and isinstance(b, Batch):
        _check_same_places(a, b)
    if first.token_ids is not None and second.token_ids is not None:
        shared = min(first.token_ids.size, second.token_ids.size)
        held, given = first.token_ids.ravel()[:shared], second.token_ids.ravel()[:shared]
        check_same_tokens(held, given, "b", partial(locate, a) if isinstance(a, Batch) else lambda row: (0, row))
    found = _core.diff(first.source, second.source, _core.Options(layout=layout), wanted)
    routers, top_k = max(found["compared"] * found["routers"], 1), max(first.source.shape[2], 1)
    return Diff(
        compared=found["compared"],
        changed_tokens=found["changed"],
        per_layer=found["changed_per_layer"],
        first_changed=found["first_changed"],
        router_rate=sum(found["changed_per_layer"]) / routers,
        overlap=1 - found["replaced"] / (routers * top_k),
    )


def _check_same_layers(chosen: list[tuple[int, ...]], layout: MoeLayout | None) -> None:
    """Columns are compared in order, so batches that were built with `layers=` must have `chosen` the same ones."""
    for layers in chosen:
        if layers != (expected := layout.layers_of(len(layers)) if layout else chosen[0]):
            problem = f"layers: expected a batch of layers {expected}, in that order, got {layers}"
            raise AlignmentError(problem, field="layers", expected=expected, got=layers)


def _check_same_places(a: Batch, b: Batch) -> None:
    """Checks that two batches have their samples in the same rows, which needs no token ids."""
    lengths = [host_array(batch.lengths, "lengths").tolist() for batch in (a, b)]
    if lengths[0] != lengths[1] or not np.array_equal(_rows_before_last_tokens(a), _rows_before_last_tokens(b)):
        problem = "b: expected the same samples in the same rows as in a, but their lengths or their padding differ"
        raise AlignmentError(problem, field="b", expected=lengths[0], got=lengths[1])


def _rows_before_last_tokens(batch: Batch) -> NDArray[np.intp]:
    """The flat row of each token but a sample's last, which may or may not have routing."""
    rows = np.flatnonzero(bool_array(batch.mask, "mask") | bool_array(batch.missing, "missing"))
    lengths = host_array(batch.lengths, "lengths")
    starts = np.arange(len(lengths)) * batch.mask.shape[-1] if batch.offsets is None else batch.offsets[:-1]
    sample = np.searchsorted(starts, rows, side="right") - 1
    position = np.arange(len(rows)) - np.searchsorted(rows, starts)[sample]
    before_last: NDArray[np.intp] = rows[position < lengths[sample] - 1]
    return before_last
