"""Where a reply holds its routing and its token ids."""

from typing import Any, TypeAlias

from .. import _core
from .._model.fields import Fields, fields_of
from .._model.payload import Payload

# The JSON parser needs the places of routing too, so the core has the one list of them.
_PLACES = _core.Source.places()
CHOICE_LISTS = _PLACES["choice_lists"]
PARTS = _PLACES["parts"]
BATCH_RESPONSE, BATCH_BODY = _PLACES["batch_path"]
PAYLOADS = _PLACES["payloads"]
(PROMPT_PAYLOAD,) = _PLACES["prompt_payload"]
(PER_TOKEN_PAYLOAD,) = _PLACES["per_token_payload"]
ALL_PAYLOADS = (*PAYLOADS, PROMPT_PAYLOAD, *_PLACES["copies"])

TokenIds: TypeAlias = Any
"""A list, a tuple or a flat array of token ids, or a `range` if the parser only counted them."""

IdPlaces: TypeAlias = tuple[tuple[str, "IdPlaces"], ...]
"""Keys in the order of trust. Each holds token ids, or an object with the places that follow the key."""


def _keys(*keys: str) -> IdPlaces:
    return tuple((key, ()) for key in keys)


def _in_nvext(key: str) -> IdPlaces:
    return (("nvext", (("engine_data", _keys(key)), *_keys(key))), ("engine_data", _keys(key)))


# In a choice, or at the top of a reply, where they hold for every choice.
OWN_PROMPT_IDS = _keys("prompt_token_ids", "prompt_ids")
PART_PROMPT_IDS: IdPlaces = (
    ("message", _keys("prompt_token_ids")),
    ("sglext", _keys("input_ids")),
    ("provider_specific_fields", _keys("prompt_token_ids")),
    *_in_nvext("prompt_token_ids"),
)
PROMPT_IDS = OWN_PROMPT_IDS + PART_PROMPT_IDS
# In a stream, these hold only the tokens that are new in their chunk.
NEW_COMPLETION_IDS: IdPlaces = (
    *_keys("token_ids", "response_token_ids", "generation_token_ids"),
    ("nvext", _keys("completion_token_ids")),
    ("provider_specific_fields", _keys("token_ids", "response_token_ids")),
)
# These hold the whole completion, in a stream too.
WHOLE_COMPLETION_IDS: IdPlaces = (
    *_keys("completion_ids"),
    ("message", _keys("generation_token_ids")),
    ("nvext", (("engine_data", _keys("completion_token_ids")),)),
    ("engine_data", _keys("completion_token_ids")),
)
COMPLETION_IDS = NEW_COMPLETION_IDS + WHOLE_COMPLETION_IDS
# At the top of a reply, where they describe a choice only if it is the only one.
SOLE_COMPLETION_IDS = _in_nvext("completion_token_ids")


def find_ids(holder: Fields, places: IdPlaces) -> tuple[str, TokenIds] | None:
    """The field and value of the first of `places` that `holder` fills."""
    for key, inner_places in places:
        if (value := holder.get(key)) is None:
            continue
        if not inner_places:
            return key, value
        if (inner := fields_of(value)) is not None and (found := find_ids(inner, inner_places)):
            return f"{key}.{found[0]}", found[1]
    return None


def find_payload(holder: Fields, depth: int = 2) -> tuple[str, Payload] | None:
    """The field and value of the routing in `holder`, or in a part of it such as `nvext.engine_data`."""
    for key in PAYLOADS:
        if (payload := holder.get(key)) is not None:
            return key, payload
    for key in PARTS if depth else ():
        part = holder.get(key)
        if part is not None and (part := fields_of(part)) is not None and (found := find_payload(part, depth - 1)):
            return f"{key}.{found[0]}", found[1]
    return None


def has_per_token_payload(choice: Fields) -> bool:
    """Whether the choice's logprobs hold routing, as Fireworks sends it."""
    logprobs = fields_of(choice.get("logprobs"))
    if logprobs is None:
        return False
    entries = logprobs.get("content")
    holders = [logprobs, *map(fields_of, entries)] if isinstance(entries, (list, tuple)) else [logprobs]
    return any(holder is not None and holder.get(PER_TOKEN_PAYLOAD) is not None for holder in holders)


def without_routing(value: Any) -> Any:
    """A copy of a parsed reply with None in place of its routing. What holds no routing is shared, not copied."""
    if isinstance(value, (list, tuple)):
        return [without_routing(item) for item in value]
    if callable(dump := getattr(value, "model_dump", None)):
        value = dump(exclude_unset=True, warnings=False)
    fields = fields_of(value)
    if fields is None:
        return value
    copy = {key: None if key in ALL_PAYLOADS else fields[key] for key in fields}
    for key in (*CHOICE_LISTS, *PARTS, BATCH_RESPONSE, BATCH_BODY):
        if key in copy:
            copy[key] = without_routing(copy[key])
    return copy
