"""One choice's routing, token ids and token counts in a parsed reply."""

from array import array
from collections.abc import Sized

from .._core import Source
from .._model.errors import AlignmentError, FormatError, MissingRoutingError
from .._model.fields import NO_FIELDS, Fields, fields_of
from .._model.payload import Payload
from . import places
from .places import TokenIds, find_ids, find_payload

HOW_TO_ENABLE = (
    "Start the server with --enable-return-routed-experts, set return_routed_experts in an SGLang request, "
    "and check that no proxy or router drops the routed_experts field"
)


class Choice:
    """One choice of a reply. A reply without a list of choices is its own only choice."""

    __slots__ = ("fields", "index", "is_alone", "name", "reply")

    def __init__(self, reply: Fields, fields: Fields, index: int, name: str, is_alone: bool) -> None:
        self.reply = reply
        self.fields = fields
        self.index = index
        self.name = name
        """What the names of its fields begin with, such as "choices[0]."."""
        self.is_alone = is_alone

    def prompt_payload(self) -> Payload | None:
        """The prompt part of the split form."""
        payload = self.fields.get(places.PROMPT_PAYLOAD)
        return self.reply.get(places.PROMPT_PAYLOAD) if payload is None else payload

    def payload(self) -> tuple[str, Payload | None]:
        """The field and value of the whole routing, or of its completion part."""
        if found := find_payload(self.fields):
            return self.name + found[0], found[1]
        return self._payload_outside(first_choice=0)

    def _payload_outside(self, first_choice: int) -> tuple[str, Payload | None]:
        """Routing at the top of the reply, if it can only be this choice's."""
        found = None if self.reply is self.fields else find_payload(self.reply)
        if found is None:
            return self.name + places.PAYLOADS[0], None
        field = found[0]
        if not field.startswith("sglext."):
            if self.is_alone:
                return found
            raise MissingRoutingError(
                f"{field} holds the routing of one of several choices, and the reply does not say which. "
                "Request n = 1, or stream the reply, so that each choice's last chunk has its own",
                field=field,
            )
        if self.index != first_choice:
            raise MissingRoutingError(
                f"{field} holds the routing of choice {first_choice} only, not of choice {self.index}. "
                "For one array per choice from SGLang, set return_meta_info on a chat request, or use /generate",
                field=field,
                expected=self.index,
                got=first_choice,
            )
        return found

    def prompt_ids(self) -> tuple[str, TokenIds] | None:
        found = find_ids(self.fields, places.OWN_PROMPT_IDS) or find_ids(self.reply, places.OWN_PROMPT_IDS)
        if found or (found := find_ids(self.fields, places.PART_PROMPT_IDS)) or self.reply is self.fields:
            return found
        found = find_ids(self.reply, places.PART_PROMPT_IDS)
        return None if found is None or self.may_be_batched() else found  # a part such as nvext describes one prompt

    def completion_ids(self) -> tuple[str, TokenIds] | None:
        """The ids that are sure to be the whole completion. SGLang's `output_ids` are not: see `output_ids`."""
        found = find_ids(self.fields, places.COMPLETION_IDS)
        if found is not None or self.reply is self.fields:
            return found
        per_choice = (fields_of(self.reply.get("sglext")) or NO_FIELDS).get("output_ids")
        if per_choice is not None:
            if not isinstance(per_choice, (list, tuple)) or not 0 <= self.index < len(per_choice):
                field = "sglext.output_ids"
                raise FormatError(f"{field}: expected a list of token ids for choice {self.index}", field=field)
            return f"sglext.output_ids[{self.index}]", per_choice[self.index]
        return find_ids(self.reply, places.SOLE_COMPLETION_IDS) if self.is_alone else None

    def output_ids(self) -> tuple[str, TokenIds] | None:
        """These may be only the newest tokens, so a count in `meta_info` is trusted before them."""
        ids = self.fields.get("output_ids")
        return None if ids is None else ("output_ids", ids)

    def prompt_len(self) -> int | None:
        if found := self.prompt_ids():
            return count_ids(*found)
        count = stated_count(self.fields, "meta_info", "prompt_tokens")
        if count is None and not self.may_be_batched():
            count = self.usage_prompt_len()
        return count

    def usage_prompt_len(self) -> int | None:
        return stated_count(self.reply, "usage", "prompt_tokens")

    def may_be_batched(self) -> bool:
        """Whether the choices may have several prompts, which `usage` would sum. Only /v1/completions can."""
        return not self.is_alone and self.is_text_completion()

    def is_text_completion(self) -> bool:
        # vLLM's generate route can send `text` too, and then says so in `output_mode`.
        reply = self.reply
        return reply.get("object") == "text_completion" or ("text" in self.fields and "output_mode" not in reply)

    def completion_len(self) -> int | None:
        if found := self.completion_ids():
            return count_ids(*found)
        count = stated_count(self.fields, "meta_info", "completion_tokens")
        if count is None and (found := self.output_ids()):
            count = count_ids(*found)
        if count is None and self.is_alone:
            count = stated_count(self.reply, "usage", "completion_tokens")
        return count

    def match_rows(self, source: Source, start: int | None, prompt_len: int, completion_len: int | None) -> None:
        """Settles what only the number of rows can tell. A whole reply leaves nothing open, but a stream may."""

    def blame_chunks(self, field: str) -> AlignmentError | None:
        """The error for rows that do not fit, if the cause is that several chunks of a stream had routing."""
        return None

    def is_aborted(self, payload: Payload | None) -> bool:
        """Whether SGLang gave the request up before it ran, which leaves an empty text in place of routing."""
        meta_info = fields_of(self.fields.get("meta_info")) or NO_FIELDS
        if not isinstance(payload, Sized) or len(payload) or meta_info.get("completion_tokens") != 0:
            return False
        reason = fields_of(meta_info.get("finish_reason")) or NO_FIELDS
        return meta_info.get("prompt_tokens") is None or reason.get("type") == "abort"

    def explain_absence(self, *, required: bool) -> None:
        """Raises unless it is right to say that this choice has no routing."""
        if places.has_per_token_payload(self.fields):
            field = f"{self.name}logprobs.content[].{places.PER_TOKEN_PAYLOAD}"
            raise FormatError(
                f"{field} is Fireworks' form of routing, which is not read: "
                "its documentation does not say which token's forward pass each matrix belongs to",
                field=field,
            )
        if required:
            raise self._no_routing()

    def _no_routing(self) -> MissingRoutingError:
        field = self.name + places.PAYLOADS[0]
        if self.is_aborted(self.payload()[1]):
            return MissingRoutingError(f"the server aborted choice {self.index}, so it has no routing", field=field)
        return MissingRoutingError(f"the reply has no routing for choice {self.index}. {HOW_TO_ENABLE}", field=field)


def count_ids(field: str, ids: TokenIds) -> int:
    if type(ids) is range:
        return len(ids)
    if isinstance(ids, (list, tuple)):
        if not ids or not isinstance(ids[0], (list, tuple, range)):
            return len(ids)
    elif isinstance(ids, array) or getattr(ids, "ndim", None) == 1:
        return len(ids)
    got = type(ids).__name__
    raise FormatError(f"{field}: expected a flat list of token ids, got {got}", field=field, got=got)


def stated_count(holder: Fields, group: str, key: str) -> int | None:
    members = holder.get(group)
    if type(members) is not dict:
        members = fields_of(members) or NO_FIELDS
    count = members.get(key)
    if count is None or (type(count) is int and count >= 0):
        return count
    field, got = f"{group}.{key}", count if type(count) is int else type(count).__name__
    raise FormatError(f"{field}: expected a token count, got {got}", field=field, got=got)
