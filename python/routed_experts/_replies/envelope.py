"""Recognises a reply, a chunk or a server's error, and finds the list of choices."""

from collections.abc import Sequence
from typing import Any

from .._payloads.fields import NO_FIELDS, Fields, fields_of
from .._values.errors import FormatError
from . import places
from .places import BATCH_BODY, BATCH_RESPONSE, CHOICE_LISTS, PARTS, PAYLOAD, ROUTING_KEYS, look_up

# A reply without a list of choices has at least one of these.
_REPLY_KEYS = frozenset(
    (*ROUTING_KEYS, *PARTS, "prompt_ids", "completion_ids", "prompt_token_ids", "token_ids", "output_ids", "usage")
)
_CHOICE_KEYS = _REPLY_KEYS | {"index", "text", "finish_reason"}
_LONGEST_QUOTE = 400


def split_reply(response: Any) -> tuple[Fields, Sequence[Any] | None, str]:
    """The reply's own fields, its list of choices if it has one, and that list's key."""
    if type(response) is dict:
        reply: Fields = response
    elif isinstance(response, list):
        _check_list_of_choices(response)
        return NO_FIELDS, response, ""
    else:
        reply = _fields_of_reply(response)
    for key in CHOICE_LISTS:
        choices = reply.get(key)
        if choices is None:
            continue
        if reply.get("error") or reply.get("object") == "error" or not isinstance(choices, (list, tuple)):
            raise_for_server_error(reply)
            got = type(choices).__name__
            raise FormatError(f"{key}: expected a list, got {got}", field=key, expected="list", got=got)
        return reply, choices, key
    raise_for_server_error(reply)
    if places.OUTPUT_ITEMS in reply and (items := _sampled_items(reply)):
        return reply, items, places.OUTPUT_ITEMS
    if not _REPLY_KEYS.isdisjoint(reply):
        return reply, None, ""
    if "custom_id" in reply and BATCH_RESPONSE in reply:
        return split_reply(_batch_body(reply))
    raise _not_a_reply(response, reply)


def is_reply_object(value: Any) -> bool:
    """Whether `value` has the fields of a reply. Being iterable does not rule that out: some SDK objects are."""
    fields = fields_of(value)
    return fields is not None and (_has_choices(fields) or not _REPLY_KEYS.isdisjoint(fields))


def is_reply_or_error(value: Any) -> bool:
    """Whether the parsed data of an event is for `Stream.add`, and not something like a ping."""
    if isinstance(value, dict) and (value.get("error") or value.get("object") == "error" or "detail" in value):
        return True
    return is_reply_object(value)


def is_chunk(item: Any) -> bool:
    """Whether an item of a list is a stream's chunk or a reply, and not a choice as in SGLang's list."""
    fields = fields_of(item) or NO_FIELDS
    return _has_choices(fields) or "custom_id" in fields or is_unfinished(fields)


def is_unfinished(choice: Fields) -> bool:
    """Whether the choice has a null `finish_reason`, which means that a later chunk continues it."""
    status = choice if "finish_reason" in choice else meta_info_of(choice)
    return status.get("finish_reason", "") is None


def meta_info_of(choice: Fields) -> Fields:
    """SGLang's object of counts and status, which is empty for any other server."""
    return (fields_of(choice["meta_info"]) if "meta_info" in choice else None) or NO_FIELDS


def request_id(reply: Fields, choice: Fields) -> Any:
    return reply.get("id") or reply.get("request_id") or meta_info_of(choice).get("id")


def choice_fields(choice: Any, position: int) -> tuple[int, Fields]:
    """A choice's index and fields."""
    fields = choice
    if type(choice) is not dict:
        fields = None if isinstance(choice, BaseException) else fields_of(choice)
        if fields is None or _CHOICE_KEYS.isdisjoint(fields):
            field, got = f"choices[{position}]", type(choice).__name__
            raise FormatError(f"{field}: expected an object that is a choice, got {got}", field=field, got=got)
    index = fields.get("index")
    if index is None:
        return position, fields
    if type(index) is not int:
        field, got = f"choices[{position}].index", type(index).__name__
        raise FormatError(f"{field}: expected an integer, got {got}", field=field, expected="int", got=got)
    return index, fields


def raise_for_server_error(reply: Fields) -> None:
    error = reply.get("error")
    if not error:
        if reply.get("object") == "error":
            error = reply
        elif ("detail" in reply or isinstance(reply.get("message"), str)) and "choices" not in reply:
            error = reply.get("detail") or reply.get("message")
        if not error:
            return
    details = fields_of(error) or NO_FIELDS
    details = fields_of(details.get("error")) or details  # a batch's line wraps the whole error body
    message = str(details.get("message", error))
    raise FormatError(f"the server sent an error, not a reply: {message[:_LONGEST_QUOTE]}", field="error")


def _has_choices(fields: Fields) -> bool:
    return any(fields.get(key) is not None for key in CHOICE_LISTS) or bool(_sampled_items(fields))


def _sampled_items(reply: Fields) -> list[Any]:
    """A Responses API body has no choices. Each item of its output that has token ids or routing counts as one."""
    items, wanted = reply.get(places.OUTPUT_ITEMS), PAYLOAD + places.COMPLETION_IDS
    return [item for item in items if look_up(fields_of(item) or NO_FIELDS, wanted)] if isinstance(items, list) else []


def _fields_of_reply(response: Any) -> Fields:
    got = type(response).__name__
    if isinstance(response, BaseException):
        raise FormatError(f"expected a reply, got the exception {got}: {str(response)[:_LONGEST_QUOTE]}", got=got)
    fields = fields_of(response)
    if fields is None:
        raise _not_a_reply(response, NO_FIELDS)
    return fields


def _not_a_reply(response: Any, fields: Fields) -> FormatError:
    got = type(response).__name__
    if "status_code" in fields or ("status" in fields and "headers" in fields):
        return FormatError(f"expected a reply, got the HTTP response {got}", got=got, remedy="body")
    if isinstance(response, dict):
        return FormatError("expected a reply with choices, meta_info or routed_experts, got none of them", got=got)
    is_readable = hasattr(response, "read") or hasattr(response, "__next__") or hasattr(response, "__aiter__")
    return FormatError(
        f"expected a reply as bytes, text, parsed JSON or an SDK object, got {got}",
        got=got,
        remedy="read" if is_readable else None,
    )


def _batch_body(line: Fields) -> Any:
    """The reply in a line that `vllm run-batch` wrote."""
    response = fields_of(line[BATCH_RESPONSE]) or NO_FIELDS
    body, status = response.get(BATCH_BODY), response.get("status_code")
    if (fields := fields_of(body)) is not None:
        raise_for_server_error(fields)
    if fields is None or status not in (None, 200):
        raise FormatError(
            f"the batch's line holds no reply: its status_code is {status if type(status) is int else 'not given'}",
            field=f"{BATCH_RESPONSE}.{BATCH_BODY}",
        )
    return body


def _check_list_of_choices(items: list[Any]) -> None:
    """SGLang's /generate answers n > 1 with a list of choices. Any other list is not one reply."""
    for position, item in enumerate(items):
        fields = None if isinstance(item, BaseException) else fields_of(item)
        if fields is not None and is_chunk(fields):
            # Routing comes when a choice ends, so a choice that has it is whole whatever its finish_reason says.
            if not is_unfinished(fields) or look_up(fields, PAYLOAD) is None:
                raise FormatError(
                    "expected one reply, got a list of replies or of a stream's chunks", got="list", remedy="one_reply"
                )
        elif fields is None or (_CHOICE_KEYS.isdisjoint(fields) and not {"error", "detail"} & fields.keys()):
            got = type(item).__name__
            raise FormatError(
                f"expected a reply, got a list whose item {position} is a {got} and not a choice",
                field=f"[{position}]",
                got=got,
            )
