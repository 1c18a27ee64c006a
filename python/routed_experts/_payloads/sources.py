"""Turns a payload of any type into a `Source`: a description of its ids, which the core can decode."""

import re
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from .._core import Options, Rows, Source, Text
from .._values.errors import FormatError, MissingRoutingError
from .._values.sources import array_source, plain_shape, raw_source, rows_source
from .fields import Fields, fields_of

Payload: TypeAlias = Any
"""A wire value, a pydantic model of one, an integer array, a `RoutedExperts` or its `model_dump()`."""

BYTES_TYPES = (bytes, memoryview, bytearray)
_TEXT_TYPES = (Text, str, *BYTES_TYPES)
_BASE64_HEAD = re.compile(rb"[A-Za-z0-9+/=]*")


def to_source(payload: Payload, field: str, options: Options, like: Source | None = None) -> Source:
    """`field` is its name in errors. An empty list has no layers or top_k, so it takes those of `like`."""
    if type(payload) is Source:
        return payload.renamed(field)
    if isinstance(payload, _TEXT_TYPES):
        return Source.from_text(field, payload, options)
    if type(payload) is dict:
        return _object_source(payload, field)
    if isinstance(payload, Rows):
        return rows_source(payload, field)
    if isinstance(payload, (list, tuple)):
        if payload and isinstance(payload[0], np.ndarray):  # one array for each token
            Source.check_size(field, (len(payload), *payload[0].shape), options)
            return array_source(payload, field)
        return Source.from_lists(field, payload, like, options)
    if hasattr(payload, "__array__"):
        return array_source(payload, field, options=options)
    if payload is None:
        raise MissingRoutingError(f"{field}: expected routing, got None", field=field)
    fields = fields_of(payload)
    if fields is None:
        got = type(payload).__name__
        raise FormatError(
            f"{field}: expected base64 text, an object, lists or an array, got {got}", field=field, got=got
        )
    return _object_source(fields, field)


def _object_source(fields: Fields, field: str) -> Source:
    get = fields.get
    data, shape, dtype, encoding = get("data"), get("shape"), get("dtype"), get("encoding")
    if data is None or shape is None:
        absent = "data" if data is None else "shape"
        raise FormatError(
            f"{field}: expected an object with data and shape, got no {absent}", field=field, expected=absent
        )
    if type(shape) is not list:
        shape = plain_shape(shape)
    if encoding is None and isinstance(data, BYTES_TYPES) and _is_dump(fields, shape, data):
        return raw_source(field, data, shape, dtype, get("start"), get("padding"))
    return Source.from_object(field, data, shape, dtype, encoding, get("start"), get("padding"))


def _is_dump(fields: Fields, shape: Any, data: bytes | bytearray | memoryview) -> bool:
    """Whether `data` is the raw ids of a `model_dump()`, and not base64."""
    match fields.get("dtype"), shape:
        case "int16" | "uint8" as dtype, [Integral() as rows, Integral() as layers, Integral() as top_k]:
            view = memoryview(data)
            if view.nbytes != int(rows) * int(layers) * int(top_k) * (2 if dtype == "int16" else 1):
                return False
        case _:
            return False
    # Length alone is not proof: base64 of three rows is as long as the raw ids of four.
    return ("padding" in fields and type(data) is bytes) or not _BASE64_HEAD.fullmatch(view[:256].tobytes())
