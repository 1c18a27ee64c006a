"""Merges the chunks of a stream, one at a time, into the choices that a whole reply would have."""

from __future__ import annotations

from typing import Any

from .._core import TokenIds
from .._payloads.fields import NO_FIELDS, Fields, fields_of
from .._values.errors import FormatError
from . import places
from .envelope import choice_fields, is_unfinished, raise_for_server_error, split_reply
from .find import Choice, Choices, count_ids, find_choices
from .places import Found, look_up

# What a chunk says here holds for every choice.
_REPLY_KEYS = ("object", "output_mode", "usage", "prompt_token_ids", places.PROMPT_PAYLOAD)
# What a chunk says here is about the choice in that chunk, as with Dynamo's `nvext`. SGLang's `sglext` never is.
_CHUNK_KEYS = tuple(key for key in (*places.PAYLOAD_KEYS, *places.PARTS) if key != "sglext")
# A chunk with one of these, and no list of choices, is itself a choice.
_CHOICE_KEYS = frozenset(("meta_info", "prompt_ids", "completion_ids", "token_ids", "output_ids"))
# A chunk that repeats this many tokens of the one before does not do so by chance.
_SURE_REPEAT = 64


class Stream:
    """Call `add` with each chunk, and then `finish`."""

    def __init__(self) -> None:
        self.needs_done = False
        """Whether the chunks are server-sent events, which are cut off unless they end in `[DONE]`."""
        self.is_done = False
        self.records: dict[int, Any] = {}
        """What `Reply.json` shows of each chunk, but for those that a later one repeats."""
        self._chunks = 0
        self._reply: dict[str, Any] = {}
        self._top_level_routing = _RoutingSeen()
        self._states: dict[int, _ChoiceState] = {}
        self._first_users: dict[Any, int] = {}
        """For each request id, the choice that had it first."""

    def add(self, chunk: Any, record: Any) -> None:
        if self.is_done:
            raise FormatError("expected one stream, got more events after [DONE]", remedy="one_stream")
        self._chunks += 1
        self.records[self._chunks] = record
        reply, choices, key = split_reply(chunk)
        self._reply.update((name, value) for name in _REPLY_KEYS if (value := reply.get(name)) is not None)
        top_level: Fields = {name: value for name in _CHUNK_KEYS if (value := reply.get(name)) is not None}
        if choices is None and not _CHOICE_KEYS.isdisjoint(reply):
            choices, top_level = [reply], NO_FIELDS  # SGLang's /generate, or a flat reply: the chunk is the choice
        elif top_level and len(choices or ()) != 1:
            self._add_top_level(top_level)
            top_level = NO_FIELDS
        if (sglext := reply.get("sglext")) is not None:
            self._add_top_level({"sglext": sglext})

        for position, choice in enumerate(choices or ()):
            index, fields = choice_fields(choice, position)
            if not key and fields is not reply:
                raise_for_server_error(fields)
            if (state := self._states.get(index)) is None:
                state = self._states[index] = _ChoiceState(index, in_process=key == "outputs")
            request = reply.get("id") or reply.get("request_id") or _meta_info(fields).get("id")
            is_siblings_id = self._first_users.setdefault(str(request), index) != index
            repeats = state.add(fields, top_level, request, is_siblings_id)
            if repeats and position == 0:
                self.records.pop(state.last_chunk, None)
            state.last_chunk = self._chunks

    def finish(self) -> Choices:
        if not self._states and not self._top_level_routing.count:
            raise FormatError("the stream is empty or cut off: it holds no choice", field="choices")
        if not self._states:
            return find_choices(self._reply)
        for state in self._states.values():
            if state.has_several_ids and self._top_level_routing.count:
                raise state.second_stream()
        choices = self._choices(incremental=False)
        if any(state.is_ambiguous for state in self._states.values()):
            for index, other in self._choices(incremental=True).items():
                choice = choices[index]
                if isinstance(choice, Choice) and isinstance(other, Choice) and self._states[index].is_ambiguous:
                    choices[index] = self._either(choice, other, self._states[index])
        return choices

    def _either(self, cumulative: Choice, incremental: Choice, state: _ChoiceState) -> Choice:
        """Chunks such as [4] and [4] may hold one token or two. A count tells which, and else the rows do."""
        usage = (fields_of(self._reply.get("usage")) if len(self._states) == 1 else None) or NO_FIELDS
        for reading in (cumulative, incremental):
            if usage.get("completion_tokens") == reading.completion_len:
                return reading
        if cumulative.payload is None and not state.has_grown:
            return cumulative._replace(completion_ids=None, completion_len=None)
        return cumulative._replace(if_incremental=incremental)

    def _choices(self, *, incremental: bool) -> Choices:
        states = self._states
        listed = [states[index].as_fields(incremental) for index in sorted(states)]
        choices = find_choices({**self._reply, "choices": listed}, first_streamed=next(iter(states)))
        for index, choice in choices.items():
            if isinstance(choice, Choice):
                choices[index] = self._with_stream_facts(choice, states[index], incremental)
        return choices

    def _with_stream_facts(self, choice: Choice, state: _ChoiceState, incremental: bool) -> Choice:
        seen = state.routing if state.routing.count else self._top_level_routing
        choice = choice._replace(
            field=f"choices[{state.index}].{seen.field}" if state.routing.count else choice.field,
            logprobs=tuple(state.logprobs.reading(state.is_ambiguous and not incremental)),
            chunks=(seen.count, seen.first_start) if seen.count > 1 else None,
        )
        if choice.state == "aborted":
            return choice
        if not self.is_done and (self.needs_done or state.is_unfinished):
            return choice._replace(state="cut off")
        is_openai_route = "text" in state.fields or "delta" in state.fields
        if is_openai_route and "meta_info" not in state.fields and "output_mode" not in self._reply:
            return choice._replace(state="not streamed")
        return choice

    def _add_top_level(self, members: Fields) -> None:
        """A part's members may come in different chunks, as SGLang's routing and token ids do, so they are merged."""
        if found := look_up(members, places.PAYLOAD):
            self._top_level_routing.add(found)
        for name, value in members.items():
            if name not in places.PARTS:
                self._reply[name] = value
            elif (part := fields_of(value)) is not None:
                self._reply[name] = self._reply.get(name, {}) | {
                    key: part[key] for key in part if part[key] is not None
                }


class _RoutingSeen:
    """Enough about the routing in one place of a stream to notice that earlier chunks had other rows than the last."""

    def __init__(self) -> None:
        self.count, self.field, self.first_start = 0, "", 0

    def add(self, found: Found) -> None:
        self.field, payload = found
        if self.count == 0 and isinstance(payload, dict) and type(start := payload.get("start")) is int:
            self.first_start = min(max(start, 0), 2**48)
        self.count += 1


class _Series:
    """The pieces of something that a stream sends for each token."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.count = 0

    def add(self, piece: Any, count: int = 0, total: Any = None) -> bool:
        """`total` is the count so far, if the server states it. Says whether the piece repeats all the earlier ones."""
        if count == total:
            self.pieces, self.count = [piece], count
        elif total is None or self.count + count == total:  # any other piece has been counted, or follows a gap
            self.pieces.append(piece)
            self.count += count
        return bool(count == total)

    def reading(self, is_cumulative: bool) -> list[Any]:
        return self.pieces[-1:] if is_cumulative else self.pieces


class _ChoiceState:
    """What the chunks have said so far about one choice."""

    def __init__(self, index: int, *, in_process: bool) -> None:
        self.index = index
        self.fields: dict[str, Any] = {"index": index}
        """What a whole reply's choice would hold, apart from its sampled ids and logprobs."""
        self.routing, self.logprobs = _RoutingSeen(), _Series()
        self.is_finished = self.is_unfinished = self.has_several_ids = False
        self.last_chunk = 0
        self._in_process = in_process
        self._tokens, self._tokens_key = _Series(), ""
        self._may_be_cumulative = True
        """Whether each chunk's ids began with those of the chunk before, with no count to say that they are new."""
        self._request: Any = None
        self._last_ids: Any = None
        self.has_grown = False
        """Whether such a chunk also added ids, or was the engine's one list again, as new tokens hardly ever do."""

    @property
    def is_ambiguous(self) -> bool:
        return self._may_be_cumulative and len(self._tokens.pieces) > 1

    def add(self, fields: Fields, top_level: Fields, request: Any, is_siblings_id: bool) -> bool:
        """`top_level` is the rest of a chunk that holds only this choice. Says whether it repeats the earlier ones."""
        meta_info = _meta_info(fields)
        routing = _look_up_both(fields, top_level, places.PAYLOAD)
        new_ids = _look_up_both(fields, top_level, places.NEW_COMPLETION_IDS)
        count = 0 if new_ids is None else _counted(new_ids)
        reason = fields.get("finish_reason") or meta_info.get("finish_reason")
        is_last = reason is not None
        has_text = fields.get("text") or (fields_of(fields.get("delta")) or NO_FIELDS).get("content")
        goes_on = bool(count or (is_unfinished(fields) and (meta_info or has_text)))

        # SGLang gives each choice its own id, and closes them all under the id of the last one to write.
        if request and (goes_on or ((is_last or routing) and not is_siblings_id)):
            self.has_several_ids |= self._request not in (None, request)
            self._request = request
            # Some proxies give each chunk a new id, which matters only if it could hide other rows.
            if self.has_several_ids and (self.is_finished or routing or self.routing.count):
                raise self.second_stream()
        if self.is_finished:
            if self._in_process and is_last and count == len((self._tokens.pieces or [()])[-1]):
                return False  # a cumulative output repeats a finished choice while the others go on
            if goes_on or (is_last and routing and self.routing.count and not request):
                raise self.second_stream()

        if routing:
            self.routing.add(routing)
            self.fields[places.PAYLOAD_KEYS[0]] = routing[1]
        self._keep_latest(fields, top_level, meta_info, reason)
        self.is_finished |= is_last
        self.is_unfinished = not self.is_finished and is_unfinished(fields)

        repeats = False
        if new_ids is not None:
            self._may_be_cumulative &= self._in_process
            repeats = self._add_tokens("token_ids", new_ids[1], count, None)
        elif (ids := fields.get("output_ids")) is not None and self._tokens_key != "token_ids":
            # A server flag makes SGLang's ids cumulative or not. Its count tells which.
            total = meta_info.get("completion_tokens")
            repeats = self._add_tokens("output_ids", ids, _counted(("output_ids", ids)), total)
        if logprobs := look_up(fields, places.LOGPROBS):
            self._add_logprobs(logprobs, meta_info, repeats)
        return repeats

    def _keep_latest(self, fields: Fields, top_level: Fields, meta_info: Fields, reason: Any) -> None:
        held = self.fields
        held.update((key, "") for key in ("text", "delta") if fields.get(key) is not None)  # they tell the route
        if reason is not None:
            held["finish_reason"] = reason
        if (prompt := fields.get(places.PROMPT_PAYLOAD)) is not None:
            held[places.PROMPT_PAYLOAD] = prompt
        if found := _look_up_both(fields, top_level, places.PROMPT_IDS):
            held["prompt_token_ids"] = found[1]
        if found := _look_up_both(fields, top_level, places.WHOLE_COMPLETION_IDS):
            held["completion_ids"] = found[1]
        if meta_info:
            counts = ((key, meta_info.get(key)) for key in ("prompt_tokens", "completion_tokens"))
            held.setdefault("meta_info", {}).update((key, count) for key, count in counts if count is not None)

    def _add_tokens(self, key: str, ids: Any, count: int, total: Any) -> bool:
        tokens, self._tokens_key = self._tokens, key
        ids = memoryview(ids.data).cast("i") if type(ids) is TokenIds else ids
        self._may_be_cumulative &= total is None
        if self._may_be_cumulative:
            is_same_list, self._last_ids = ids is self._last_ids, ids
            # An engine may go on writing to its list, so a short one is copied. Of a long one, only the last counts.
            ids, before = list(ids) if count < _SURE_REPEAT else ids, (tokens.pieces or [()])[-1]
            compared = slice(max(0, len(before) - _SURE_REPEAT), len(before))
            self._may_be_cumulative = list(ids[compared]) == list(before[compared])
            self.has_grown |= is_same_list or 0 < len(before) < count
            if self._may_be_cumulative and len(before) >= _SURE_REPEAT:
                total = count
        return tokens.add(ids, count, total)

    def _add_logprobs(self, logprobs: Found, meta_info: Fields, repeats: bool) -> None:
        field, entries = logprobs
        if field == places.SGLANG_LOGPROBS and hasattr(entries, "__len__"):
            total = meta_info.get("output_token_logprobs_length", meta_info.get("completion_tokens"))
            self.logprobs.add(logprobs, len(entries), total)
        else:
            self.logprobs.add(logprobs, total=0 if repeats and self._in_process else None)

    def as_fields(self, incremental: bool) -> Fields:
        pieces = self._tokens.reading(self.is_ambiguous and not incremental)
        if not self._tokens_key or "completion_ids" in self.fields:
            return self.fields
        if all(type(piece) is memoryview and piece.format == "i" for piece in pieces):
            return {**self.fields, self._tokens_key: memoryview(b"".join(pieces)).cast("i")}
        return {**self.fields, self._tokens_key: [token for piece in pieces for token in piece]}

    def second_stream(self) -> FormatError:
        return FormatError(
            f"expected one stream, got the chunks of several requests: choice {self.index} begins again",
            field="choices",
            remedy="one_stream",
        )


def _meta_info(fields: Fields) -> Fields:
    return fields_of(fields.get("meta_info")) or NO_FIELDS


def _look_up_both(fields: Fields, top_level: Fields, where: places.Places) -> Found | None:
    return look_up(fields, where) or (look_up(top_level, where) if top_level else None)


def _counted(found: Found) -> int:
    count = count_ids(found)
    if isinstance(count, FormatError):
        raise count
    return count
