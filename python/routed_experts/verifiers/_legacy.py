"""The adapter for the chat, completions and renderer clients of `verifiers.legacy`."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from .._model.fields import fields_of
from .._model.layout import MoeLayout
from .._replies.body import loads
from ._aligned import Sent
from ._generate import START_KEY
from ._hooks import Function, Hook
from ._prime import as_view, cut, to_prime

_CLIENTS = "verifiers.legacy.clients"
_COMPLETIONS = f"{_CLIENTS}.openai_completions_client"
_SGLANG_START_KEY = "routed_experts_start_len"
_SGLANG_LAST_PROMPT_TOKEN = -1


def hooks(layout: MoeLayout | None) -> list[Hook]:
    converters = [
        Hook(module, f"{client}.from_native_response", ("async (self, response)",), partial(_convert, layout))
        for module, client in [
            (f"{_CLIENTS}.openai_chat_completions_client", "OpenAIChatCompletionsClient"),
            (_COMPLETIONS, "OpenAICompletionsClient"),
            (f"{_CLIENTS}.renderer_client", "RendererClient"),
        ]
    ]
    return [
        Hook(
            "verifiers.legacy.utils.client_utils",
            "post_chat_completion_with_routed_experts_sidecar",
            ("async (client, path, *, body, extra_headers)",),
            _post_chat,
        ),
        Hook(
            _COMPLETIONS,
            "OpenAICompletionsClient.get_native_response",
            ("async (self, prompt, model, sampling_args, tools, **kwargs)",),
            _post_completion,
        ),
        *converters,
        Hook(
            "verifiers.legacy.utils.response_utils",
            "parse_response_tokens",
            ("async (response, max_seq_len)",),
            _parse_response_tokens,
        ),
    ]


async def _post_chat(
    _original: Function, client: Any, path: str, *, body: dict[str, Any], extra_headers: Any = None
) -> Any:
    """The original finds routing by matching bytes, which fails on other places and on escaped text."""
    import httpx
    from openai.types.chat import ChatCompletion

    options = {"headers": extra_headers} if extra_headers else {}
    reply = await client.post(path, cast_to=httpx.Response, body=body, options=options)
    completion = await asyncio.to_thread(lambda: ChatCompletion.model_validate(loads(reply.content)))
    return _noting_start(completion, body)


async def _post_completion(
    original: Function, client: Any, prompt: Any, model: str, sampling_args: Any, *args: Any, **kwargs: Any
) -> Any:
    completion = await original(client, prompt, model, sampling_args, *args, **kwargs)
    return _noting_start(completion, sampling_args.get("extra_body") or {})


def _noting_start(completion: Any, request: Mapping[str, Any]) -> Any:
    """vLLM and SGLang never echo the start, so it travels on the reply from here."""
    for key in (_SGLANG_START_KEY, START_KEY):
        if request.get(key) is not None:
            setattr(completion, START_KEY, request[key])
    return completion


async def _convert(layout: MoeLayout | None, original: Function, client: Any, response: Any) -> Any:
    converted = await original(client, _without_routing(response))
    tokens = converted.message.tokens
    # Without token ids verifiers makes no training sample, and has no place for routing.
    if tokens is not None and (sent := Sent.find(response)):
        start = (fields_of(response) or {}).get(START_KEY)
        tokens.routed_experts = await asyncio.to_thread(_checked_payload, sent, tokens, start, layout)
    return converted


def _without_routing(response: Any) -> Any:
    """A shallow copy for the original, whose validation refuses all but a complete prime form."""
    if isinstance(response, dict):
        return {**response, "routed_experts": None}
    if not any(getattr(choice, "routed_experts", None) is not None for choice in response.choices):
        return response
    choices = [choice.model_copy(update={"routed_experts": None}) for choice in response.choices]
    return response.model_copy(update={"choices": choices})


def _checked_payload(sent: Sent, tokens: Any, start: int | None, layout: MoeLayout | None) -> dict[str, Any]:
    if start == _SGLANG_LAST_PROMPT_TOKEN:
        start = len(tokens.prompt_ids) - 1
    aligned = sent.align(len(tokens.prompt_ids), len(tokens.completion_ids), start, layout)
    routing = aligned.routing
    match sent:
        case Sent(None, {"data": text, "shape": [rows, *_]}) if rows == len(routing) - routing.padding:
            # The text holds just these rows, so it need not be encoded again.
            shape = [rows, *routing.shape[1:]]
            return {"data": as_view(text), "shape": shape, "start": routing.start, "dtype": aligned.dtype}
    return to_prime(routing, layout)


async def _parse_response_tokens(original: Function, response: Any, max_seq_len: int | None = None) -> Any:
    tokens = await original(response, max_seq_len)
    if tokens is not None and max_seq_len is not None and tokens["is_truncated"] and tokens["routed_experts"]:
        tokens["routed_experts"] = await asyncio.to_thread(cut, tokens["routed_experts"], max_seq_len)
    return tokens
