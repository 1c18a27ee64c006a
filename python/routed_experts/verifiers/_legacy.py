"""The hooks on the chat, completions and renderer clients that verifiers had before 0.4."""

import asyncio
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

from routed_experts import MoeLayout, loads, slice_routed_experts

from ._generate import START_KEY
from ._hooks import Function, Hook
from ._routing import SentRouting, as_view, check, to_prime

_SGLANG_START_KEY = "routed_experts_start_len"
_SGLANG_LAST_PROMPT_TOKEN = -1


def find_package() -> str | None:
    """The package that holds the legacy clients. None if there is none, or it cannot be imported."""
    return next((name for name in ("verifiers.legacy", "verifiers") if _can_import(f"{name}.clients")), None)


def _can_import(module: str) -> bool:
    try:
        import_module(module)
    except Exception:  # a dependency of the wrong version can raise anything, and then the client is unusable anyway
        return False
    return True


def hooks(package: str, layout: MoeLayout | None) -> list[Hook]:
    chat = f"{package}.clients.openai_chat_completions_client"
    completions = f"{package}.clients.openai_completions_client"
    client_utils, response_utils = f"{package}.utils.client_utils", f"{package}.utils.response_utils"
    convert = partial(_convert, layout)
    every_hook = [
        Hook(
            client_utils, "post_chat_completion_with_routed_experts_sidecar", _post_chat, 2, ("body", "extra_headers")
        ),
        Hook(completions, "OpenAICompletionsClient.get_native_response", _post_completion, 4),
        Hook(chat, "OpenAIChatCompletionsClient.from_native_response", convert, 2),
        Hook(completions, "OpenAICompletionsClient.from_native_response", convert, 2),
        Hook(f"{package}.clients.renderer_client", "RendererClient.from_native_response", convert, 2),
        Hook(response_utils, "parse_response_tokens", partial(_parse_response_tokens, layout), 2),
    ]
    return [hook for hook in every_hook if _can_import(hook.module)]


async def _post_chat(
    _original: Function, client: Any, path: str, *, body: dict[str, Any], extra_headers: Any = None
) -> Any:
    """Replaces the original, whose search for literal bytes misses routing in another field or with JSON escapes."""
    import httpx
    from openai.types.chat import ChatCompletion

    options = {"headers": extra_headers} if extra_headers else {}
    reply = await client.post(path, cast_to=httpx.Response, body=body, options=options)
    completion = await asyncio.to_thread(lambda: ChatCompletion.model_validate(loads(reply.content)))
    return _with_start(completion, body)


async def _post_completion(
    original: Function, client: Any, prompt: Any, model: str, sampling_args: Any, *args: Any, **kwargs: Any
) -> Any:
    completion = await original(client, prompt, model, sampling_args, *args, **kwargs)
    return _with_start(completion, sampling_args.get("extra_body") or {})


def _with_start(completion: Any, request: Mapping[str, Any]) -> Any:
    """vLLM and SGLang never echo the start, so it is copied from the request to the reply."""
    for key in (_SGLANG_START_KEY, START_KEY):
        if request.get(key) is not None:
            setattr(completion, START_KEY, request[key])
    return completion


async def _convert(layout: MoeLayout | None, original: Function, client: Any, response: Any) -> Any:
    converted = await original(client, _without_routing(response))
    tokens = converted.message.tokens
    # Without token ids verifiers makes no training sample, and has no place for routing.
    index = 0 if isinstance(response, dict) else response.choices[0].index
    if tokens is not None and (sent := SentRouting.find(response, index)):
        start = dict(response).get(START_KEY)
        tokens.routed_experts = await asyncio.to_thread(_checked_payload, sent, tokens, start, layout)
    return converted


def _without_routing(response: Any) -> Any:
    """A shallow copy to give to the original, which would refuse any routing but a complete prime form."""
    if isinstance(response, dict):
        return {**response, "routed_experts": None}
    if not any(getattr(choice, "routed_experts", None) is not None for choice in response.choices):
        return response
    choices = [choice.model_copy(update={"routed_experts": None}) for choice in response.choices]
    return response.model_copy(update={"choices": choices})


def _checked_payload(sent: SentRouting, tokens: Any, start: int | None, layout: MoeLayout | None) -> dict[str, Any]:
    if start == _SGLANG_LAST_PROMPT_TOKEN:
        start = len(tokens.prompt_ids) - 1
    checked = check(sent, len(tokens.prompt_ids), len(tokens.completion_ids), start, layout)
    routing = checked.routing
    shape = [len(routing) - routing.padding, *routing.shape[1:]]
    match sent.prompt, sent.payload:
        # If the server sent just these rows in just this type, its text can be passed on.
        case None, {"data": text, "shape": [rows, *_]} if (rows, sent.dtype(layout)) == (shape[0], checked.dtype):
            return {"data": as_view(text), "shape": shape, "start": routing.start, "dtype": checked.dtype}
    return to_prime(routing, layout)


async def _parse_response_tokens(
    layout: MoeLayout | None, original: Function, response: Any, max_seq_len: int | None = None
) -> Any:
    """The original cuts the tokens to `max_seq_len`, and leaves the routing whole."""
    tokens = await original(response, max_seq_len)
    if tokens is not None and max_seq_len is not None and tokens["is_truncated"] and tokens["routed_experts"]:
        tokens["routed_experts"] = await asyncio.to_thread(_cut, tokens["routed_experts"], max_seq_len, layout)
    return tokens


def _cut(payload: dict[str, Any], end: int, layout: MoeLayout | None) -> dict[str, Any]:
    if end >= payload["start"] + payload["shape"][0]:
        return payload
    return to_prime(slice_routed_experts(payload, end), layout)
