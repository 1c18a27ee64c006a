"""The adapter for the training client of `verifiers.v1`. It hands on checked rows, and knows nothing of the trace."""

from functools import partial
from typing import Any

from routed_experts import MoeLayout

from ._aligned import Aligned, align
from ._generate import START_KEY, Check, check_on_thread
from ._hooks import Function, Hook
from ._raw import PROMPT_KEY, RawRouting

CLIENT = "verifiers.v1.clients.train"


def checking_hook(layout: MoeLayout | None, as_text: bool) -> Hook:
    """Every reply passes through this function before its turn is committed, so no unchecked row reaches the trace.

    `as_text` says that verifiers will decode the rows itself, so their base64 has to be ready.
    """
    return Hook(CLIENT, "response_from_generate", partial(_response_from_generate, partial(_check, layout, as_text)), 1)


def threading_hook(layout: MoeLayout | None, as_text: bool) -> Hook:
    """Only saves time: it has the same check made earlier, off the event loop."""
    return Hook(CLIENT, "TrainClient.get_response", partial(_get_response, partial(_check, layout, as_text)))


def _check(layout: MoeLayout | None, as_text: bool, result: dict[str, Any]) -> dict[str, Any]:
    sent = RawRouting.find(result)
    if sent is None or isinstance(sent.payload, Aligned):
        return result
    # The trace needs every row that was requested, so a later start that the server echoes is an error.
    start = result.get(START_KEY) or 0
    aligned = align(sent, _count(result.get("prompt_ids")), _count(result.get("completion_ids")), start, layout)
    if as_text:
        aligned.prime(sent)
    return {**result, PROMPT_KEY: None, "routed_experts": aligned}


def _count(token_ids: Any) -> int:
    return 0 if token_ids is None else len(token_ids)


def _response_from_generate(check: Check, original: Function, result: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    return original(check(result), *args, **kwargs)


async def _get_response(check: Check, original: Function, *args: Any, **kwargs: Any) -> Any:
    token = check_on_thread.set(check)
    try:
        return await original(*args, **kwargs)
    finally:
        check_on_thread.reset(token)
