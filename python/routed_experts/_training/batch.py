"""Samples as one training batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .. import _core
from .._core import Source
from .._model.errors import AlignmentError, RoutingError
from .._model.layout import MoeLayout
from .._model.options import Pad
from .._model.payload import Payload, to_source

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


@dataclass(frozen=True, eq=False)
class Batch:
    """Writable arrays. `mask` is true for real rows only; `offsets` bounds the samples of `pack`."""

    ids: NDArray[Any]
    mask: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    offsets: NDArray[np.int64] | None


def pack(
    samples: Iterable[Payload],
    lengths: Iterable[int],
    *,
    layout: MoeLayout,
    pad_to: int | None = None,
    pad_to_multiple: int = 1,
    pad: Pad = "balanced",
    dtype: DTypeLike = "int32",
    layers: Iterable[int] | None = None,
    out: NDArray[Any] | None = None,
) -> Batch:
    """Lay samples end to end as `[T, L, K]`. Every row that is not real gets the `pad` filler."""
    sources, counts = _read_samples(samples, lengths, layout)
    offsets = list(accumulate(counts, initial=0))
    rows = _padded_length(offsets[1:], pad_to)
    if _core.count(pad_to_multiple, "pad_to_multiple") < 1:
        raise RoutingError("pad_to_multiple must be at least 1, got 0")
    rows += -rows % int(pad_to_multiple)
    regions = pairwise([*offsets[:-1], rows])
    placed = [
        (source, count, first, first, end) for source, count, (first, end) in zip(sources, counts, regions, strict=True)
    ]
    ids, mask = _write(_core.Packing(placed, rows, layout, _layer_numbers(layers), pad, dtype), (rows,), out)
    return Batch(ids, mask, np.array(counts, np.int64), np.array(offsets, np.int64))


def stack(
    samples: Iterable[Payload],
    lengths: Iterable[int],
    *,
    layout: MoeLayout,
    pad_to: int | None = None,
    side: Literal["left", "right"] = "right",
    pad: Pad = "balanced",
    dtype: DTypeLike = "int32",
    layers: Iterable[int] | None = None,
    out: NDArray[Any] | None = None,
) -> Batch:
    """Lay samples side by side as `[B, T, L, K]`, padded on `side`. Otherwise as `pack`."""
    if side not in ("left", "right"):
        raise RoutingError(f"side must be 'left' or 'right', got {side!r}")
    sources, counts = _read_samples(samples, lengths, layout)
    width = _padded_length(counts, pad_to)
    rows = _core.count(len(sources) * width, "the batch's tokens")
    placed = []
    for index, (source, count) in enumerate(zip(sources, counts, strict=True)):
        first, end = index * width, (index + 1) * width
        placed.append((source, count, first if side == "right" else end - count, first, end))
    packing = _core.Packing(placed, rows, layout, _layer_numbers(layers), pad, dtype)
    return Batch(*_write(packing, (len(sources), width), out), np.array(counts, np.int64), None)


def _read_samples(
    samples: Iterable[Payload], lengths: Iterable[int], layout: MoeLayout
) -> tuple[list[Source], list[int]]:
    options = _core.Options(layout=layout)
    sources = [to_source(sample, f"sample {index}", options) for index, sample in enumerate(samples)]
    counts = [_core.count(length, f"the length of sample {index}") for index, length in enumerate(lengths)]
    if len(sources) != len(counts):
        raise AlignmentError(f"lengths: expected one for each of the {len(sources)} samples, got {len(counts)}")
    return sources, counts


def _padded_length(ends: list[int], pad_to: int | None) -> int:
    if pad_to is None:
        return max(ends, default=0)
    length = _core.count(pad_to, "pad_to")
    for index, end in enumerate(ends):
        if end > length:
            raise AlignmentError(f"sample {index} does not fit pad_to={length}: it ends at token {end}")
    return length


def _layer_numbers(layers: Iterable[int] | None) -> list[int] | None:
    return None if layers is None else [_core.count(layer, "each of layers") for layer in layers]


def _write(
    packing: _core.Packing, leading: tuple[int, ...], out: NDArray[Any] | None
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    layers, top_k, dtype = packing.columns()
    shape = (*leading, layers, top_k)
    if out is None:
        out = np.frombuffer(memoryview(packing.allocate()), dtype).reshape(shape)
    elif not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a numpy array, got {type(out).__name__}")
    elif out.shape != shape or out.dtype != dtype:
        raise RoutingError(f"out must have shape {shape} and dtype {dtype}, got {out.shape} and {out.dtype}")
    elif not (out.flags.c_contiguous and out.flags.writeable):
        raise RoutingError("out must be writable and C-contiguous")
    mask = np.empty(leading, np.bool_)
    packing.write(out, mask)
    return out, mask
