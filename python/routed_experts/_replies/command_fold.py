"""The fold that the command uses until it reads through `Reply`."""

from collections.abc import Iterable, Iterator
from typing import Any

from .. import _core
from .._model.errors import FormatError, MissingRoutingError
from .._model.fields import Fields, fields_of
from .body import BODY_TYPES, Body, parse, to_utf8
from .choice import choice_fields, count_ids, find_payload, raise_for_shared_payload, split_reply
from .choices import HOW_TO_ENABLE
from .sse import EventReader

_DELTA_KEYS = ("token_ids", "response_token_ids")
_REPLY_KEYS = ("object", "usage", "prompt_token_ids", "prompt_routed_experts")
_SHARED_KEYS = ("sglext", "nvext")


class Stream:
    """The latest value of every field that matters, so that memory does not grow with the chunks."""

    def __init__(self, events: Body | Iterable[Any], options: _core.Options) -> None:
        self._reply: dict[str, Any] = {}
        self._shared: dict[str, Any] = {}
        self._choices: dict[int, dict[str, Any]] = {}
        self._unfinished: set[int] = set()
        self._is_text = self._is_done = False
        for chunk in self._chunks(events, options):
            self._add(chunk)
        if not self._choices:
            raise FormatError("the stream is empty or cut off: it holds no choice")

    def choice_indices(self) -> list[int]:
        return sorted(self._choices)

    def reply_for(self, choice: int) -> Fields:
        choices = [{**fields, "index": index} for index, fields in self._choices.items()]
        owner = next(iter(self._choices))
        choices[0] |= self._shared
        wanted = self._choices.get(choice)
        if self._shared and wanted is not None and choice != owner and not _has_routing(wanted):
            raise_for_shared_payload(f"{next(iter(self._shared))}.routed_experts", owner=owner, wanted=choice)
        return {**self._reply, "choices": choices}

    def explain_absence(self, choice: int, *, required: bool) -> None:
        """Raise unless it is fine that `choice` has no routing. It comes last, so a cut would hide it."""
        if not self._is_done and (self._is_text or choice in self._unfinished):
            raise FormatError(f"the stream is cut off: it ends early, with no routing for choice {choice}")
        if not required:
            return
        fields = self._choices[choice]
        if "meta_info" not in fields and ("delta" in fields or "text" in fields):
            raise MissingRoutingError(
                "the stream has no routing. On vLLM this endpoint does not stream routing: turn streaming off, "
                f"or use /inference/v1/generate. {HOW_TO_ENABLE}"
            )
        raise no_routing(choice)

    def _chunks(self, events: Body | Iterable[Any], options: _core.Options) -> Iterator[Any]:
        if isinstance(events, BODY_TYPES):
            events = [to_utf8(events)]
        elif isinstance(events, dict) or not isinstance(events, Iterable):
            raise TypeError(
                f"events must be SSE text or an iterable, got {type(events).__name__}. "
                "Collect an async stream into a list, and give a whole reply to from_response"
            )
        reader = EventReader()
        for piece in events:
            if isinstance(piece, BODY_TYPES):
                self._is_text = True
                yield from self._parse(reader.feed(piece), options)
            else:
                yield piece
        yield from self._parse(reader.finish(), options)
        if body := reader.other_text():
            yield parse(body, options, routing_only=True)
            self._is_done = True

    def _parse(self, events: Iterator[bytes], options: _core.Options) -> Iterator[Any]:
        for data in events:
            if len(data) < 16 and data.strip() == b"[DONE]":
                self._is_done = True
                continue
            if self._is_done:
                raise FormatError("expected one stream, got more events after [DONE]")
            try:
                yield parse(data, options, routing_only=True)
            except FormatError as error:
                raise FormatError(f"an event of the stream is cut off or lacks its line ends: {error}") from None

    def _add(self, chunk: Any) -> None:
        reply, choices, _ = split_reply(chunk)
        self._reply |= {key: reply[key] for key in _REPLY_KEYS if reply.get(key) is not None}
        for key in _SHARED_KEYS:
            if _has_routing(reply.get(key)):
                self._shared[key] = reply[key]
        if choices is None:  # SGLang's /generate: each chunk is the whole choice so far
            choices = [reply] if "meta_info" in reply else []
        for position, choice in enumerate(choices):
            self._add_choice(*choice_fields(choice, position))

    def _add_choice(self, index: int, fields: Fields) -> None:
        held = self._choices.setdefault(index, {})
        for key, value in fields.items():
            if value is None or key == "output_ids":  # cumulative or not by a server flag; meta_info counts them
                continue
            if key in _DELTA_KEYS:
                value = range(len(held.get(key, ())) + count_ids(value, key))
            elif key == "meta_info" and (update := fields_of(value)) is not None:
                value = {**(fields_of(held.get(key)) or {}), **{k: v for k, v in update.items() if v is not None}}
            held[key] = value
        if _is_unfinished(fields) and "finish_reason" not in held:
            self._unfinished.add(index)
        else:
            self._unfinished.discard(index)


def is_partial_chunk(value: Any) -> bool:
    """Whether parsed JSON is the first of several chunks, and not a whole reply."""
    choices = value.get("choices") or [value] if isinstance(value, dict) else None
    first = fields_of(choices[0]) if isinstance(choices, list) else None
    return first is not None and ("delta" in first or (_is_unfinished(first) and not _has_routing(first)))


def _is_unfinished(choice: Fields) -> bool:
    status = {**(fields_of(choice.get("meta_info")) or {}), **choice}
    return "finish_reason" in status and status["finish_reason"] is None


def _has_routing(holder: Any) -> bool:
    return find_payload(fields_of(holder) or {}) is not None


def no_routing(choice: int) -> MissingRoutingError:
    return MissingRoutingError(f"the reply has no routing for choice {choice}. {HOW_TO_ENABLE}")
