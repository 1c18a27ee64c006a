"""Hands any payload to the recogniser for its kind."""

import re
from typing import Any, TypeAlias

import numpy as np

from .._core import Options, Rows, Source
from .errors import FormatError, MissingRoutingError
from .fields import Fields, fields_of

Payload: TypeAlias = Any
"""A wire value, a pydantic model of one, an integer array, a `RoutedExperts` or its `model_dump()`."""

BYTES_TYPES = (bytes, memoryview, bytearray)
_TEXT_TYPES = (str, *BYTES_TYPES)
_BASE64_HEAD = re.compile(rb"[A-Za-z0-9+/=]*")


def to_source(payload: Payload, field: str, options: Options, like: Source | None = None) -> Source:
    """`like` lends its layers and top_k to an empty list, which shows none."""
    if isinstance(payload, _TEXT_TYPES):
        return Source.from_text(field, payload, options)
    if type(payload) is dict:
        return _object_source(payload, field)
    if isinstance(payload, Rows):
        return rows_source(payload, field)
    if isinstance(payload, Source):
        return payload.renamed(field)
    if isinstance(payload, (list, tuple)):
        if payload and isinstance(payload[0], np.ndarray):  # one array for each token
            return array_source(payload, field)
        return Source.from_lists(field, payload, like, options)
    if hasattr(payload, "__array__"):
        return array_source(payload, field)
    if payload is None:
        raise MissingRoutingError(f"{field}: expected routing, got None")
    fields = fields_of(payload)
    if fields is None:
        raise FormatError(f"{field}: expected base64 text, an object, lists or an array, got {type(payload).__name__}")
    return _object_source(fields, field)


def rows_source(rows: Rows, field: str = "routing") -> Source:
    return Source.from_rows(field, rows)


def array_source(array: Any, field: str, start: int | None = None, padding: int | None = None) -> Source:
    try:
        ids = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{field}: expected a rectangular array in host memory: {error}") from error
    if ids.dtype.kind not in "iu":
        raise FormatError(f"{field}: expected an array of integers, got dtype {ids.dtype}")
    flat = np.ascontiguousarray(ids, dtype=ids.dtype.newbyteorder("<")).reshape(-1)
    return Source.from_raw(field, flat, ids.shape, flat.dtype.name, start, padding)


def _object_source(fields: Fields, field: str) -> Source:
    get = fields.get
    data, shape, dtype, encoding = get("data"), get("shape"), get("dtype"), get("encoding")
    if data is None or shape is None:
        absent = "data" if data is None else "shape"
        raise FormatError(f"{field}: expected an object with data and shape, got no {absent}")
    if encoding is None and isinstance(data, BYTES_TYPES) and _is_dump(fields, data):
        return Source.from_raw(field, data, shape, dtype, get("start"), get("padding"))
    return Source.from_object(field, data, shape, dtype, encoding, get("start"), get("padding"))


def _is_dump(fields: Fields, data: bytes | bytearray | memoryview) -> bool:
    """Whether `data` is the raw ids of a `model_dump()`, and not base64."""
    match fields.get("dtype"), fields["shape"]:
        case "int16" | "uint8" as dtype, [int(rows), int(layers), int(top_k)]:
            view = memoryview(data)
            if view.nbytes != rows * layers * top_k * (2 if dtype == "int16" else 1):
                return False
        case _:
            return False
    # Length alone is not proof: base64 of three rows is as long as the raw ids of four.
    return ("padding" in fields and type(data) is bytes) or not _BASE64_HEAD.fullmatch(view[:256].tobytes())
