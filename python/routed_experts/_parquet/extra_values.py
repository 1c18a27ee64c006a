"""The values that `Sample.extra` may hold in a file: how they are copied, measured, and written as JSON.

A value that JSON lacks is written as an object with one tagged member, such as `{"$date": "2026-01-02"}`.
"""

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from .cells import plain_scalar

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes, date, datetime, time, timedelta, Decimal, UUID})
# Python's JSON parser recurses, and `load` must have room for that within the default limit of 1,000 calls.
_MAX_JSON_LEVELS = 600
# Python may refuse to print an integer of more than 640 digits.
_MAX_DECIMAL_BITS = 2000
_BYTES_PER_OBJECT = 32

_READ_TAGGED: dict[str, Callable[[Any], Any]] = {
    "$array": lambda fields: np.frombuffer(bytearray(b64decode(fields[2])), array_dtype(fields[0])).reshape(fields[1]),
    "$bytes": b64decode,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$decimal": Decimal,
    "$dict": dict,
    "$float": float,
    "$int": lambda digits: int(digits, 16),
    "$str": lambda text: b64decode(text).decode("utf-8", "surrogatepass"),
    "$time": time.fromisoformat,
    "$timedelta": lambda fields: timedelta(*fields),
    "$tuple": tuple,
    "$uuid": lambda text: UUID(str(text)),
}


def snapshot(value: Any, json_levels: int = 0) -> Any:
    """A deep copy in plain types, which later changes to `value` cannot reach. `ValueError` if it cannot be stored."""
    if type(value) in _SCALAR_TYPES:
        return value
    if json_levels > _MAX_JSON_LEVELS:
        raise ValueError("it is nested too deeply, or contains itself")
    # Loops, because a comprehension would add a call to each level of the recursion.
    if isinstance(value, (list, tuple)):
        members, json_levels = list(value), json_levels + (1 if isinstance(value, list) else 2)
        if not _SCALAR_TYPES.issuperset(map(type, members)):
            for index, member in enumerate(members):
                members[index] = snapshot(member, json_levels)
        return members if isinstance(value, list) else tuple(members)
    if isinstance(value, Mapping):
        copy, json_levels = {}, json_levels + (1 if _is_json_object(value) else 3)
        for key, member in value.items():
            copy[snapshot(key, json_levels)] = snapshot(member, json_levels)
        return copy
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value.copy()
    return _builtin_scalar(plain_scalar(value))


def _builtin_scalar(value: Any) -> Any:
    """Python's own equal of a subclass, such as a `StrEnum` or pandas' `Timestamp`."""
    builtin = value
    match value:
        case str():
            builtin = str.__str__(value)
        case int() if not isinstance(value, bool):
            builtin = int(value)
        case float():
            return float(value)
        case datetime():
            builtin = datetime.combine(value.date(), value.timetz())
        case timedelta():
            builtin = timedelta(value.days, value.seconds, value.microseconds)
    if type(builtin) not in _SCALAR_TYPES or builtin != value:
        raise ValueError(f"a file cannot hold this {type(value).__name__}. Convert it to lists, dicts, numbers or text")
    return builtin


def approximate_bytes(extra: dict[str, Any]) -> int:
    """The memory that some results of `snapshot` take."""
    total, values = 0, list(extra.values())
    while values:
        value, total = values.pop(), total + _BYTES_PER_OBJECT
        if type(value) in (str, bytes):
            total += len(value)
        elif type(value) in (list, tuple):
            values += value
        elif type(value) is dict:
            values += [*value, *value.values()]
        elif type(value) is np.ndarray:
            total += value.nbytes
    return total


def to_json(value: Any) -> str:
    """Strict JSON, which any parser reads, for a result of `snapshot`."""
    return json.dumps(_as_json_value(value), ensure_ascii=False, separators=(",", ":"))


def from_json(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def array_dtype(name: str) -> np.dtype[Any]:
    """The dtype that a file names, which must be one of numbers or bools."""
    dtype: np.dtype[Any] = np.dtype(name)
    if dtype.kind not in "biuf":
        raise ValueError(f"expected an array of numbers, got one of {dtype}")
    return dtype


def is_unicode(text: str) -> bool:
    """False if it holds a surrogate, such as half of an emoji from a cut-off reply, which UTF-8 cannot encode."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _as_json_value(value: Any) -> Any:
    if type(value) is list:
        return list(map(_as_json_value, value))
    if type(value) is dict and _is_json_object(value):
        return dict(zip(value, map(_as_json_value, value.values()), strict=True))
    return _tagged(value)


def _is_json_object(value: Mapping[Any, Any]) -> bool:
    looks_tagged = len(value) == 1 and next(iter(value)) in _READ_TAGGED
    return not looks_tagged and all(isinstance(key, str) and is_unicode(key) for key in value)


def _tagged(value: Any) -> Any:
    """The tagged object for a value that JSON lacks. Any other value is returned as it is."""
    match value:
        case str() if not is_unicode(value):
            return {"$str": _base64(value.encode("utf-8", "surrogatepass"))}
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case int() if value.bit_length() > _MAX_DECIMAL_BITS:
            return {"$int": hex(value)}
        case None | str() | float() | int():
            return value
        case dict():
            return {"$dict": _as_json_value(list(map(list, value.items())))}
        case tuple():
            return {"$tuple": _as_json_value(list(value))}
        case bytes():
            return {"$bytes": _base64(value)}
        case np.ndarray():
            return {"$array": [value.dtype.str, value.shape, _base64(value.tobytes())]}
        case timedelta():
            return {"$timedelta": [value.days, value.seconds, value.microseconds]}
        case datetime():
            return {"$datetime": value.isoformat()}
    return {f"${type(value).__name__.lower()}": str(value)}  # a date, a time, a Decimal or a UUID


def _untagged(members: dict[str, Any]) -> Any:
    if len(members) == 1 and (tag := next(iter(members))) in _READ_TAGGED:
        return _READ_TAGGED[tag](members[tag])
    return members


def _base64(data: bytes) -> str:
    return b64encode(data).decode("ascii")
