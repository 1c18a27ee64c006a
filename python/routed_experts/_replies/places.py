"""Where each server puts its routing, token ids and logprobs. A new spelling goes here and in `places.rs`."""

from typing import Any, TypeAlias

from .. import _core
from .._payloads.fields import Fields, fields_of

# The parser skips every key that the core's `places.rs` does not name. The lists that both need come from there.
_KEYS = _core.Source.places()
CHOICE_LISTS = _KEYS["choice_lists"]
PARTS = _KEYS["parts"]
BATCH_RESPONSE, BATCH_BODY = _KEYS["batch_path"]
(PROMPT_PAYLOAD,) = _KEYS["prompt_payload"]
(PER_TOKEN_PAYLOAD,) = _KEYS["per_token_payload"]
PAYLOAD_KEYS = _KEYS["payloads"]
(OUTPUT_ITEMS,) = _KEYS["output_items"]
(STORED_ROUTING,) = _KEYS["stored_routing"]
ROUTING_KEYS = (*PAYLOAD_KEYS, PROMPT_PAYLOAD, *_KEYS["copies"])
_LEADING_TO_ROUTING = frozenset((*ROUTING_KEYS, *CHOICE_LISTS, OUTPUT_ITEMS, *PARTS, BATCH_RESPONSE, BATCH_BODY))

Places: TypeAlias = tuple[tuple[str, "Places"], ...]
"""Keys to try, in order. With each come the places to try inside its object, or none if it holds the value itself."""

NamedValue: TypeAlias = tuple[str, Any]
"""A field's dotted name, and its value."""


def _keys(*keys: str) -> Places:
    return tuple((key, ()) for key in keys)


def _in_nvext(key: str) -> Places:
    return (("nvext", (("engine_data", _keys(key)), *_keys(key))), ("engine_data", _keys(key)))


def _payloads(depth: int) -> Places:
    return _keys(*PAYLOAD_KEYS) + tuple((part, _payloads(depth - 1)) for part in PARTS if depth)


PAYLOAD = _payloads(2)
# These may be in a choice, or at the top of a reply, where they apply to every choice.
DIRECT_PROMPT_IDS = _keys("prompt_token_ids", "prompt_ids")
# These lie in a nested object. At the top of a reply they describe one prompt, even if it has several.
NESTED_PROMPT_IDS: Places = (
    ("message", _keys("prompt_token_ids")),
    ("sglext", _keys("input_ids")),
    ("provider_specific_fields", _keys("prompt_token_ids")),
    *_in_nvext("prompt_token_ids"),
)
PROMPT_IDS = DIRECT_PROMPT_IDS + NESTED_PROMPT_IDS
# In a stream, these hold only the tokens that are new in their chunk.
NEW_COMPLETION_IDS: Places = (
    *_keys("token_ids", "response_token_ids", "generation_token_ids"),
    ("nvext", _keys("completion_token_ids")),
    ("provider_specific_fields", _keys("token_ids", "response_token_ids")),
)
# These hold the whole completion, in a stream too.
WHOLE_COMPLETION_IDS: Places = (
    *_keys("completion_ids"),
    ("message", _keys("generation_token_ids")),
    ("nvext", (("engine_data", _keys("completion_token_ids")),)),
    ("engine_data", _keys("completion_token_ids")),
)
COMPLETION_IDS = NEW_COMPLETION_IDS + WHOLE_COMPLETION_IDS
# These lie at the top of a reply, so they can be used only if it has one choice.
SOLE_COMPLETION_IDS = _in_nvext("completion_token_ids")
SGLANG_LOGPROBS = "meta_info.output_token_logprobs"
LOGPROBS: Places = (
    *_keys("compact_logprobs", "completion_logprobs"),
    ("meta_info", _keys("output_token_logprobs")),
    *_keys("logprobs", "log_probs", "generation_log_probs"),
    ("message", _keys("generation_log_probs")),
)


def look_up(holder: Fields, places: Places) -> NamedValue | None:
    """The name and the value of the first of `places` that `holder` has, and that is not None."""
    for key, inner_places in places:
        if key not in holder or (value := holder[key]) is None:
            continue
        if not inner_places:
            return key, value
        if (inner := fields_of(value)) is not None and (found := look_up(inner, inner_places)):
            return f"{key}.{found[0]}", found[1]
    return None


def without_routing(value: Any) -> Any:
    """A copy of a parsed reply with None in place of its routing. What holds no routing is shared, not copied."""
    if isinstance(value, (list, tuple)):
        return list(map(without_routing, value))
    if type(value) is not dict and callable(dump := getattr(value, "model_dump", None)):
        value = dump(exclude_unset=True, warnings=False)
    if (fields := fields_of(value)) is None:
        return value
    copy = dict(fields)
    for key in _LEADING_TO_ROUTING.intersection(copy):
        copy[key] = None if key in ROUTING_KEYS else without_routing(copy[key])
    return copy


def record_of(parsed: Any) -> Any:
    """What is kept for `Reply.json`. An object is kept as it is: to copy it is slow, and would run its properties."""
    return without_routing(parsed) if isinstance(parsed, (dict, list)) else parsed
