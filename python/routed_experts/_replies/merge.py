"""Merges the chunks of a stream, one at a time, into the choices that a whole reply would have."""

from typing import Any

from .._payloads.fields import NO_FIELDS, Fields, fields_of
from .._values.errors import FormatError
from . import places
from .detach import snapshot
from .envelope import choice_fields, raise_for_server_error, request_id, split_reply
from .find import Choice, Choices, find_choices
from .places import look_up
from .streamed import RoutingSeen, StreamedChoice

# What a chunk says here holds for every choice.
_REPLY_KEYS = ("object", "output_mode", "usage", "prompt_token_ids", places.PROMPT_PAYLOAD)
# What a chunk says here is about the choice in that chunk, as with Dynamo's `nvext`. SGLang's `sglext` never is.
_CHUNK_KEYS = tuple(key for key in (*places.PAYLOAD_KEYS, *places.PARTS) if key != "sglext")
# A chunk with one of these, and no list of choices, is itself a choice.
_CHOICE_KEYS = frozenset(("meta_info", "prompt_ids", "completion_ids", "token_ids", "output_ids"))


class Stream:
    """Call `add` with each chunk, and then `finish`."""

    def __init__(self) -> None:
        self.needs_done = False
        """Whether the chunks are server-sent events, which are cut off unless they end in `[DONE]`."""
        self.is_done = False
        self.records: dict[int, Any] = {}
        """By its number, each chunk that `Reply.json` shows: all but those that a later one repeats."""
        self._chunk_count = 0
        self._reply: dict[str, Any] = {}
        """What a whole reply would hold beside its choices."""
        self._top_level_routing = RoutingSeen()
        self._choices: dict[int, StreamedChoice] = {}
        self._latest_chunk_of: dict[int, int] = {}
        self._first_choice_of: dict[str, int] = {}
        """By request id."""
        self._latest_prompt: Any = None

    @property
    def is_finished(self) -> bool:
        """Whether every choice so far has had its `finish_reason`."""
        return all(choice.status == "finished" for choice in self._choices.values())

    def add(self, chunk: Any, record: Any) -> None:
        if self.is_done:
            raise FormatError("expected one stream, got more events after [DONE]", remedy="one_stream")
        self._chunk_count += 1
        self.records[self._chunk_count] = record
        reply, choices, key = split_reply(chunk)
        for name in _REPLY_KEYS:
            # An engine puts the same long list of prompt ids in every chunk, which need not be copied each time.
            if (value := reply.get(name)) is not None and value is not self._latest_prompt:
                self._reply[name] = snapshot(value)
        self._latest_prompt = reply.get("prompt_token_ids")
        top_level: Fields = {name: value for name in _CHUNK_KEYS if (value := reply.get(name)) is not None}
        if choices is None and not _CHOICE_KEYS.isdisjoint(reply):
            choices, top_level = [reply], NO_FIELDS  # SGLang's /generate, or a flat reply: the chunk is the choice
        elif top_level and len(choices or ()) != 1:
            self._add_top_level(top_level)
            top_level = NO_FIELDS
        if (sglext := reply.get("sglext")) is not None:
            self._add_top_level({"sglext": sglext})

        for position, item in enumerate(choices or ()):
            index, fields = choice_fields(item, position)
            if not key and fields is not reply:
                raise_for_server_error(fields)
            if (choice := self._choices.get(index)) is None:
                choice = self._choices[index] = StreamedChoice(index, in_process=key == "outputs")
            request = request_id(reply, fields)
            is_siblings_id = self._first_choice_of.setdefault(str(request), index) != index
            if choice.add(fields, top_level, request, is_siblings_id) and position == 0:
                self.records.pop(self._latest_chunk_of.get(index, 0), None)
            self._latest_chunk_of[index] = self._chunk_count

    def finish(self) -> Choices:
        if not self._choices:
            if not self._top_level_routing.count:
                raise FormatError("the stream is empty or cut off: it holds no choice", field="choices")
            return find_choices(self._reply)
        for streamed in self._choices.values():
            if len(streamed.request_ids) > 1 and self._top_level_routing.count:
                raise streamed.second_stream()
        choices = self._merged(incremental=False)
        if ambiguous := [index for index, streamed in self._choices.items() if streamed.sampled.is_ambiguous]:
            others = self._merged(incremental=True)
            for index in ambiguous:
                if isinstance(choice := choices[index], Choice) and isinstance(other := others[index], Choice):
                    choices[index] = self._choose_reading(choice, other)
        return choices

    def _choose_reading(self, cumulative: Choice, incremental: Choice) -> Choice:
        """Chunks such as [4] and [4] may hold one token or two. A count tells which, and else the rows will."""
        usage = (fields_of(self._reply.get("usage")) if len(self._choices) == 1 else None) or NO_FIELDS
        for reading in (cumulative, incremental):
            if usage.get("completion_tokens") == reading.completion_len:
                return reading
        if cumulative.payload is None and not self._choices[cumulative.number].sampled.evidence.is_convincing:
            cumulative.completion_ids = cumulative.completion_len = None
        cumulative.if_incremental = incremental
        return cumulative

    def _merged(self, *, incremental: bool) -> Choices:
        listed = [self._choices[index].as_fields(incremental=incremental) for index in sorted(self._choices)]
        choices = find_choices({**self._reply, "choices": listed}, first_streamed=next(iter(self._choices)))
        for index, choice in choices.items():
            if isinstance(choice, Choice):
                self._add_stream_facts(choice, self._choices[index], incremental)
        return choices

    def _add_stream_facts(self, choice: Choice, streamed: StreamedChoice, incremental: bool) -> None:
        seen = streamed.routing if streamed.routing.count else self._top_level_routing
        if streamed.routing.count:
            choice.field = f"choices[{choice.number}].{seen.field}"
        choice.logprobs = streamed.sampled.logprobs[streamed.sampled.wanted(incremental=incremental)]
        choice.chunks = (seen.count, seen.first_start) if seen.count > 1 else None
        if choice.state == "aborted":
            return
        is_openai_route = "text" in streamed.fields or "delta" in streamed.fields
        if not self.is_done and (self.needs_done or streamed.status == "unfinished"):
            choice.state = "cut off"
        elif is_openai_route and "meta_info" not in streamed.fields and "output_mode" not in self._reply:
            choice.state = "not streamed"

    def _add_top_level(self, members: Fields) -> None:
        """A part's members may come in different chunks, as SGLang's routing and token ids do, so they are merged."""
        if found := look_up(members, places.PAYLOAD):
            self._top_level_routing.add(found)
        for name, value in members.items():
            if name not in places.PARTS:
                self._reply[name] = snapshot(value)
            elif (part := fields_of(value)) is not None:
                filled = {key: snapshot(part[key]) for key in part if part[key] is not None}
                self._reply[name] = self._reply.get(name, {}) | filled
