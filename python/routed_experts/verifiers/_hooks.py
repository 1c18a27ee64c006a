"""Puts a wrapper in place of a function of another package, and takes it away again."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

from .._model.errors import RoutingError

Function: TypeAlias = Callable[..., Any]


class UnsupportedVersionError(RoutingError, RuntimeError):
    """The installed verifiers or renderers is not one that `install` knows."""


@dataclass(frozen=True)
class Hook:
    """`name` is a function or `Class.method`. `wrapper` takes the original first, and then its arguments."""

    module: str
    name: str
    signatures: tuple[str, ...]
    wrapper: Function

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def check(self) -> None:
        try:
            found = _signature(getattr(*self._place()))
        except (ImportError, AttributeError, TypeError) as error:
            raise UnsupportedVersionError(f"cannot wrap {self}, so nothing was patched: {error}") from error
        if found not in self.signatures:
            raise UnsupportedVersionError(
                f"cannot wrap {self}, so nothing was patched: expected {' or '.join(self.signatures)}, got {found}"
            )

    def attach(self) -> Callable[[], None]:
        """Returns the function that undoes it."""
        owner, name = self._place()
        original = getattr(owner, name)
        wrapped = _bind(self.wrapper, original)
        _replace(owner, name, original, wrapped)
        return lambda: _replace(owner, name, wrapped, original)

    def _place(self) -> tuple[Any, str]:
        *classes, name = self.name.split(".")
        return functools.reduce(getattr, classes, import_module(self.module)), name


def _signature(function: Function) -> str:
    """Such as `async (a, *, b)`. Annotations and defaults do not matter to a wrapper."""
    bare = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return "async " * inspect.iscoroutinefunction(function) + str(inspect.Signature(bare))


def _bind(wrapper: Function, original: Function) -> Function:
    """A plain function, since a `partial` would not bind as a method."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    return functools.wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)


def _replace(owner: Any, name: str, old: Function, new: Function) -> None:
    holders = [owner]
    if isinstance(owner, ModuleType):
        # `from module import name` leaves a copy of the name in every module that ran it.
        holders += [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    for holder in holders:
        # Plain attribute access would make lazy modules load.
        if object.__getattribute__(holder, "__dict__").get(name) is old:
            setattr(holder, name, new)
