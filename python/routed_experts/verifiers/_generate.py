"""The hook on `renderers.client.generate`, through which the v1 client and the legacy renderer client call the server.

It copies the requested start into the result, since most servers do not echo it. It checks the rows only for a caller
that has set `check_on_thread`: other callers rely on getting what the server sent.
"""

import asyncio
from contextvars import ContextVar
from typing import Any

from ._hooks import Function, Hook

START_KEY = "routed_experts_prompt_start"

check_on_thread: ContextVar[Function | None] = ContextVar("check_on_thread", default=None)
"""Holds a function that takes a result of `generate`, and returns it with checked routing."""


def hook() -> Hook:
    return Hook("renderers.client", "generate", _generate, keywords=("sampling_params",))


async def _generate(original: Function, *args: Any, **request: Any) -> Any:
    start = (request.get("sampling_params") or {}).get(START_KEY)
    result = await original(*args, **request)
    match result.get("routed_experts"):
        case None:
            return result
        case {"prompt_routed_experts": _} as parts:  # the split form, which `_parse` put under one key
            result.update(parts)
    result[START_KEY] = start
    check = check_on_thread.get()
    return result if check is None else await asyncio.to_thread(check, result)
