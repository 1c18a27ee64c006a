"""Where two routings of the same tokens differ."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import _core
from .._model.arrays import bool_array, host_array
from .._model.errors import AlignmentError
from .._model.layout import MoeLayout
from .._model.payload import Payload, array_source
from .._model.sample import Sample
from .batch import Batch, locate
from .plan import source_of
from .verify import check_same_tokens

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Diff:
    """What `diff` found. The order of the experts within a layer is ignored.

    Attributes:
        compared: How many tokens have a real row on both sides.
        changed_tokens: How many of those have another set of experts in some layer.
        per_layer: For each layer, how many have another set of experts there.
        first_changed: The position of the first changed token, or None. For batches, its index in `mask.ravel()`.
    """

    compared: int
    changed_tokens: int
    per_layer: list[int]
    first_changed: int | None

    @property
    def token_rate(self) -> float:
        """The share of compared tokens that differ in at least one layer. It is 0 if nothing was compared."""
        return self.changed_tokens / self.compared if self.compared else 0.0

    @property
    def router_rate(self) -> float:
        """The share of routers that differ, over all compared tokens and MoE layers, or 0 if there are none."""
        # `diff` records the number of MoE layers. Without that, as in a pickle from version 0.1.0, all layers count.
        routers: int = self.compared * vars(self).get("_routers", len(self.per_layer))
        return sum(self.per_layer) / routers if routers else 0.0


class _Side(NamedTuple):
    source: _core.Source
    # The shape that a batch's rows had before they were flattened. None for the routing of one sequence.
    rows: tuple[int, ...] | None
    token_ids: NDArray[np.int32] | None


def diff(
    a: Sample | Batch | Payload,
    b: Sample | Batch | Payload,
    *,
    layout: MoeLayout | None = None,
    mask: ArrayLike | None = None,
) -> Diff:
    """Compare the sets of experts of the tokens that have a real row on both sides.

    Filler is not real, nor is a row of -1, nor a row of zeros when `top_k` is above 1.

    Args:
        a: A `Sample`, a `Batch`, a `[B, T, layers, top_k]` array or tensor, or routing in any form that `decode` takes.
        b: The same. Two routings are matched by position. A batch needs the same number of rows on the other side.
        layout: The model's layout, to leave out dense layers and to number the layers as the model does.
        mask: True for the tokens to compare, such as those of the completion: one flag for each position from 0, or the
            shape of a batch's `mask`.

    Returns:
        A `Diff`, with counts and the rates `token_rate` and `router_rate`.

    Raises:
        AlignmentError: The shapes differ, or both sides know their tokens and those differ.
        MissingRoutingError: A side has no routing.

    Example:
        >>> found = diff([[[1, 2], [3, 4]], [[5, 6], [1, 2]]], [[[2, 1], [3, 4]], [[5, 7], [1, 2]]])
        >>> found.token_rate, found.router_rate
        (0.5, 0.25)
    """
    options = _core.Options(layout=layout)
    first, second = _read_side(a, "a", options), _read_side(b, "b", options)
    wanted = None if mask is None else bool_array(mask, "mask")
    if first.rows is None and second.rows is None:
        _check_mask_covers(wanted, first.source, second.source)
    else:
        wanted = _wanted_rows(first, second, wanted, [side for side in (a, b) if isinstance(side, Batch)])
    if isinstance(a, Batch) and isinstance(b, Batch):
        _check_same_places(a, b)
    if first.token_ids is not None and second.token_ids is not None:
        shared = min(first.token_ids.size, second.token_ids.size)
        held, given = first.token_ids.ravel()[:shared], second.token_ids.ravel()[:shared]
        check_same_tokens(held, given, "b", partial(locate, a) if isinstance(a, Batch) else lambda row: (0, row))
    found = _core.diff(first.source, second.source, options, None if wanted is None else wanted.tobytes())
    result = Diff(found["compared"], found["changed"], found["changed_per_layer"], found["first_changed"])
    vars(result)["_routers"] = found["routers"]
    return result


def _read_side(side: Any, field: str, options: _core.Options) -> _Side:
    token_ids = side.token_ids if isinstance(side, (Sample, Batch)) else None
    if not isinstance(side, Batch) and getattr(side, "ndim", None) != 4:
        return _Side(source_of(side, field, options), None, token_ids)
    ids = host_array(side.ids if isinstance(side, Batch) else side, field)
    rows = ids.shape[:-2]
    return _Side(array_source(ids.reshape(int(np.prod(rows)), *ids.shape[-2:]), field), rows, token_ids)


def _check_mask_covers(mask: NDArray[np.bool_] | None, a: _core.Source, b: _core.Source) -> None:
    """A mask may stop after the last position that can be compared, or go on to the last token."""
    least = min(source.start + source.shape[0] - source.padding for source in (a, b))
    most = max(source.start + source.shape[0] + (source.padding == 0) for source in (a, b))
    if mask is not None and (_lines(mask.shape) != (1, mask.size) or not least <= mask.size <= most):
        problem = f"mask: expected one flag for each position from 0, {least} to {most} in all, got shape {mask.shape}"
        raise AlignmentError(problem, field="mask", expected=most, got=mask.size)


def _wanted_rows(a: _Side, b: _Side, mask: NDArray[np.bool_] | None, batches: list[Batch]) -> NDArray[np.bool_]:
    """The flat rows to compare, when at least one side is a batch."""
    rows = a.rows or b.rows or ()
    for field, side in (("a", a), ("b", b)):
        end = side.source.start + side.source.shape[0]
        # One sequence's routing may lack the row of its last token.
        lacks_last = side.rows is None and side.source.padding == 0 and end + 1 == rows[-1]
        _check_rows(field, rows, side.rows or (end + lacks_last,))
    wanted = np.ones(rows, np.bool_).ravel()
    for flags in [bool_array(batch.mask, "mask") for batch in batches] + ([] if mask is None else [mask]):
        _check_rows("mask", rows, flags.shape)
        wanted &= flags.ravel()
    return wanted


def _check_rows(field: str, expected: tuple[int, ...], got: tuple[int, ...]) -> None:
    if _lines(expected) != _lines(got):
        problem = f"{field}: expected rows of shape {expected}, as in the batch, got {got}"
        raise AlignmentError(problem, field=field, expected=expected, got=got)


def _lines(rows: tuple[int, ...]) -> tuple[int, ...]:
    """A packed batch is the same as one line of a stacked batch."""
    return (1, *rows) if len(rows) == 1 else rows


def _check_same_places(a: Batch, b: Batch) -> None:
    """Even without token ids, two batches show whether their samples lie in the same rows."""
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
