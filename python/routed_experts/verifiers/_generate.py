"""The adapter for `renderers.client.generate`, through which the v1 and the legacy renderer client call the server.

It brings the requested start into the result. It counts rows only for a caller that has set `check_on_thread`, because
others rely on getting what the server sent.
"""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

from ._hooks import Function, Hook

START_KEY = "routed_experts_prompt_start"

Check: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]
"""From a result of `generate` to one whose routing has been checked."""

check_on_thread: ContextVar[Check | None] = ContextVar("check_on_thread", default=None)


def hook() -> Hook:
    return Hook("renderers.client", "generate", _generate, keywords=("sampling_params",))


async def _generate(original: Function, *args: Any, **request: Any) -> Any:
    start = (request.get("sampling_params") or {}).get(START_KEY)
    result = await original(*args, **request)
    match result.get("routed_experts"):
        case None:
            return result
        case {"prompt_routed_experts": _} as parts:
            result.update(parts)
    result[START_KEY] = start
    check = check_on_thread.get()
    return result if check is None else await asyncio.to_thread(check, result)
