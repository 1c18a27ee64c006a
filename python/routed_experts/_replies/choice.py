"""Finds one choice's routing and token counts in a parsed reply."""

from collections.abc import Sequence
from typing import Any

from .._model.errors import FormatError, MissingRoutingError
from .._model.fields import Fields, fields_of
from .._model.payload import Payload

_NOTHING: Fields = {}
_REPLY_KEYS = {
    *("routed_experts", "prompt_routed_experts", "completion_routed_experts"),
    *("prompt_ids", "completion_ids", "prompt_token_ids", "token_ids", "output_ids"),
    *("meta_info", "sglext", "nvext", "message", "usage"),
}
_LONGEST_QUOTE = 400


class Choice:
    """One choice of a reply. A reply without a list of choices is its own only choice."""

    __slots__ = ("fields", "index", "is_alone", "name", "reply")

    def __init__(self, response: Any, index: int) -> None:
        self.index = index
        self.reply, choices, key = split_reply(response)
        if choices is None:
            self.name, self.is_alone = "", True
            self.fields = _pick([self.reply], index)[1] if index else self.reply
        else:
            position, self.fields = _pick(choices, index)
            self.name, self.is_alone = f"{key}[{position}].", len(choices) == 1 and index == 0
            if not key:
                raise_for_server_error(self.fields)

    def prompt_payload(self) -> Payload | None:
        payload = self.fields.get("prompt_routed_experts")
        return self.reply.get("prompt_routed_experts") if payload is None else payload

    def payload(self) -> tuple[str, Payload | None]:
        """The field and value of the whole routing, or of its completion part."""
        for key in ("routed_experts", "completion_routed_experts"):
            if (payload := self.fields.get(key)) is not None:
                return self.name + key, payload
        if found := _nested_payload(self.fields):
            return self.name + found[0], found[1]
        if self.reply is not self.fields and (found := find_payload(self.reply)):
            if self.index != 0:
                raise_for_shared_payload(found[0], owner=0, wanted=self.index)
            return found
        return self.name + "routed_experts", None

    def prompt_len(self) -> int | None:
        count = _id_count(self.fields, ("prompt_token_ids", "prompt_ids"))
        if count is None:
            count = _id_count(self.reply, ("prompt_token_ids",))
        if count is None:
            count = _stated(self.fields, "meta_info", "prompt_tokens")
        if count is None and not self.may_be_batched():
            count = self.usage_prompt_len()
        return count

    def usage_prompt_len(self) -> int | None:
        return _stated(self.reply, "usage", "prompt_tokens")

    def may_be_batched(self) -> bool:
        """Whether the choices may have several prompts, which `usage` would sum. Only completions can."""
        return not self.is_alone and (self.reply.get("object") == "text_completion" or "text" in self.fields)

    def completion_len(self) -> int | None:
        count = _id_count(self.fields, ("token_ids", "response_token_ids", "completion_ids"))
        if count is None:
            count = _stated(self.fields, "meta_info", "completion_tokens")
        if count is None:
            count = _id_count(self.fields, ("output_ids",))
        if count is None and self.is_alone:
            count = _stated(self.reply, "usage", "completion_tokens")
        return count


def split_reply(response: Any) -> tuple[Fields, Sequence[Any] | None, str]:
    """The reply's own fields, its list of choices if it has one, and that list's key."""
    if isinstance(response, list):  # SGLang's /generate with n > 1
        return _NOTHING, response, ""
    reply = fields_of(response)
    if reply is None:
        raise FormatError(
            f"expected a reply as bytes, text, parsed JSON or an SDK object, got {type(response).__name__}"
        )
    raise_for_server_error(reply)
    for key in ("choices", "outputs"):  # "outputs" is vLLM's in-process RequestOutput
        choices = reply.get(key)
        if isinstance(choices, (list, tuple)):
            return reply, choices, key
        if choices is not None:
            raise FormatError(f"{key}: expected a list, got {type(choices).__name__}")
    if reply and _REPLY_KEYS.isdisjoint(reply):
        hint = ". Pass the HTTP response's body, not the response" if "status_code" in reply else ""
        raise FormatError(f"expected a reply with choices, meta_info or routed_experts, got none of them{hint}")
    return reply, None, ""


def choice_fields(choice: Any, position: int) -> tuple[int, Fields]:
    """A choice's index and fields."""
    fields = fields_of(choice)
    if fields is None:
        raise FormatError(f"choices[{position}]: expected an object, got {type(choice).__name__}")
    index = fields.get("index")
    if index is not None and type(index) is not int:
        raise FormatError(f"choices[{position}].index: expected an integer, got {type(index).__name__}")
    return position if index is None else index, fields


def raise_for_server_error(reply: Fields) -> None:
    error = reply.get("error")
    if not error:
        if reply.get("object") == "error":
            error = reply
        elif ("detail" in reply or isinstance(reply.get("message"), str)) and "choices" not in reply:
            error = reply.get("detail") or reply.get("message")
        if not error:
            return
    details = fields_of(error)
    message = str(error if details is None else details.get("message", error))
    raise FormatError(f"the server sent an error, not a reply: {message[:_LONGEST_QUOTE]}")


def raise_for_shared_payload(field: str, *, owner: int, wanted: int) -> None:
    raise MissingRoutingError(
        f"{field} holds the routing of choice {owner} only, not of choice {wanted}. "
        "For one array per choice from SGLang, set return_meta_info on a chat request, or use /generate"
    )


def _pick(choices: Sequence[Any], wanted: int) -> tuple[int, Fields]:
    found = None
    for position, choice in enumerate(choices):
        index, fields = choice_fields(choice, position)
        if index == wanted:
            if found is not None:
                raise FormatError(f"choices: expected one choice with index {wanted}, got several")
            found = position, fields
    if found is None:
        raise FormatError(
            f"choices: expected a choice with index {wanted!r}, got none among the reply's {len(choices)}"
        )
    return found


def find_payload(holder: Fields) -> tuple[str, Payload] | None:
    """The field and value of the routing in `holder` or in a part of it."""
    payload = holder.get("routed_experts")
    return _nested_payload(holder) if payload is None else ("routed_experts", payload)


def _nested_payload(holder: Fields) -> tuple[str, Payload] | None:
    for key in ("meta_info", "sglext", "message", "nvext", "engine_data"):
        inner = holder.get(key)
        if inner is None or (inner := fields_of(inner)) is None:
            continue
        if (payload := inner.get("routed_experts")) is not None:
            return f"{key}.routed_experts", payload
        if key == "nvext" and (found := _nested_payload({"engine_data": inner.get("engine_data")})):
            return f"nvext.{found[0]}", found[1]
    return None


def _id_count(holder: Fields, keys: tuple[str, ...]) -> int | None:
    for key in keys:
        if (ids := holder.get(key)) is not None:
            return count_ids(ids, key)
    return None


def count_ids(ids: Any, key: str) -> int:
    if not isinstance(ids, (list, range, tuple)) and getattr(ids, "ndim", None) != 1:
        raise FormatError(f"{key}: expected a list of token ids, got {type(ids).__name__}")
    return len(ids)


def _stated(holder: Fields, group: str, key: str) -> int | None:
    count = (fields_of(holder.get(group)) or _NOTHING).get(key)
    if count is not None and (type(count) is not int or count < 0):
        raise FormatError(
            f"{group}.{key}: expected a token count, got {count if type(count) is int else type(count).__name__}"
        )
    return count
