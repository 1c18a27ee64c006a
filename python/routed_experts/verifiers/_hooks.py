"""Puts a wrapper in place of a function of another package, and takes it away again."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
    """A wrapper for the function or `Class.method` called `name`. It takes the original, and then its arguments.

    The wrapper reads the first `positional` arguments and those in `keywords`. It passes on any others, so a later
    version of the function may add some.
    """

    module: str
    name: str
    wrapper: Function
    positional: int = 0
    keywords: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def function(self) -> Function:
        function: Function = getattr(*self.owner_and_attribute())
        return function

    def owner_and_attribute(self) -> tuple[Any, str]:
        *classes, attribute = self.name.split(".")
        return functools.reduce(getattr, classes, import_module(self.module)), attribute

    def why_it_does_not_fit(self) -> str | None:
        """None if the function exists, and the wrapper can call it."""
        try:
            function = self.function()
            signature = inspect.signature(function)
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            return f"cannot wrap {self}: {error}"
        is_async = inspect.iscoroutinefunction(function)
        with suppress(TypeError):
            signature.bind_partial(*[None] * self.positional, **dict.fromkeys(self.keywords))
            if is_async == inspect.iscoroutinefunction(self.wrapper):
                return None
        found = f"{'async ' if is_async else ''}({', '.join(signature.parameters)})"
        return f"cannot wrap {self}: expected another signature, got {found}"


class Patch:
    """Wraps the functions that the hooks name. It can be attached and detached any number of times."""

    def __init__(self, hooks: list[Hook]) -> None:
        self.names = tuple(map(str, hooks))
        self._swaps = [(*hook.owner_and_attribute(), hook.function(), _wrapped(hook)) for hook in hooks]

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


def _wrapped(hook: Hook) -> Function:
    """Returns a plain function, because a `partial` would not get `self` as a method does."""
    wrapper, original = hook.wrapper, hook.function()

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
        # `isinstance` and `getattr` would make a lazy module load.
        if issubclass(type(module), ModuleType) and object.__getattribute__(module, "__dict__").get(name) is old:
            setattr(module, name, new)
