"""From a streamed reply to token-aligned routing."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Unpack

from .. import _core
from .._model.errors import FormatError
from .._model.options import Options
from .._model.routing import RoutedExperts
from .aligning import routing_of
from .body import BODY_TYPES, Body, parse, to_utf8
from .command_fold import Stream as Stream
from .command_fold import is_partial_chunk as is_partial_chunk
from .fold import StreamFold
from .sse import EventReader


def from_stream(
    events: Body | Iterable[Any],
    *,
    choice: int = 0,
    start: int | None = None,
    prompt_len: int | None = None,
    completion_len: int | None = None,
    required: bool = False,
    **options: Unpack[Options],
) -> RoutedExperts | None:
    """`from_response` for a streamed reply. For an async stream, or for several choices, use `aread` or `read`.

    Args:
        events: Server-sent events as bytes or text, an iterable of their pieces cut anywhere (with the line ends
            kept), or an iterable of parsed chunks.
        choice: The `index` of the choice.
        start: The first position that the request asked for.
        prompt_len: The number of prompt tokens, if the stream does not state it.
        completion_len: The number of completion tokens, if the stream does not state it.
        required: Whether a stream without routing is an error.
        **options: As for `from_response`.

    Returns:
        The rows, which end with a filler row for the last token. None only for a whole stream that has no routing.

    Raises:
        FormatError: The stream stops before its routing, holds a server's error, or is several streams.
        RoutingError: Any other error of `from_response`.
    """
    settings = _core.Options(**options)
    fold = fold_events(events, partial(parse, options=settings, routing_only=True))
    return routing_of(fold.pick(choice), (prompt_len, completion_len, start), required, options, settings)


def fold_events(
    events: Body | Iterable[Any], parse_chunk: Callable[[bytes], Any], chunks: list[Any] | None = None
) -> StreamFold:
    """Folds a whole stream. Each parsed chunk is also appended to `chunks`, if that is given."""
    fold = StreamFold()
    for chunk in _chunks(events, parse_chunk, fold):
        fold.add(chunk)
        if chunks is not None:
            chunks.append(chunk)
    fold.finish()
    return fold


def _chunks(events: Body | Iterable[Any], parse_chunk: Callable[[bytes], Any], fold: StreamFold) -> Iterator[Any]:
    if isinstance(events, BODY_TYPES):
        events = [to_utf8(events)]
    elif isinstance(events, dict) or not isinstance(events, Iterable):
        raise TypeError(
            f"events must be SSE text or an iterable, got {type(events).__name__}. "
            "Give an async stream to aread, and a whole reply to from_response"
        )
    reader = EventReader()
    for piece in events:
        if isinstance(piece, BODY_TYPES):
            fold.mark_text()
            yield from _parse_events(reader.feed(piece), parse_chunk, fold)
        else:
            yield piece
    yield from _parse_events(reader.finish(), parse_chunk, fold)
    if body := reader.other_text():  # a whole reply or an error body, sent in place of events
        yield parse_chunk(body)
        fold.mark_done()


def _parse_events(events: Iterator[bytes], parse_chunk: Callable[[bytes], Any], fold: StreamFold) -> Iterator[Any]:
    for data in events:
        if len(data) < 16 and data.strip() == b"[DONE]":
            fold.mark_done()
            continue
        try:
            yield parse_chunk(data)
        except FormatError as error:
            raise FormatError(f"an event of the stream is cut off or lacks its line ends: {error.problem}") from None
