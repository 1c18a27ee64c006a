"""The hook on the function with which `renderers` parses a reply's bytes.

The original searches for literal bytes, and so misses routing in another field or with JSON escapes. The hook takes the
routing out and gives the original the rest, so the original still does its other work, as on `compact_logprobs`.
"""

import inspect
import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from routed_experts import loads

from .._replies.places import without_routing
from ._hooks import Function, Hook
from ._routing import SentRouting

_TEST_REPLY = json.dumps(
    {
        "request_id": "probe",
        "prompt_token_ids": [1, 2],
        "choices": [
            {
                "index": 0,
                "finish_reason": "stop",
                "token_ids": [3, 4],
                "logprobs": {"content": [{"token": f"token_id:{token}", "logprob": -0.5} for token in (3, 4)]},
            }
        ],
    }
).encode()


def hook() -> Hook:
    """Token ids and logprobs are long, so the original gets to parse them again only if it would change them."""
    slow = Hook("renderers.client", "parse_generate_response", partial(_parse, False), positional=1)
    with suppress(Exception):  # `why_it_fails` reports it
        original = inspect.unwrap(slow.function())
        if original(_TEST_REPLY) == _parse(True, original, _TEST_REPLY):
            return replace(slow, wrapper=partial(_parse, True))
    return slow


def why_it_fails(hook: Hook) -> str | None:
    """None if the hook, around the original, parses a small reply rightly."""
    try:
        tokens = list(hook.wrapper(inspect.unwrap(hook.function()), _TEST_REPLY)["choices"][0]["token_ids"])
    except Exception as error:
        return f"cannot wrap {hook}: expected it to parse a reply, got {error!r}"
    return None if tokens == [3, 4] else f"cannot wrap {hook}: expected the token ids [3, 4], got {tokens}"


def _parse(withhold_lists: bool, original: Function, raw: bytes, *args: Any, **kwargs: Any) -> Any:
    reply = loads(raw)
    match reply:
        case {"choices": [dict(first), *others]} if all(isinstance(choice, dict) for choice in others):
            sent = SentRouting.find(reply, first.get("index"))
            _name_logprob_tokens(first)
            rest = without_routing(reply)
            pairs = zip((reply, first, *others), (rest, *rest["choices"]), strict=True)
            withheld = [_withhold(whole, copy, withhold_lists) for whole, copy in pairs]
            # The original searches for literal bytes, so it needs JSON without spaces.
            reply = original(json.dumps(rest, separators=(",", ":")).encode(), *args, **kwargs)
            for parsed, fields in zip((reply, *reply["choices"]), withheld, strict=False):
                parsed.update(fields)
            if sent is not None:  # `generate` passes on only this key
                reply["choices"][0]["routed_experts"] = sent.payload if sent.prompt is None else sent.as_fields()
    return reply


def _withhold(whole: dict[str, Any], copy: dict[str, Any], lists: bool) -> dict[str, Any]:
    """Deletes the fields that held routing from `copy`, and with `lists` the long ones too. Returns them whole."""
    withheld = {}
    for key, field in whole.items():
        is_long = key == "logprobs" or isinstance(field, list)
        if key != "choices" and ((lists and is_long) or (copy[key] is not field and copy[key] != field)):
            withheld[key] = field
            del copy[key]
    return withheld


def _name_logprob_tokens(choice: dict[str, Any]) -> None:
    """Rewrites the `{"token_id": N}` of newer vLLMs as `{"token": "token_id:N"}`, which renderers expects."""
    match choice:
        case {"logprobs": {"content": list(entries)}}:
            for entry in entries:
                if type(entry) is dict and entry.get("token") is None and type(entry.get("token_id")) is int:
                    entry["token"] = f"token_id:{entry['token_id']}"
