"""Puts a wrapper in place of a function of another package, and takes it away again."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

from routed_experts import RoutingError

Function: TypeAlias = Callable[..., Any]


class UnsupportedVersionError(RoutingError, RuntimeError):
    """`install` cannot make the rows right on the installed verifiers or renderers, and has patched nothing.

    The message names the version, and the function that does not fit or the self-test that failed.
    """


@dataclass(frozen=True)
class Hook:
    """`name` is a function or `Class.method`. `wrapper` takes the original first, and then its arguments.

    The wrapper relies on the first `positional` arguments and on those named in `keywords`. It passes on any others,
    so the function may gain more.
    """

    module: str
    name: str
    wrapper: Function
    positional: int = 0
    keywords: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def function(self) -> Function:
        function: Function = getattr(*self.place())
        return function

    def place(self) -> tuple[Any, str]:
        *classes, name = self.name.split(".")
        return functools.reduce(getattr, classes, import_module(self.module)), name

    def misfit(self) -> str | None:
        """Why the function cannot be wrapped, if it cannot."""
        try:
            function = self.function()
            signature = inspect.signature(function)
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            return f"cannot wrap {self}: {error}"
        is_async = inspect.iscoroutinefunction(self.wrapper)
        if inspect.iscoroutinefunction(function) == is_async and self._accepts(signature):
            return None
        needed = ", ".join([*"_" * self.positional, *(f"{keyword}=" for keyword in self.keywords), "..."])
        found = ", ".join(signature.parameters)
        return (
            f"cannot wrap {self}: expected {'async ' * is_async}({needed}), "
            f"got {'async ' * inspect.iscoroutinefunction(function)}({found})"
        )

    def _accepts(self, signature: inspect.Signature) -> bool:
        try:
            signature.bind_partial(*[None] * self.positional, **dict.fromkeys(self.keywords))
        except TypeError:
            return False
        return True


class Patch:
    """Wrappers around the functions that are in place now. They can be attached and detached any number of times."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self._swaps = [(*hook.place(), hook.function(), _bind(hook.wrapper, hook.function())) for hook in hooks]

    def attach(self) -> None:
        for owner, name, original, wrapped in self._swaps:
            _replace(owner, name, original, wrapped)

    def detach(self) -> None:
        for owner, name, original, wrapped in self._swaps:
            _replace(owner, name, wrapped, original)

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.attach()
        try:
            yield
        finally:
            self.detach()


def _bind(wrapper: Function, original: Function) -> Function:
    """A plain function, since a `partial` would not bind as a method."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    return functools.wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)


def _replace(owner: Any, name: str, old: Function, new: Function) -> None:
    if not isinstance(owner, ModuleType):
        if getattr(owner, name) is old:  # the method may be inherited
            setattr(owner, name, new)
        return
    # `from module import name` leaves a copy of the name in every module that ran it.
    for module in [owner, *list(sys.modules.values())]:
        # Plain attribute access would make lazy modules load.
        if issubclass(type(module), ModuleType) and object.__getattribute__(module, "__dict__").get(name) is old:
            setattr(module, name, new)
