"""Joins the chunks of streams that were saved as JSON, also where several follow or interrupt each other."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .item import Chunks, Item

END_OF_STREAM = object()

# Routing and usage may come after the chunk that finishes a choice, and no mark need follow them. So a stream is
# taken to be over once this much other text has passed. That also bounds how much is held back behind it.
_IDLE_BYTES = 16 << 20
_IDLE_BYTES_IF_UNFINISHED = 64 << 20


@dataclass
class _Stream:
    chunks: Chunks = field(default_factory=Chunks)
    is_finished: dict[Any, bool] = field(default_factory=dict)
    last_seen: int = 0

    def is_continued_by(self, chunk: Any) -> bool:
        return not any(self.is_finished.get(index) and _has_output(choice) for index, choice in _choices(chunk))

    def add(self, chunk: Any, position: int) -> None:
        self.chunks.append(chunk)
        self.last_seen = position
        for index, choice in _choices(chunk):
            self.is_finished[index] = self.is_finished.get(index) or _status(choice).get("finish_reason") is not None

    def is_idle(self, position: int) -> bool:
        limit = _IDLE_BYTES if all(self.is_finished.values()) else _IDLE_BYTES_IF_UNFINISHED
        return position - self.last_seen > limit


def with_streams_joined(items: Iterator[tuple[Item, int]]) -> Iterator[Item]:
    """`items` come with their sizes. A stream takes the place of its first chunk."""
    waiting: deque[tuple[Item, str | None, _Stream | None]] = deque()
    open_streams: dict[str | None, _Stream] = {}
    position, request = 0, None
    try:
        for item, size in items:
            position += size
            if item.content is END_OF_STREAM:
                open_streams.pop(request, None)
            elif not _choices(item.content) and not _is_late_chunk(item.content):
                waiting.append((item, None, None))
            else:
                request = _request_id(item.content)
                stream = open_streams.get(request)
                if request is None and stream is None and _is_late_chunk(item.content) and len(open_streams) == 1:
                    [(request, stream)] = open_streams.items()
                if stream is not None and stream.is_continued_by(item.content):
                    stream.add(item.content, position)
                elif is_partial_chunk(item.content):
                    stream = open_streams[request] = _Stream()
                    stream.add(item.content, position)
                    waiting.append((Item(item.label, stream.chunks), request, stream))
                else:
                    open_streams.pop(request, None)
                    waiting.append((item, None, None))
            while waiting:
                _, its_request, stream = waiting[0]
                if stream is not None and open_streams.get(its_request) is stream:
                    if not stream.is_idle(position):
                        break
                    del open_streams[its_request]
                yield waiting.popleft()[0]
    except Exception:  # such as gzip data that is cut off: what came before it is not lost
        yield from (item for item, _, _ in waiting)
        raise
    yield from (item for item, _, _ in waiting)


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
