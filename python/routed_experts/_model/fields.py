"""One view of dicts, SDK objects and dataclasses."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

Fields: TypeAlias = Mapping[str, Any]


def fields_of(value: Any) -> Fields | None:
    """The members of `value` by name, without copying them. None if it has none."""
    if type(value) is dict:
        return value
    if value is None or isinstance(value, type):
        return None
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "__dict__"):
        # pydantic keeps fields that the SDK does not declare, such as routing, apart.
        return {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
