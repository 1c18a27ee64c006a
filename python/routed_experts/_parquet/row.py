"""A sample as one row of a table: the columns that `save` writes, and how `Sample.from_row` reads them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._values.errors import FormatError
from .._values.routing import RoutedExperts
from .cells import bulk_value, cells_of, is_nan, python_value, small_value

FORMAT_VERSION = 2
_REQUIRED = (
    "format_version",
    "token_ids",
    "routing",
    "routing_stored_as",
    "routing_shape",
    "routing_dtype",
    "routing_start",
    "routing_padding",
)
# Our columns in each version. Any other is the user's, so in version 1 one that is named "logprobs" is too.
COLUMNS = {1: (*_REQUIRED, "checksum"), 2: (*_REQUIRED, "generated", "logprobs", "extra_nan_keys", "checksum")}
_LONG = ("token_ids", "routing", "generated", "logprobs")
# Narrowest first. int8 is for routing that has missing rows, whose ids are -1.
STORED_TYPES: dict[str, np.dtype[Any]] = {"uint8": np.dtype("u1"), "int8": np.dtype("i1"), "int16": np.dtype("<i2")}
# Parquet counts the bytes of a page in 31 bits. This leaves room for smaller rows beside it, and for compression.
MAX_ROW_BYTES = 2_000_000_000

Row = dict[str, Any]
_Sample = TypeVar("_Sample")


def sample_of_row(make_sample: Callable[..., _Sample], foreign_row: Any) -> _Sample:
    """Reads and checks a row from any table library."""
    row, extra = _split(cells_of(foreign_row))
    routing, size_error = _routing(row)
    sample = make_sample(row["token_ids"], routing, generated=row["generated"], logprobs=row["logprobs"], extra=extra)
    # Someone who edits a row on purpose drops its checksum.
    if row["checksum"] is not None:
        arrays = {name: getattr(sample, name) for name in ("token_ids", "generated", "logprobs")}
        expected, got = _integer(row["checksum"], "checksum"), checksum(row | arrays)
        if got != expected:
            problem = "the row does not match its checksum: it was damaged or edited after it was saved"
            raise size_error or FormatError(problem, field="checksum", expected=expected, got=got)
    return sample


def checksum(row: Row) -> int:
    """Parquet's own checksums leave out page headers and the footer, and most readers do not verify them."""
    crc = zlib.crc32(np.ascontiguousarray(row["token_ids"], "<i4").data)
    if row["routing"] is not None:
        geometry = np.array([*row["routing_shape"], row["routing_start"], row["routing_padding"]], "<i8")
        crc = zlib.crc32(row["routing"], zlib.crc32(geometry.data, crc))
    if row["generated"] is not None:
        crc = zlib.crc32(row["generated"].tobytes(), crc)
    if (logprobs := row["logprobs"]) is not None:
        # Table libraries do not keep the bits of a NaN.
        crc = zlib.crc32(np.where(np.isnan(logprobs), np.nan, logprobs).astype("<f4").data, crc)
    return crc


def check_format_version(version: int) -> None:
    if version not in COLUMNS:
        advice = ": upgrade routed-experts" if version > FORMAT_VERSION else ""
        raise FormatError(
            f"expected format version {FORMAT_VERSION} or older, got {version}{advice}",
            field="format_version",
            expected=FORMAT_VERSION,
            got=version,
        )


def _split(cells: Row) -> tuple[Row, dict[str, Any]]:
    """Our columns, with None for those that the row lacks, and the user's values."""
    version = _integer(small_value(cells.get("format_version", FORMAT_VERSION)), "format_version")
    check_format_version(version)
    if absent := [name for name in _REQUIRED if name not in cells]:
        raise FormatError(f"expected a row that save() wrote, got one without {', '.join(absent)}", field=absent[0])
    row: Row = dict.fromkeys(COLUMNS[FORMAT_VERSION])
    row |= {name: (bulk_value if name in _LONG else small_value)(cells.get(name)) for name in COLUMNS[version]}

    # A library that gives lists as arrays, as pandas does, gives nulls as NaN. So `save` notes which NaNs are values.
    nan_is_null = hasattr(cells["token_ids"], "ndim")
    nan_keys = row["extra_nan_keys"] or []
    if not isinstance(nan_keys, list):
        raise _unexpected("extra_nan_keys", "a list", nan_keys)
    extra = {}
    for name, cell in cells.items():
        if name in COLUMNS[version]:
            continue
        value = python_value(cell)
        if value is not None and not (nan_is_null and is_nan(value)):
            extra[name] = value
        elif name in nan_keys:
            extra[name] = math.nan
    return row, extra


def _routing(row: Row) -> tuple[RoutedExperts | None, FormatError | None]:
    """The routing, and, if its bytes were too few, the error to raise should the checksum not confirm it.

    numpy drops the zeros that end a byte string, such as a filler row. They are put back in `row`.
    """
    data, stored_as, dtype = row["routing"], row["routing_stored_as"], row["routing_dtype"]
    if data is None and stored_as is None:
        return None, None
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise _unexpected("routing", "bytes", data)
    if not isinstance(stored_as, str) or stored_as not in STORED_TYPES:
        raise _unexpected("routing_stored_as", "uint8, int8 or int16", stored_as)
    if not isinstance(dtype, str):
        raise _unexpected("routing_dtype", "int16 or uint8", dtype)

    shape, size_error = _shape(row["routing_shape"]), None
    expected, got = math.prod(shape) * STORED_TYPES[stored_as].itemsize, memoryview(data).nbytes
    if got != expected:
        problem = f"routing: expected {expected} bytes for {stored_as} {shape}, got {got}"
        size_error = FormatError(problem, field="routing", expected=expected, got=got)
        if isinstance(data, memoryview) or row["checksum"] is None or not got < expected <= MAX_ROW_BYTES:
            raise size_error
        data = row["routing"] = data.ljust(expected, b"\0")
    try:
        ids = np.frombuffer(data, STORED_TYPES[stored_as]).reshape(shape)
    except ValueError:  # no rows, and other dimensions that overflow
        raise FormatError(f"routing_shape: {shape} is too large", field="routing_shape") from None
    start, padding = (_integer(row[name], name) for name in ("routing_start", "routing_padding"))
    return RoutedExperts.from_numpy(ids, dtype=dtype, start=start, padding=padding), size_error


def _shape(sizes: Any) -> list[int]:
    if not isinstance(sizes, (list, tuple)) or len(sizes) != 3:
        raise _unexpected("routing_shape", "[tokens, layers, top_k]", sizes)
    return [_integer(size, "routing_shape") for size in sizes]


def _integer(value: Any, name: str) -> int:
    # A table library may have made floats of a column of integers, to fit a null in.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < 0:
        raise _unexpected(name, "a whole number that is not negative", value)
    return int(value)


def _unexpected(name: str, expected: str, value: Any) -> FormatError:
    got = repr(value)[:40] if isinstance(value, (str, int, float, type(None))) else type(value).__name__
    return FormatError(f"{name}: expected {expected}, got {got}", field=name)
