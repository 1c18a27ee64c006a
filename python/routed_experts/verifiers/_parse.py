"""The adapter for the function with which `renderers` parses a reply's bytes.

The original finds routing by matching bytes, which misses other places and escaped text. So routing is taken out here,
and the original gets the rest of the reply: whatever else it does, as for `compact_logprobs`, it goes on doing.
"""

import inspect
import json
from dataclasses import replace
from functools import partial
from typing import Any

from routed_experts import loads, read

from ._hooks import Function, Hook
from ._raw import PROMPT_KEY, RawRouting

_PROBE = json.dumps(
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
    """Token ids and logprobs are long. They are not parsed a second time, unless the original changes them."""
    plain = Hook("renderers.client", "parse_generate_response", partial(_parse, False), 1)
    if plain.misfit() is None and _leaves_lists_alone(inspect.unwrap(plain.function())):
        return replace(plain, wrapper=partial(_parse, True))
    return plain


def misbehaviour(hook: Hook) -> str | None:
    """Why the function is not the parser that the wrapper takes it for, if it is not."""
    try:
        tokens = list(hook.wrapper(inspect.unwrap(hook.function()), _PROBE)["choices"][0]["token_ids"])
    except Exception as error:
        return f"cannot wrap {hook}: expected it to parse a reply, got {error!r}"
    return None if tokens == [3, 4] else f"cannot wrap {hook}: expected the token ids [3, 4], got {tokens}"


def _leaves_lists_alone(original: Function) -> bool:
    try:
        return bool(original(_PROBE) == _parse(True, original, _PROBE))
    except Exception:
        return False


def _parse(spare_lists: bool, original: Function, raw: bytes, *args: Any, **kwargs: Any) -> Any:
    reply = loads(raw)
    match reply:
        case {"choices": [dict(first), *others]} if all(isinstance(choice, dict) for choice in others):
            sent = RawRouting.find(reply, first.get("index"))
            _name_logprob_tokens(first)
            rest = read(reply).json()
            holders = zip((reply, first, *others), (rest, *rest["choices"]), strict=True)
            taken = [_take_out(holder, without_routing, spare_lists) for holder, without_routing in holders]
            # Compact, as the original expects.
            reply = original(json.dumps(rest, separators=(",", ":")).encode(), *args, **kwargs)
            for holder, members in zip((reply, *reply["choices"]), taken, strict=False):
                holder.update(members)
            if sent is not None:  # under the one key that `generate` passes on
                parts = {PROMPT_KEY: sent.prompt, "routed_experts": sent.payload}
                reply["choices"][0]["routed_experts"] = sent.payload if sent.prompt is None else parts
    return reply


def _take_out(holder: dict[str, Any], rest: dict[str, Any], spare_lists: bool) -> dict[str, Any]:
    """Removes from `rest` the members of `holder` that had routing, and with `spare_lists` the long ones too."""
    taken = {
        key: member
        for key, member in holder.items()
        if key != "choices"
        and ((spare_lists and (key == "logprobs" or isinstance(member, list))) or _differs(rest[key], member))
    }
    for key in taken:
        del rest[key]
    return taken


def _differs(left: Any, right: Any) -> bool:
    return left is not right and left != right


def _name_logprob_tokens(choice: dict[str, Any]) -> None:
    """vLLM 0.35 sends a `token_id`. Spelled the older way, it is still compared with the sampled token."""
    match choice:
        case {"logprobs": {"content": list(entries)}}:
            for entry in entries:
                if type(entry) is dict and entry.get("token") is None and type(entry.get("token_id")) is int:
                    entry["token"] = f"token_id:{entry['token_id']}"
