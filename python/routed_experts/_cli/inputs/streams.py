"""Sorts chunks that were saved as JSON into their streams, which may follow or interrupt each other."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from routed_experts import RoutingError, loads
from routed_experts._payloads.fields import Fields
from routed_experts._replies.envelope import choice_fields, is_unfinished, meta_info_of, request_id, split_reply
from routed_experts._replies.merge import Stream
from routed_experts._replies.places import PAYLOAD, look_up

from .item import Chunks, Item

# Routing and usage may come after the chunk that finishes a choice, and no mark need follow them. So a stream is
# taken to be over once this much other text has passed. That also bounds how much is held back behind it.
_IDLE_BYTES = 16 << 20
_IDLE_BYTES_IF_UNFINISHED = 64 << 20


@dataclass
class _OpenStream:
    request: str | None
    chunks: Chunks = field(default_factory=Chunks)
    merger: Stream = field(default_factory=Stream)
    closes_at: int = 0
    """The position in the file after which no more chunks are expected."""

    def accept(self, chunk: Item, position: int) -> bool:
        """Adds the chunk, unless the library's own merger says that it begins another stream."""
        try:
            self.merger.add(chunk.parsed, None)
        except RoutingError as error:  # `read` will report any other fault
            if error.remedy == "one_stream" and self.chunks:
                return False
        self.chunks.append(chunk.content)
        self.closes_at = position + (_IDLE_BYTES if self.merger.is_finished else _IDLE_BYTES_IF_UNFINISHED)
        return True


class _Sorter:
    """Holds items back while a stream that began before them may still get chunks."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Item, _OpenStream | None]] = deque()
        self._open: dict[str | None, _OpenStream] = {}
        self._latest_request: str | None = None
        self._position = 0

    def add(self, item: Item) -> None:
        self._position += item.size
        if item.content == "[DONE]":
            self._open.pop(self._latest_request, None)
            return
        if self._open and item.parsed is None and isinstance(item.content, str):
            with suppress(RoutingError):  # the last chunk of a stream can look like a whole reply
                item.parsed = loads(item.content)
        if (choices := _choices(item.parsed)) is None or not self._add_to_a_stream(item, choices):
            self.waiting.append((Item(item.label, item.content), None))

    def take_complete(self) -> Iterator[Item]:
        while self.waiting:
            stream = self.waiting[0][1]
            if stream is not None and self._open.get(stream.request) is stream:
                if self._position <= stream.closes_at:
                    return
                del self._open[stream.request]
            yield self.waiting.popleft()[0]

    def _add_to_a_stream(self, item: Item, choices: list[Fields]) -> bool:
        """False if the item is a whole reply."""
        # With n > 1, SGLang's /generate numbers its chunks, and gives each choice an id of its own.
        name = request_id(item.parsed, {} if "index" in item.parsed else item.parsed)
        request = None if name is None else str(name)
        if request is None and not choices and len(self._open) == 1:  # usage or routing, after the last choice
            [request] = self._open
        self._latest_request = request
        if request in self._open and self._open[request].accept(item, self._position):
            return True
        self._open.pop(request, None)
        if not is_partial_chunk(item.parsed):
            return False
        stream = self._open[request] = _OpenStream(request)
        self.waiting.append((Item(item.label, stream.chunks), stream))
        return stream.accept(item, self._position)


def with_streams_joined(items: Iterator[Item]) -> Iterator[Item]:
    """Each stream becomes one item, which takes the place of its first chunk."""
    sorter = _Sorter()
    try:
        for item in items:
            sorter.add(item)
            yield from sorter.take_complete()
    except Exception:  # such as gzip data that is cut off: what came before it is not lost
        yield from (item for item, _ in sorter.waiting)
        raise
    yield from (item for item, _ in sorter.waiting)


def is_partial_chunk(parsed: Any) -> bool:
    """Whether parsed JSON is one of several chunks, and not a whole reply."""
    choices = _choices(parsed) or []
    return any("delta" in choice or (is_unfinished(choice) and not look_up(choice, PAYLOAD)) for choice in choices)


def _choices(parsed: Any) -> list[Fields] | None:
    """None if it cannot be a chunk. A chunk of SGLang's /generate is its own choice."""
    with suppress(RoutingError):
        reply, choices, key = split_reply(parsed)
        if key == "choices":
            return [choice_fields(choice, position)[1] for position, choice in enumerate(choices or ())]
        if meta_info_of(reply):
            return [reply]
    return None
