"""Joins the chunks of streams that were saved as JSON, also where several follow or interrupt each other."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from routed_experts import RoutingError, loads

from .item import Chunks, Item

# Routing and usage may come after the chunk that finishes a choice, and no mark need follow them. So a stream is
# taken to be over once this much other text has passed. That also bounds how much is held back behind it.
_IDLE_BYTES = 16 << 20
_IDLE_BYTES_IF_UNFINISHED = 64 << 20


class Found(NamedTuple):
    """An item, with the size of its text, and its JSON if that has been parsed."""

    item: Item
    size: int = 0
    value: Any = None


@dataclass
class _Stream:
    request: str | None
    chunks: Chunks = field(default_factory=Chunks)
    is_finished: dict[str, bool] = field(default_factory=dict)
    """By the index of the choice."""
    idle_after: int = 0
    """The position in the file from which no more chunks are expected."""

    def is_continued_by(self, chunk: Any) -> bool:
        return not any(self.is_finished.get(index) and _has_output(choice) for index, choice in _choices(chunk))

    def add(self, text: str, chunk: Any, position: int) -> None:
        self.chunks.append(text)
        for index, choice in _choices(chunk):
            self.is_finished[index] = self.is_finished.get(index) or _status(choice).get("finish_reason") is not None
        self.idle_after = position + (_IDLE_BYTES if all(self.is_finished.values()) else _IDLE_BYTES_IF_UNFINISHED)


class _Joiner:
    """Holds items back while a stream that began before them may still get chunks."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Item, _Stream | None]] = deque()
        self._open: dict[str | None, _Stream] = {}
        self._latest_request: str | None = None
        self._position = 0

    def add(self, item: Item, size: int, value: Any) -> None:
        self._position += size
        if self._open and value is None and isinstance(item.content, str):
            with suppress(RoutingError):  # the last chunk of a stream can look like a whole reply
                value = loads(item.content)
        if item.content == "[DONE]":
            self._open.pop(self._latest_request, None)
        elif _choices(value) or _is_late_chunk(value):
            self._add_reply_or_chunk(item, value)
        else:
            self.waiting.append((item, None))

    def take_complete(self) -> Iterator[Item]:
        while self.waiting:
            stream = self.waiting[0][1]
            if stream is not None and self._open.get(stream.request) is stream:
                if self._position <= stream.idle_after:
                    return
                del self._open[stream.request]
            yield self.waiting.popleft()[0]

    def _add_reply_or_chunk(self, item: Item, value: Any) -> None:
        request = _request_id(value)
        if request is None and _is_late_chunk(value) and len(self._open) == 1:
            [request] = self._open
        self._latest_request = request
        stream = self._open.get(request)
        if stream is None or not stream.is_continued_by(value):
            if not is_partial_chunk(value):
                self._open.pop(request, None)
                self.waiting.append((item, None))
                return
            stream = self._open[request] = _Stream(request)
            self.waiting.append((Item(item.label, stream.chunks), stream))
        stream.add(item.content, value, self._position)


def with_streams_joined(found: Iterator[Found]) -> Iterator[Item]:
    """A stream takes the place of its first chunk."""
    joiner = _Joiner()
    try:
        for each in found:
            joiner.add(*each)
            yield from joiner.take_complete()
    except Exception:  # such as gzip data that is cut off: what came before it is not lost
        yield from (item for item, _ in joiner.waiting)
        raise
    yield from (item for item, _ in joiner.waiting)


def is_partial_chunk(value: Any) -> bool:
    """Whether parsed JSON is one of several chunks, and not a whole reply."""
    for _, choice in _choices(value):
        status = _status(choice)
        is_unfinished = "finish_reason" in status and status["finish_reason"] is None
        if "delta" in choice or (is_unfinished and status.get("routed_experts") is None):
            return True
    return False


def _choices(value: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each choice with its index. A chunk of SGLang's /generate is its own choice."""
    choices = value.get("choices", [value] if "meta_info" in value else []) if type(value) is dict else []
    if not isinstance(choices, list):
        return []
    return [(str(choice.get("index") or 0), choice) for choice in choices if isinstance(choice, dict)]


def _is_late_chunk(value: Any) -> bool:
    return type(value) is dict and value.get("choices") == []


def _request_id(chunk: dict[str, Any]) -> str | None:
    # With n > 1, SGLang's /generate numbers its choices, and gives each an id of its own.
    name = chunk.get("id") or chunk.get("request_id") or (None if "index" in chunk else _status(chunk).get("id"))
    return None if name is None else str(name)


def _status(choice: dict[str, Any]) -> dict[str, Any]:
    meta_info = choice.get("meta_info")
    return {**meta_info, **choice} if isinstance(meta_info, dict) else choice


def _has_output(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta")
    fields = {**delta, **choice} if isinstance(delta, dict) else choice
    return any(fields.get(key) for key in ("role", "content", "message", "text", "token_ids", "output_ids"))
