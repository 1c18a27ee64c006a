"""Finds what a parsed reply says about each of its choices. Every way of reading goes through here, once."""

from array import array
from collections.abc import Sequence, Sized
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .._core import TokenIds
from .._payloads.fields import NO_FIELDS, Fields, fields_of
from .._payloads.sources import Payload
from .._values.errors import FormatError, MissingRoutingError, RoutingError
from .._values.token_ids import token_id_bytes
from . import places
from .envelope import choice_fields, meta_info_of, raise_for_server_error, split_reply
from .places import NamedValue, look_up

Count: TypeAlias = int | FormatError | None
"""A number of tokens that a reply states. A damaged one is an error only if the caller does not supply it."""


@dataclass(slots=True)
class Choice:
    """What a reply, whole or streamed, says about one choice. Nothing here has been checked against the rest yet."""

    number: int
    """The choice's `index`."""
    field: str
    """The name of `payload`, such as "choices[0].routed_experts"."""
    payload: Payload | None
    """The whole routing, or the completion part of the split form."""
    prompt_payload: Payload | None
    prompt_ids: NamedValue | None
    completion_ids: NamedValue | None
    prompt_len: Count
    completion_len: Count
    may_sum_prompts: bool
    """Whether `prompt_len` is a `usage` that may sum the prompts of a batch."""
    logprobs: Sequence[NamedValue]
    """One piece from a whole reply, or one from each chunk."""
    state: Literal["finished", "aborted", "cut off", "not streamed"]
    """How the choice ended, which explains why it may have no routing."""
    refusal: RoutingError | None
    """The error to raise if routing exists, but belongs to another choice or is not in the reply itself."""
    is_whole_reply: bool
    """Whether the reply has no list of choices, and is itself this one."""
    chunks: tuple[int, int] | None = None
    """If several chunks of a stream had routing: how many, and the start of the first one's."""
    if_incremental: "Choice | None" = None
    """Set if a stream's chunks look cumulative, but could each hold new tokens: the choice as it would be then."""

    @property
    def own_prompt_len(self) -> int | None:
        """`prompt_len`, if it is sound and is known to be this choice's alone."""
        return self.prompt_len if isinstance(self.prompt_len, int) and not self.may_sum_prompts else None


Choices: TypeAlias = dict[int, Choice | RoutingError]
"""By index. A faulty choice is held as its error, so that the others can still be read."""


def find_choices(response: Any, only: int | None = None, first_streamed: int = 0) -> Choices:
    """Every choice, or `only` one. A reply without a list of choices is itself the only choice."""
    reply, listed, key = split_reply(response)
    if listed is None:
        index = choice_fields(reply, 0)[0]
        return {index: _describe(reply, reply, index, "", True, first_streamed)}
    choices: Choices = {}
    for position, item in enumerate(listed):
        index, fields = choice_fields(item, position)
        if only is not None and index != only:
            continue
        try:
            if index in choices:
                raise FormatError(f"choices: expected one choice with index {index}, got several", field="choices")
            if not key:  # in SGLang's list, each choice can fail on its own
                raise_for_server_error(fields)
            is_alone = index == 0 and len(listed) == 1
            choices[index] = _describe(reply, fields, index, f"{key}[{position}].", is_alone, first_streamed)
        except FormatError as error:
            choices[index] = copy(error)  # without its traceback, which would keep the body alive
    return choices


def pick(choices: Choices, index: int) -> Choice:
    choice = choices.get(index)
    if choice is None and index == 0 and len(choices) == 1:
        # One item of SGLang's list, read by itself, keeps the index that it had there.
        (sole,) = choices.values()
        choice = sole if isinstance(sole, Choice) and sole.is_whole_reply else None
    if type(choice) is Choice:
        return choice
    if isinstance(choice, RoutingError):
        raise copy(choice)
    raise FormatError(f"choices: expected a choice with index {index!r}, got none", field="choices", expected=index)


def _describe(reply: Fields, fields: Fields, index: int, name: str, is_alone: bool, first_streamed: int) -> Choice:
    """`name` is what the names of the choice's fields begin with, such as "choices[0]."."""
    top_level = NO_FIELDS if reply is fields else reply
    meta_info = meta_info_of(fields)
    # Only /v1/completions takes a batch of prompts. vLLM's generate route can send `text` too, with `output_mode`.
    may_be_batch = not is_alone and (
        reply.get("object") == "text_completion" or ("text" in fields and "output_mode" not in reply)
    )

    refusal = None
    if found := look_up(fields, places.PAYLOAD):
        field, payload = name + found[0], found[1]
    elif found := look_up(top_level, places.PAYLOAD):
        field, payload = found
        refusal = _error_unless_owner(field, index, is_alone, first_streamed)
    else:
        field, payload = name + places.PAYLOAD_KEYS[0], None
        if fields.get(places.STORED_ROUTING):
            refusal = _stored_elsewhere(name + places.STORED_ROUTING)
    if (prompt_payload := fields.get(places.PROMPT_PAYLOAD)) is None:
        prompt_payload = top_level.get(places.PROMPT_PAYLOAD)
    # SGLang leaves an empty text in place of the routing of a request that it gave up.
    is_aborted = _is_aborted(fields, meta_info)
    if refusal or (is_aborted and isinstance(payload, Sized) and not len(payload)):
        payload = None

    prompt_ids = look_up(fields, places.DIRECT_PROMPT_IDS) or look_up(top_level, places.DIRECT_PROMPT_IDS)
    prompt_ids = prompt_ids or look_up(fields, places.NESTED_PROMPT_IDS)
    if prompt_ids is None and top_level and not may_be_batch:  # a part such as nvext describes one prompt
        prompt_ids = look_up(top_level, places.NESTED_PROMPT_IDS)
    prompt_len = count_ids(prompt_ids) if prompt_ids else _stated_count(meta_info, "meta_info", "prompt_tokens")
    may_sum_prompts = prompt_len is None and may_be_batch
    if prompt_len is None:
        prompt_len = _stated_count(fields_of(reply.get("usage")), "usage", "prompt_tokens")

    completion_ids, completion_len = _completion(top_level, fields, meta_info, index, is_alone)
    if completion_len is None and is_alone:
        completion_len = _stated_count(fields_of(reply.get("usage")), "usage", "completion_tokens")

    logprobs = look_up(fields, places.LOGPROBS)
    return Choice(
        index,
        field,
        payload,
        prompt_payload,
        prompt_ids,
        completion_ids,
        prompt_len,
        completion_len,
        may_sum_prompts,
        (logprobs,) if logprobs else (),
        "aborted" if is_aborted else "finished",
        refusal,
        reply is fields,
    )


def _error_unless_owner(field: str, index: int, is_alone: bool, first_streamed: int) -> RoutingError | None:
    """Routing at the top of a reply belongs to one choice: on SGLang the first, and elsewhere we cannot tell."""
    if not field.startswith("sglext."):
        if is_alone:
            return None
        return MissingRoutingError(
            f"{field} holds the routing of one of several choices, and the reply does not say which. "
            "Request n = 1, or stream the reply, so that each choice's last chunk has its own",
            field=field,
        )
    if index == first_streamed:
        return None
    return MissingRoutingError(
        f"{field} holds the routing of choice {first_streamed} only, not of choice {index}. "
        "For one array per choice from SGLang, set return_meta_info on a chat request, or use /generate",
        field=field,
        expected=index,
        got=first_streamed,
    )


def _stored_elsewhere(field: str) -> FormatError:
    return FormatError(
        f"{field}: expected routing, got the keys of objects in a store, where vLLM has put it. Fetch the rows from "
        "the store and pass them to Sample, or start the server without its object store",
        field=field,
    )


def _is_aborted(fields: Fields, meta_info: Fields) -> bool:
    reason = fields.get("finish_reason") or meta_info.get("finish_reason")
    if reason is not None and type(reason) is not str:
        reason = (fields_of(reason) or NO_FIELDS).get("type")
    never_ran = meta_info.get("completion_tokens") == 0 and meta_info.get("prompt_tokens") is None
    return reason == "abort" or never_ran


def _completion(
    top_level: Fields, fields: Fields, meta_info: Fields, index: int, is_alone: bool
) -> tuple[NamedValue | None, Count]:
    """The ids that the choice sampled, if the reply holds all of them, and their number."""
    found = look_up(fields, places.COMPLETION_IDS)
    if found is None and top_level:
        per_choice = (fields_of(top_level.get("sglext")) or NO_FIELDS).get("output_ids")
        if per_choice is not None:
            if not isinstance(per_choice, (list, tuple)) or not 0 <= index < len(per_choice):
                field = "sglext.output_ids"
                return None, FormatError(f"{field}: expected a list of token ids for choice {index}", field=field)
            found = f"sglext.output_ids[{index}]", per_choice[index]
        elif is_alone:
            found = look_up(top_level, places.SOLE_COMPLETION_IDS)
    if found:
        return found, count_ids(found)
    # SGLang's `output_ids` may be only the newest tokens, so its count is trusted before them.
    stated = _stated_count(meta_info, "meta_info", "completion_tokens")
    if (ids := fields.get("output_ids")) is None:
        return None, stated
    count = count_ids(found := ("output_ids", ids))
    return (found, count) if stated is None or stated == count else (None, stated)


def count_ids(found: NamedValue) -> int | FormatError:
    field, ids = found
    if type(ids) is TokenIds or isinstance(ids, (range, array)) or getattr(ids, "ndim", None) == 1:
        return len(ids)
    if isinstance(ids, (list, tuple)) and not (ids and isinstance(ids[0], (list, tuple, TokenIds))):
        return len(ids)
    got = type(ids).__name__
    return FormatError(f"{field}: expected a flat list of token ids, got {got}", field=field, got=got)


def id_bytes(found: NamedValue | None) -> bytes | None:
    """Token ids as int32."""
    if found is None:
        return None
    field, ids = found
    return ids.data if type(ids) is TokenIds else token_id_bytes(ids, field)


def _stated_count(group: Fields | None, group_name: str, key: str) -> Count:
    count = None if group is None else group.get(key)
    if count is None or (type(count) is int and count >= 0):
        return count
    field, got = f"{group_name}.{key}", count if type(count) is int else type(count).__name__
    return FormatError(f"{field}: expected a token count, got {got}", field=field, got=got)
