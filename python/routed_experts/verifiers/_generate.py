"""The adapter for `renderers.client`, through which the v1 client and the legacy renderer client call the server.

It only brings routing and the requested start into the result of `generate`. Rows are counted on verifiers'
side, because other callers of `generate` rely on getting what the server sent.
"""

from typing import Any

from .._replies.body import loads
from .._replies.choice import Choice, choice_fields
from ._hooks import Function, Hook

START_KEY = "routed_experts_prompt_start"

_GENERATE_KEYWORDS = (
    "client, renderer, messages, model, prompt_ids, multi_modal_data, prompt_attribution, tools, sampling_params, "
    "cache_salt, priority, extra_headers, max_prompt_len"
)


def hooks() -> list[Hook]:
    signatures = (f"async (*, {_GENERATE_KEYWORDS})", f"async (*, {_GENERATE_KEYWORDS}, process_multimodal)")
    return [
        Hook("renderers.client", "parse_generate_response", ("(raw)",), _parse_generate_response),
        Hook("renderers.client", "generate", signatures, _generate),
    ]


def _parse_generate_response(_original: Function, raw: bytes) -> Any:
    """The original finds routing by matching bytes, which fails on other places and on escaped text."""
    reply = loads(raw)
    match reply:
        case {"choices": [dict(choice), *_]}:
            _gather_routing(reply, choice)
            _name_logprob_tokens(choice)
            match choice:
                case {"kept_tokens": {"ids": str(ids)} as kept}:  # renderers 0.1.10 hands these out as a view too
                    kept["ids"] = memoryview(ids.encode())
    return reply


def _gather_routing(reply: dict[str, Any], choice: dict[str, Any]) -> None:
    """Moves it under the one key that `generate` passes on."""
    found = Choice(reply, choice_fields(choice, 0)[0])
    prompt, (_, payload) = found.prompt_payload(), found.payload()
    if prompt is not None:
        choice["routed_experts"] = {"prompt_routed_experts": prompt, "routed_experts": payload}
    elif payload is not None:
        choice["routed_experts"] = payload


def _name_logprob_tokens(choice: dict[str, Any]) -> None:
    """vLLM 0.35 sends a `token_id`. Spelled the older way, it is still compared with the sampled token."""
    match choice:
        case {"logprobs": {"content": list(entries)}}:
            for entry in entries:
                if type(entry) is dict and entry.get("token") is None and type(entry.get("token_id")) is int:
                    entry["token"] = f"token_id:{entry['token_id']}"


async def _generate(original: Function, **request: Any) -> Any:
    start = (request.get("sampling_params") or {}).get(START_KEY)
    result = await original(**request)
    match result.get("routed_experts"):
        case None:
            return result
        case {"prompt_routed_experts": _} as parts:
            result.update(parts)
    result[START_KEY] = start
    return result
