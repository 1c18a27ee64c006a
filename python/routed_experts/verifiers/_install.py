"""Turns the drop-in on and off."""

import threading
import warnings
from typing import Literal, NamedTuple

from routed_experts import MoeLayout, RoutingError

from ._hooks import Patch
from ._plan import Plan, version


class _Installed(NamedTuple):
    plan: Plan
    patch: Patch


_lock = threading.RLock()
_installed: _Installed | None = None


def install(*, layout: MoeLayout | None = None, transport: Literal["httpx", "aiohttp"] = "httpx") -> tuple[str, ...]:
    """Make verifiers, in this process, read every routing form and fail a turn whose rows do not fit its tokens.

    No version is accepted or refused by its number. A short offline self-test shows whether the rows come out right.
    Calling it again changes nothing, unless the arguments differ: then they replace the earlier ones. A spawned
    process needs its own call, which `routed-experts run` makes for you.

    Args:
        layout: The model's layers, top_k and experts. SGLang's form needs it, and the others are checked against it.
            It also fixes the id type: uint8 up to 256 experts, and uint16 above. A reply with missing rows, whose
            ids are -1, gets int16.
        transport: With "aiohttp", clients that are made from now on read replies with less CPU. It needs the
            httpx-aiohttp package.

    Returns:
        The dotted names of the functions that are wrapped.

    Raises:
        UnsupportedVersionError: The rows cannot be made right on this verifiers. Everything is left as it was.
        ImportError: verifiers is not installed, or httpx-aiohttp is needed and is not.
        TypeError: `layout` is not a `MoeLayout`.
        RoutingError: `transport` is neither of the two.

    Warns:
        RuntimeWarning: Once, if a hook that only saves time does not fit this verifiers, and is left out.

    Example:
        import routed_experts.verifiers
        from routed_experts import MoeLayout

        routed_experts.verifiers.install(layout=MoeLayout(layers=48, top_k=8, num_experts=128))
    """
    if layout is not None and not isinstance(layout, MoeLayout):
        raise TypeError(f"layout must be a MoeLayout, got {type(layout).__name__}")
    if transport not in ("httpx", "aiohttp"):
        raise RoutingError(f"transport must be 'httpx' or 'aiohttp', got {transport!r}", field="transport")
    # Outside the lock: under `routed-experts run`, importing verifiers calls this function, perhaps on another thread.
    plan = Plan(layout, transport)
    with _lock:
        known = _installed.plan.left_out if _installed else []
        installed = _installed if _installed and _installed.plan.settings == plan.settings else _switch_to(plan)
    if reasons := [reason for reason in installed.plan.left_out if reason not in known]:
        message = f"on {version()}, routed-experts gives the right rows but may be slower: {'; '.join(reasons)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return installed.patch.names


def _switch_to(plan: Plan) -> _Installed:
    """Replaces any earlier hooks with the plan's. If the self-test fails, the earlier hooks are put back."""
    global _installed
    if _installed is not None:
        _installed.patch.detach()
    try:
        _installed = _Installed(plan, Patch(plan.tested_hooks()))
        return _installed
    finally:
        if _installed is not None:
            _installed.patch.attach()


def uninstall() -> None:
    """Put back every function that `install` wrapped. Does nothing if there is none.

    Clients that were moved to aiohttp stay on it, and traces keep their rows.
    """
    global _installed
    with _lock:
        if _installed is not None:
            _installed.patch.detach()
            _installed = None
