"""Chooses the hooks for the installed verifiers, and attaches all of them or none."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Literal

from .._model.errors import RoutingError
from .._model.layout import MoeLayout
from . import _generate, _legacy, _transport, _v1
from ._hooks import Hook, UnsupportedVersionError

_HAS_LEGACY_CLIENTS = {"0.3.1": True, "0.4.0": False}


@dataclass(frozen=True)
class _Installed:
    settings: tuple[MoeLayout | None, str]
    detachers: list[Callable[[], None]]


_lock = threading.RLock()
_installed: _Installed | None = None


def install(*, layout: MoeLayout | None = None, transport: Literal["httpx", "aiohttp"] = "httpx") -> tuple[str, ...]:
    """Attach to verifiers in this process, and return the dotted names of the functions that are wrapped.

    `layout` gives shapeless forms their shape, and checks the shape and ids of all others. With
    `transport="aiohttp"`, clients made from now on read replies with less CPU.

    Calling it again changes nothing, unless the arguments differ: then they replace the earlier ones.
    An `UnsupportedVersionError` leaves everything as it was.
    """
    global _installed
    if layout is not None and not isinstance(layout, MoeLayout):
        raise TypeError(f"layout must be a MoeLayout, got {type(layout).__name__}")
    if transport not in ("httpx", "aiohttp"):
        raise RoutingError(f"transport must be 'httpx' or 'aiohttp', got {transport!r}")
    hooks = _choose_hooks(layout, transport)
    for hook in hooks:
        hook.check()
    with _lock:
        if _installed is None or _installed.settings != (layout, transport):
            uninstall()
            _installed = _Installed((layout, transport), [hook.attach() for hook in hooks])
    return tuple(map(str, hooks))


def uninstall() -> None:
    """Put back every function that `install` wrapped. Does nothing if there is none."""
    global _installed
    with _lock:
        if _installed is not None:
            for detach in _installed.detachers:
                detach()
            _installed = None


def _choose_hooks(layout: MoeLayout | None, transport: str) -> list[Hook]:
    version = str(getattr(import_module("verifiers"), "__version__", "of an unknown version"))
    has_legacy_clients = _HAS_LEGACY_CLIENTS.get(version.partition("+")[0])
    if has_legacy_clients is None:
        raise UnsupportedVersionError(
            f"expected verifiers {' or '.join(_HAS_LEGACY_CLIENTS)}, got verifiers {version}, so nothing was patched"
        )
    hooks = [*_generate.hooks(), *_v1.hooks(layout)]
    if has_legacy_clients:
        hooks += _legacy.hooks(layout)
    if transport == "aiohttp":
        hooks += _transport.hooks(has_legacy_clients)
    return hooks
