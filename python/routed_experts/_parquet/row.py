"""A sample as one row of a table, and back."""

import math
import struct
import zlib
from typing import Any

import numpy as np

from .. import _core
from .._values.errors import FormatError
from .._values.options import DEFAULTS
from .._values.parts import Parts
from .._values.routing import RoutedExperts
from .._values.sample import Sample
from .._values.sources import rows_source
from .cells import cells_of, per_token_value, value_or_none
from .extra_columns import Extra, json_object, read_extra
from .schema import COLUMNS, FORMAT_VERSION, REQUIRED_COLUMNS, RESERVED_NAMES, check_format_version

# Parquet counts the bytes of a page in 31 bits. This leaves room for smaller rows beside it, and for compression.
MAX_ROW_BYTES = 2_000_000_000
_PER_TOKEN_COLUMNS = ("token_ids", "routing", "generated", "logprobs")
# int8 is for routing that has missing rows, whose ids are -1.
_STORED_TYPES: dict[str, np.dtype[Any]] = {"uint8": np.dtype("u1"), "int8": np.dtype("i1"), "int16": np.dtype("<i2")}

Row = dict[str, Any]


def row_of(sample: Sample) -> Row:
    """Our columns of a sample, but for those that hold its `extra`."""
    row: Row = {
        "format_version": FORMAT_VERSION,
        "token_ids": sample.token_ids,
        "routing": None,
        "routing_stored_as": None,
        "routing_shape": sample.routing_shape,
        "routing_dtype": None,
        # Numbers are never null, because pandas turns a column of integers with a null into floats.
        "routing_start": 0,
        "routing_padding": 0,
        "generated": sample.generated,
        "logprobs": sample.logprobs,
    }
    if parts := sample.routing_parts:
        row["routing_stored_as"] = stored_as = _narrowest_type(parts)
        # Bytes, because pyarrow never releases a memoryview that it is given.
        row["routing"] = b"".join([np.asarray(part, _STORED_TYPES[stored_as]).data for part in parts])
        row["routing_dtype"] = parts[0].dtype
        row["routing_start"], row["routing_padding"] = parts[0].start, parts[-1].padding
    row["checksum"] = _checksum(row)
    return row


def sample_of_row(foreign_row: Any, file_hints: Extra | None = None) -> Sample:
    """Reads and checks a row from any table library. `file_hints` stand in for `extra_hints` in version 2."""
    row, extra = _split(cells_of(foreign_row), file_hints or {})
    routing, size_error = _routing(row)
    sample = Sample(row["token_ids"], routing, generated=row["generated"], logprobs=row["logprobs"], extra=extra)
    # Someone who edits a row on purpose drops its checksum.
    if row["checksum"] is not None:
        arrays = {name: getattr(sample, name) for name in ("token_ids", "generated", "logprobs")}
        expected, got = _integer(row["checksum"], "checksum"), _checksum(row | arrays)
        if got != expected:
            problem = "the row does not match its checksum: it was damaged or edited after it was saved"
            raise size_error or FormatError(problem, field="checksum", expected=expected, got=got)
    return sample


def _narrowest_type(parts: Parts) -> str:
    extremes = []
    for part in parts:
        extremes += _core.check_ids(rows_source(part), DEFAULTS)
    narrow, highest = ("int8", 127) if -1 in extremes else ("uint8", 255)
    return narrow if max(extremes) <= highest else "int16"


def _checksum(row: Row) -> int:
    """Parquet's own checksums leave out page headers and the footer, and most readers do not verify them."""
    crc = zlib.crc32(row["token_ids"].astype("<i4", copy=False))
    if row["routing"] is not None:
        geometry = struct.pack("<5q", *row["routing_shape"], row["routing_start"], row["routing_padding"])
        crc = zlib.crc32(row["routing"], zlib.crc32(geometry, crc))
    if row["generated"] is not None:
        crc = zlib.crc32(row["generated"].tobytes(), crc)
    if (logprobs := row["logprobs"]) is not None:
        # Table libraries do not keep the bits of a NaN.
        crc = zlib.crc32(np.where(np.isnan(logprobs), np.nan, logprobs).astype("<f4", copy=False).data, crc)
    return crc


def _split(cells: Row, hints: Extra) -> tuple[Row, Extra]:
    """Our columns, with None for those that the row lacks, and the user's values."""
    version = _integer(value_or_none(cells.get("format_version", FORMAT_VERSION)), "format_version")
    check_format_version(version)
    if absent := [name for name in REQUIRED_COLUMNS if name not in cells]:
        raise FormatError(f"expected a row that save() wrote, got one without {', '.join(absent)}", field=absent[0])
    # A library that gives lists as arrays, as pandas does, gives nulls as NaN.
    nan_is_null = hasattr(cells["token_ids"], "ndim")
    row: Row = dict.fromkeys(RESERVED_NAMES)
    for name in COLUMNS[version]:
        row[name] = (per_token_value if name in _PER_TOKEN_COLUMNS else value_or_none)(cells.pop(name, None))

    nan_keys = row["extra_nan_keys"] or []
    if not isinstance(nan_keys, list):
        raise _unexpected("extra_nan_keys", "a list", nan_keys)
    hints = hints | dict.fromkeys(map(str, nan_keys), "nan") | json_object(row["extra_hints"], "extra_hints")
    return row, read_extra(cells, hints, json_object(row["extra_json"], "extra_json"), nan_is_null=nan_is_null)


def _routing(row: Row) -> tuple[RoutedExperts | None, FormatError | None]:
    """The routing, and an error that stands unless the checksum matches.

    numpy drops the zeros that end a byte string, such as a filler row. So bytes that are too few are padded with zeros,
    also in `row`, and the checksum decides whether that was right.
    """
    data, stored_as, dtype = row["routing"], row["routing_stored_as"], row["routing_dtype"]
    if data is None and stored_as is None:
        return None, None
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise _unexpected("routing", "bytes", data)
    if not isinstance(stored_as, str) or stored_as not in _STORED_TYPES:
        raise _unexpected("routing_stored_as", "uint8, int8 or int16", stored_as)
    if not isinstance(dtype, str):
        raise _unexpected("routing_dtype", "int16 or uint8", dtype)

    shape, size_error = _shape(row["routing_shape"]), None
    expected, got = math.prod(shape) * _STORED_TYPES[stored_as].itemsize, memoryview(data).nbytes
    if got != expected:
        problem = f"routing: expected {expected} bytes for {stored_as} {shape}, got {got}"
        size_error = FormatError(problem, field="routing", expected=expected, got=got)
        if isinstance(data, memoryview) or row["checksum"] is None or not got < expected <= MAX_ROW_BYTES:
            raise size_error
        data = row["routing"] = data.ljust(expected, b"\0")
    try:
        ids = np.frombuffer(data, _STORED_TYPES[stored_as]).reshape(shape)
    except ValueError:  # no rows, and other dimensions that overflow
        raise FormatError(f"routing_shape: {shape} is too large", field="routing_shape") from None
    start, padding = (_integer(row[name], name) for name in ("routing_start", "routing_padding"))
    row |= {"routing_shape": shape, "routing_start": start, "routing_padding": padding}  # as integers, for the checksum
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
