"""Samples as one training batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _core
from .._values.arrays import bool_array
from .._values.errors import AlignmentError, RoutingError
from .._values.layout import MoeLayout
from .._values.options import OnMissing, Pad
from .batch import Batch
from .plan import Inputs, Plan, Samples, check_writable


def pack(
    samples: Samples,
    lengths: Iterable[int] | None = None,
    *,
    layout: MoeLayout,
    align: int = 1,
    pad_to: int | None = None,
    pad_to_multiple: int = 1,
    pad: Pad = "balanced",
    on_missing: OnMissing = "raise",
    dtype: DTypeLike = "int32",
    layers: Iterable[int] | None = None,
    out: NDArray[Any] | None = None,
) -> Batch:
    """Lay samples end to end, as `[tokens, layers, top_k]`.

    Each sample's last token gets filler unless it has a real row, and so does padding. At any other token, a row of -1
    is missing, and so is a row of zeros when `top_k` is above 1.

    Args:
        samples: `Sample`s, or routing in any form that `decode` takes.
        lengths: The number of tokens of each sample. `Sample`s know theirs.
        layout: The model's layout.
        align: Pad each sample to a multiple of this.
        pad_to: Pad the end of the batch to this many rows.
        pad_to_multiple: Then round the number of rows up to a multiple of this.
        pad: The filler. "balanced" spreads distinct ids evenly over the experts, "zeros" is 0, "missing" is -1, and
            "repeat" copies the sample's previous real row.
        on_missing: With "fill", a sample's routing may be None, start late, end early or have missing rows. The
            router must then choose for itself wherever `mask` is false.
        dtype: "int32", "int64", "int16" or "uint8".
        layers: The model's layers to keep, in this order, and none dense. By default, all that the samples hold.
        out: A C-contiguous array of exactly the result's shape and dtype, to write into.

    Returns:
        A `Batch` whose `offsets` bound the samples.

    Raises:
        AlignmentError: A sample's rows do not match its length or the layout, or it does not fit `pad_to`.
        MissingRoutingError: A sample has no routing, or a missing row.
        InvalidRoutingError: An id is out of range or does not fit `dtype`, or only part of a row is -1.
        RoutingError: An option is invalid, or `out` shares memory with a sample.

    Example:
        >>> sample = Sample([5, 6, 7], RoutedExperts.from_numpy([[[1, 2]], [[3, 4]]]))
        >>> batch = pack([sample, sample], layout=MoeLayout(1, 2, 8), align=4)
        >>> batch.offsets.tolist(), batch.token_ids.tolist()
        ([0, 4, 8], [5, 6, 7, -1, 5, 6, 7, -1])
    """
    inputs = Inputs(samples, lengths, layout)
    geometry = _core.Geometry.packed(inputs.lengths, align, pad_to, pad_to_multiple)
    plan = Plan(inputs, geometry, layers=layers, pad=pad, on_missing=on_missing, dtype=dtype)
    return _write(plan, (plan.rows,), out, inputs.lengths, np.array(geometry.offsets(align), np.int64))


def stack(
    samples: Samples,
    lengths: Iterable[int] | None = None,
    *,
    layout: MoeLayout,
    pad_to: int | None = None,
    side: Literal["left", "right"] = "right",
    attention_mask: ArrayLike | None = None,
    pad: Pad = "balanced",
    on_missing: OnMissing = "raise",
    dtype: DTypeLike = "int32",
    layers: Iterable[int] | None = None,
    out: NDArray[Any] | None = None,
) -> Batch:
    """Give each sample a line of its own, as `[samples, tokens, layers, top_k]`.

    Args:
        samples: `Sample`s, or routing in any form that `decode` takes.
        lengths: The number of tokens of each sample. `Sample`s know theirs, and `attention_mask` shows them too.
        layout: The model's layout.
        pad_to: The width of a line. By default, the longest sample's.
        side: Where the padding goes.
        attention_mask: `[samples, tokens]` of true and false, or 1 and 0, as an array or a tensor. Sample i goes to the
            true cells of line i, in order. It takes the place of `pad_to` and `side`, and can describe any padding.
        pad: The filler for rows that are not real, as in `pack`.
        on_missing: With "fill", a sample's routing may be None, start late, end early or have missing rows.
        dtype: "int32", "int64", "int16" or "uint8".
        layers: The model's layers to keep, in this order, and none dense. By default, all that the samples hold.
        out: A C-contiguous array of exactly the result's shape and dtype, to write into.

    Returns:
        A `Batch` without `offsets`.

    Raises:
        AlignmentError: A sample does not match its length, the layout or its line of `attention_mask`, or does not fit.
        MissingRoutingError: A sample has no routing, or a missing row.
        InvalidRoutingError: An id is out of range or does not fit `dtype`, or only part of a row is -1.
        RoutingError: An option is invalid, or `out` shares memory with a sample.

    Example:
        >>> sample = Sample([5, 6, 7], RoutedExperts.from_numpy([[[1, 2]], [[3, 4]]]))
        >>> stack([sample], layout=MoeLayout(1, 2, 8), attention_mask=[[0, 1, 1, 1, 0]]).token_ids.tolist()
        [[-1, 5, 6, 7, -1]]
    """
    if side not in ("left", "right"):
        raise RoutingError(f"side must be 'left' or 'right', got {side!r}", field="side")
    if attention_mask is None:
        inputs = Inputs(samples, lengths, layout)
        geometry = _core.Geometry.stacked(inputs.lengths, pad_to, side == "left")
        width = max(inputs.lengths, default=0) if pad_to is None else pad_to
    else:
        samples = list(samples)
        cells = _read_attention_mask(attention_mask, len(samples), pad_to, side)
        inputs, width = Inputs(samples, cells.sum(axis=1) if lengths is None else lengths, layout), cells.shape[1]
        geometry = _core.Geometry.masked(inputs.lengths, cells.tobytes(), width)
    plan = Plan(inputs, geometry, layers=layers, pad=pad, on_missing=on_missing, dtype=dtype)
    return _write(plan, (len(inputs.lengths), width), out, inputs.lengths, None)


def _read_attention_mask(attention_mask: ArrayLike, samples: int, pad_to: int | None, side: str) -> NDArray[np.bool_]:
    cells = bool_array(attention_mask, "attention_mask")
    if cells.ndim != 2 or len(cells) != samples:
        raise AlignmentError(
            f"attention_mask: expected one line for each of the {samples} samples, got shape {cells.shape}",
            field="attention_mask",
            expected=samples,
            got=len(cells) if cells.ndim == 2 else cells.shape,
        )
    if side != "right" or pad_to not in (None, cells.shape[1]):
        problem = "attention_mask already says where the padding is, so leave out side and pad_to"
        raise RoutingError(problem, field="attention_mask")
    return cells


def _write(
    plan: Plan, rows: tuple[int, ...], out: NDArray[Any] | None, lengths: list[int], offsets: NDArray[np.int64] | None
) -> Batch:
    shape = (*rows, plan.layers, plan.top_k)
    if out is None:
        out = plan.allocate(shape)
    elif not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, got {type(out).__name__}")
    elif out.shape != shape or out.dtype != plan.dtype:
        problem = f"out must have shape {shape} and dtype {plan.dtype}, got {out.shape} and {out.dtype}"
        raise RoutingError(problem, field="out", expected=shape, got=out.shape)
    check_writable(out)
    mask, missing = plan.write(out, rows)
    sample, position = plan.origins(rows)
    return Batch(
        out,
        mask,
        np.array(lengths, np.int64),
        offsets,
        missing=missing,
        token_ids=plan.token_ids(rows),
        generated=plan.generated(rows),
        logprobs=plan.logprobs(rows),
        sample=sample,
        position=position,
        layers=plan.chosen_layers,
    )
