"""Samples as one training batch."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _core
from .._values.arrays import bool_array
from .._values.errors import AlignmentError, RoutingError
from .._values.layout import MoeLayout
from .._values.options import OnMissing, Pad
from .._values.sample import generated_tails, logprob_tails
from .batch import Batch
from .plan import BatchWriter, Inputs, Samples, check_writable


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

    Padding gets filler: made-up ids. So does each sample's last token, for which servers send no row. Any other token
    needs a real row. A row of -1 counts as missing, and so does a row of zeros when `top_k` is above 1.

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
        layers: The model's layers to keep, in this order. Listing a dense layer is an error. By default, all.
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
    writer = BatchWriter(inputs, geometry, layers=layers, pad=pad, on_missing=on_missing, dtype=dtype)
    return _write(writer, (writer.rows,), out, np.array(geometry.offsets(align), np.int64))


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
    """Pad samples to one length and stack them, as `[samples, tokens, layers, top_k]`.

    Args:
        samples: `Sample`s, or routing in any form that `decode` takes.
        lengths: The number of tokens of each sample. `Sample`s know theirs, and `attention_mask` shows them too.
        layout: The model's layout.
        pad_to: The length to pad each sample to. By default, the longest sample's.
        side: Where the padding goes.
        attention_mask: `[samples, tokens]` of 1 and 0, as an array or a tensor. In each row of the batch, the tokens go
            to the positions where it is 1. It replaces `pad_to` and `side`, and can describe any padding.
        pad: The filler for rows that are not real, as in `pack`.
        on_missing: With "fill", a sample's routing may be None, start late, end early or have missing rows.
        dtype: "int32", "int64", "int16" or "uint8".
        layers: The model's layers to keep, in this order. Listing a dense layer is an error. By default, all.
        out: A C-contiguous array of exactly the result's shape and dtype, to write into.

    Returns:
        A `Batch` without `offsets`.

    Raises:
        AlignmentError: A sample does not match its length, the layout or its row of `attention_mask`, or does not fit.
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
        mask = _read_attention_mask(attention_mask, len(samples), pad_to, side)
        inputs, width = Inputs(samples, mask.sum(axis=1) if lengths is None else lengths, layout), mask.shape[1]
        geometry = _core.Geometry.masked(inputs.lengths, mask.tobytes(), width)
    writer = BatchWriter(inputs, geometry, layers=layers, pad=pad, on_missing=on_missing, dtype=dtype)
    return _write(writer, (len(inputs.lengths), width), out, None)


def _read_attention_mask(attention_mask: ArrayLike, samples: int, pad_to: int | None, side: str) -> NDArray[np.bool_]:
    mask = bool_array(attention_mask, "attention_mask")
    if mask.ndim != 2 or len(mask) != samples:
        raise AlignmentError(
            f"attention_mask: expected one row for each of the {samples} samples, got shape {mask.shape}",
            field="attention_mask",
            expected=samples,
            got=len(mask) if mask.ndim == 2 else mask.shape,
        )
    if side != "right" or pad_to not in (None, mask.shape[1]):
        problem = "attention_mask already says where the padding is, so leave out side and pad_to"
        raise RoutingError(problem, field="attention_mask")
    return mask


def _write(
    writer: BatchWriter, shape: tuple[int, ...], out: NDArray[Any] | None, offsets: NDArray[np.int64] | None
) -> Batch:
    ids_shape, samples = (*shape, writer.layers, writer.top_k), writer.inputs.samples
    if out is None:
        out = writer.allocate_ids(ids_shape)
    elif not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, got {type(out).__name__}")
    elif out.shape != ids_shape or out.dtype != writer.dtype:
        problem = f"out must have shape {ids_shape} and dtype {writer.dtype}, got {out.shape} and {out.dtype}"
        raise RoutingError(problem, field="out", expected=ids_shape, got=out.shape)
    check_writable(out)
    return Batch(
        **writer.write_ids(out, shape),
        offsets=offsets,
        generated=writer.lay_out(generated_tails(samples), np.bool_, shape),
        logprobs=writer.lay_out(logprob_tails(samples), np.float32, shape),
        layers=writer.chosen_layers,
    )
