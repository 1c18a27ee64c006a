"""A sample as one row of a table: the columns that `save` writes and `Sample.from_row` reads."""

from __future__ import annotations

import math
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import FormatError
from .routing import RoutedExperts

if TYPE_CHECKING:
    from numpy.typing import NDArray

FORMAT_VERSION = 1
COLUMNS = (
    "format_version",
    "token_ids",
    "routing",
    "routing_stored_as",
    "routing_shape",
    "routing_dtype",
    "routing_start",
    "routing_padding",
    "checksum",
)
# Narrowest first. int8 is for routing that has missing rows, whose ids are -1.
_STORED_TYPES: dict[str, np.dtype[Any]] = {"uint8": np.dtype("u1"), "int8": np.dtype("i1"), "int16": np.dtype("<i2")}
# Parquet counts the bytes of a page in 31 bits. This leaves room for smaller rows beside it, and for compression.
MAX_ROW_BYTES = 2_000_000_000

Row = dict[str, Any]


def to_row(token_ids: NDArray[np.int32], routing: RoutedExperts | None) -> Row:
    """The row of a sample, with its ids in the narrowest type that holds them."""
    # Numbers are never null, because pandas turns a column of integers with a null into floats.
    row: Row = dict.fromkeys(COLUMNS)
    row |= {"format_version": FORMAT_VERSION, "token_ids": token_ids, "routing_start": 0, "routing_padding": 0}
    if routing is not None:
        ids = np.asarray(routing)
        stored_as = _narrowest_type(ids)
        # A copy as bytes, because pyarrow never releases a memoryview that it is given.
        row["routing"] = ids.astype(_STORED_TYPES[stored_as], copy=False).tobytes()
        row |= {"routing_stored_as": stored_as, "routing_shape": routing.shape, "routing_dtype": routing.dtype}
        row |= {"routing_start": routing.start, "routing_padding": routing.padding}
    row["checksum"] = _checksum(token_ids, routing, row["routing"])
    return row


def columns_of(row: Any) -> Row:
    """Our columns of a row from any table library, as plain values and arrays. Refuses a newer format."""
    names = _column_names(row)
    if "format_version" in names:
        check_format_version(_integer(_plain(_cell(row, "format_version")), "format_version"))
    # Someone who edits a row on purpose drops its checksum.
    if absent := [name for name in COLUMNS if name not in names and name != "checksum"]:
        raise FormatError(f"expected a row that save() wrote, got one without {', '.join(absent)}", field=absent[0])
    return {name: _plain(_cell(row, name)) if name in names else None for name in COLUMNS}


def check_format_version(version: int) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        advice = ": upgrade routed-experts" if version > FORMAT_VERSION else ""
        raise FormatError(
            f"expected format version {FORMAT_VERSION} or older, got {version}{advice}",
            field="format_version",
            expected=FORMAT_VERSION,
            got=version,
        )


def routing_of(row: Row) -> RoutedExperts | None:
    data, stored_as, dtype = row["routing"], row["routing_stored_as"], row["routing_dtype"]
    if data is None and stored_as is None:
        return None
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise _unexpected("routing", "bytes", data)
    if not isinstance(stored_as, str) or stored_as not in _STORED_TYPES:
        raise _unexpected("routing_stored_as", "uint8, int8 or int16", stored_as)
    if not isinstance(dtype, str):
        raise _unexpected("routing_dtype", "int16 or uint8", dtype)

    shape = _shape(row["routing_shape"])
    expected, got = math.prod(shape) * _STORED_TYPES[stored_as].itemsize, memoryview(data).nbytes
    if isinstance(data, np.bytes_) and got < expected <= MAX_ROW_BYTES and row["checksum"] is not None:
        # numpy drops the zeros that end a byte string, such as a filler row. The checksum will confirm them.
        data = row["routing"] = bytes(data).ljust(expected, b"\0")
    elif got != expected:
        problem = f"routing: expected {expected} bytes for {stored_as} {shape}, got {got}"
        raise FormatError(problem, field="routing", expected=expected, got=got)
    try:
        ids = np.frombuffer(data, _STORED_TYPES[stored_as]).reshape(shape)
    except ValueError:  # no rows, and other dimensions that overflow
        raise FormatError(f"routing_shape: {shape} is too large", field="routing_shape") from None
    start, padding = (_integer(row[name], name) for name in ("routing_start", "routing_padding"))
    return RoutedExperts.from_numpy(ids, dtype=dtype, start=start, padding=padding)


def verify_checksum(row: Row, token_ids: NDArray[np.int32], routing: RoutedExperts | None) -> None:
    if row["checksum"] is None:
        return
    expected, got = _integer(row["checksum"], "checksum"), _checksum(token_ids, routing, row["routing"])
    if got != expected:
        problem = "the row does not match its checksum: it was damaged or edited after it was saved"
        raise FormatError(problem, field="checksum", expected=expected, got=got)


def _checksum(token_ids: NDArray[np.int32], routing: RoutedExperts | None, stored: memoryview | bytes | None) -> int:
    """Parquet's own checksums leave out page headers and the footer, and most readers do not verify them."""
    checksum = zlib.crc32(np.ascontiguousarray(token_ids, "<i4").data)
    if routing is None or stored is None:
        return checksum
    geometry = np.array([*routing.shape, routing.start, routing.padding], "<i8")
    return zlib.crc32(stored, zlib.crc32(geometry.data, checksum))


def _narrowest_type(ids: NDArray[Any]) -> str:
    if ids.dtype == np.uint8:
        return "uint8"
    low, high = int(ids.min(initial=0)), int(ids.max(initial=0))
    return next(name for name in _STORED_TYPES if np.iinfo(name).min <= low and high <= np.iinfo(name).max)


def _column_names(row: Any) -> set[Any]:
    if hasattr(row, "column_names") and hasattr(row, "num_rows"):  # a pyarrow table, or a whole dataset
        if row.num_rows != 1:
            raise FormatError(f"expected one row, got a table of {row.num_rows}", expected=1, got=row.num_rows)
        return set(row.column_names)
    if hasattr(row, "_fields"):  # from pandas' itertuples()
        return set(row._fields)
    if hasattr(row, "keys"):
        return set(row.keys())
    raise TypeError(f"row must be a mapping from column names to values, got {type(row).__name__}")


def _cell(row: Any, name: str) -> Any:
    if hasattr(row, "column_names") and hasattr(row, "num_rows"):
        return row[name][0]
    return getattr(row, name) if hasattr(row, "_fields") else row[name]


def _plain(value: Any) -> Any:
    """Undoes the wrapping of pyarrow, and gives None for the many ways that pandas spells a null."""
    if hasattr(value, "as_py"):
        if not value.is_valid:
            return None
        if hasattr(value, "as_buffer"):
            return value.as_py() if "string" in str(value.type) else memoryview(value.as_buffer())
        values: Any = getattr(value, "values", None)
        return values.to_numpy(zero_copy_only=False) if hasattr(values, "to_numpy") else value.as_py()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.bytes_):
        value = value.item()
    is_null = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"
    return None if is_null else value


def _shape(value: Any) -> list[int]:
    sizes = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(sizes, (list, tuple)) or len(sizes) != 3:
        raise _unexpected("routing_shape", "[tokens, layers, top_k]", value)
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
