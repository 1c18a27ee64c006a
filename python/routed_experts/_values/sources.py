"""Wraps ids that are already in memory in a `Source`, which is what the core reads from."""

from typing import Any

import numpy as np

from .._core import Options, Rows, Source
from .errors import FormatError


def rows_source(rows: Rows, field: str = "routing") -> Source:
    return Source.from_rows(field, rows)


def array_source(
    array: Any, field: str, start: int | None = None, padding: int | None = None, options: Options | None = None
) -> Source:
    """With `options`, an array that has to be copied is first checked against `max_bytes`."""
    try:
        ids = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{field}: expected a rectangular array in host memory: {error}", field=field) from error
    if ids.dtype.kind not in "iu":
        raise FormatError(
            f"{field}: expected an array of integers, got dtype {ids.dtype}", field=field, got=str(ids.dtype)
        )
    if options is not None and not (ids.flags.c_contiguous and ids.dtype.isnative):
        Source.check_size(field, ids.shape, options)
    flat = np.ascontiguousarray(ids, dtype=ids.dtype.newbyteorder("<")).reshape(-1)
    return Source.from_raw(field, flat, ids.shape, flat.dtype.name, start, padding)


def raw_source(field: str, data: Any, shape: Any, dtype: Any, start: Any, padding: Any) -> Source:
    """`data` is the bytes of `dtype` ids. If it has an item type of its own, as an array does, that must agree."""
    try:
        view = memoryview(data)
    except (TypeError, ValueError, BufferError):
        return Source.from_raw(field, data, shape, dtype, start, padding)  # the core raises the error
    if view.format.lstrip("@=<") not in ("B", "c"):
        actual = np.asarray(view).dtype
        is_integer = actual.kind in "iu" and actual.byteorder != ">"
        if is_integer and actual.itemsize == np.dtype(dtype).itemsize:
            dtype = actual.name  # keep its signedness, so that an id out of range is refused, not wrapped
        elif not (is_integer and actual.itemsize == 1):
            raise FormatError(
                f"{field}: expected the bytes of little-endian {dtype}, got an array of {actual}. "
                "RoutedExperts.from_numpy converts an integer array",
                field=field,
                expected=dtype,
                got=str(actual),
            )
    return Source.from_raw(field, data, shape, dtype, start, padding)


def plain_shape(shape: Any) -> Any:
    """pandas, `datasets` and torch turn the shape in a stored dump into an array."""
    return shape.tolist() if getattr(shape, "ndim", None) == 1 and hasattr(shape, "tolist") else shape
