"""The hooks on the training client of `verifiers.v1`. They check each reply's rows before the trace sees them."""

from functools import partial
from typing import Any

from routed_experts import MoeLayout

from .._replies.places import PROMPT_PAYLOAD
from ._generate import START_KEY, check_on_thread
from ._hooks import Function, Hook
from ._routing import CheckedRouting, SentRouting, check

CLIENT = "verifiers.v1.clients.train"


def checking_hook(layout: MoeLayout | None) -> Hook:
    """Every reply passes through this function before its turn is committed, so no unchecked row reaches the trace."""
    return Hook(CLIENT, "response_from_generate", partial(_response_from_generate, layout), positional=1)


def threading_hook(layout: MoeLayout | None) -> Hook:
    """Runs the check of `checking_hook` earlier, on a thread, so that it does not block the event loop."""
    return Hook(CLIENT, "TrainClient.get_response", partial(_get_response, layout))


def _check(layout: MoeLayout | None, result: dict[str, Any]) -> dict[str, Any]:
    sent = SentRouting.find(result)
    if sent is None or isinstance(sent.payload, CheckedRouting):
        return result
    # The trace needs every row that was requested, so it is an error if the server echoes a later start.
    start = result.get(START_KEY) or 0
    checked = check(sent, _count(result.get("prompt_ids")), _count(result.get("completion_ids")), start, layout)
    return {**result, PROMPT_PAYLOAD: None, "routed_experts": checked}


def _count(token_ids: Any) -> int:
    return 0 if token_ids is None else len(token_ids)


def _response_from_generate(layout: MoeLayout | None, original: Function, result: Any, *args: Any, **kw: Any) -> Any:
    return original(_check(layout, result), *args, **kw)


async def _get_response(layout: MoeLayout | None, original: Function, *args: Any, **kwargs: Any) -> Any:
    token = check_on_thread.set(partial(_check, layout))
    try:
        return await original(*args, **kwargs)
    finally:
        check_on_thread.reset(token)
