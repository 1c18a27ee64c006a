"""Reads dicts, SDK objects, dataclasses and objects with properties alike, as mappings."""

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any, TypeAlias

Fields: TypeAlias = Mapping[str, Any]

NO_FIELDS: Fields = {}


def fields_of(value: Any) -> Fields | None:
    """The members of `value` by name, without copying them. None if it has none."""
    if type(value) is dict:
        return value
    if value is None or isinstance(value, type):
        return None
    if isinstance(value, Mapping):
        return value
    kind: type = type(value)
    computed = _computed_names(kind)
    if hasattr(value, "__dict__"):
        # Fields that the SDK does not declare, such as routing, are in `__pydantic_extra__`.
        stored = {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}
        return _Attributes(value, stored, computed) if computed else stored
    return _Attributes(value, {}, computed) if computed else None


@lru_cache(maxsize=256)
def _computed_names(kind: type) -> frozenset[str]:
    """The public properties and slots of a class, which `vars` does not show."""
    return frozenset(
        name
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("builtins", "pydantic")
        for name, member in vars(base).items()
        if isinstance(member, (property, cached_property, MemberDescriptorType)) and not name.startswith("_")
    )


class _Attributes(Mapping[str, Any]):
    """Runs a property only when it is asked for, since any other one may block or raise."""

    def __init__(self, owner: Any, stored: dict[str, Any], computed: frozenset[str]) -> None:
        self._owner, self._stored, self._computed = owner, stored, computed

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None) if name in self._computed else self._stored[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._computed else self._stored.get(name, default)

    def __contains__(self, name: object) -> bool:
        return name in self._stored or name in self._computed

    def __iter__(self) -> Iterator[str]:
        return iter({**self._stored, **dict.fromkeys(sorted(self._computed))})

    def __len__(self) -> int:
        return len(self._stored.keys() | self._computed)
