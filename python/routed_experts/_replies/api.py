"""The functions that read a reply. They differ only in how it is parsed: in place, in pieces, or by the caller."""

import sys
from collections.abc import AsyncIterable, Iterable, Iterator
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Unpack

from numpy.typing import DTypeLike

from .. import _core
from .._payloads.sources import Payload
from .._values.errors import RoutingError
from .._values.layout import MoeLayout
from .._values.options import DEFAULTS, DecodeKeywords
from .._values.routing import RoutedExperts
from .body import (
    BODY_TYPES,
    JSON_OPENINGS,
    Body,
    add_event,
    as_json,
    in_utf8,
    is_utf8,
    parse,
    parse_in_place,
    whole_utf8,
)
from .decoding import has_routing, routing_of
from .detach import decode_payloads, detach
from .envelope import is_chunk, is_reply_object
from .find import find_choices, pick
from .merge import Stream
from .places import record_of
from .reply import Reply

# Files and text are read in pieces of this size, which stay in the processor's cache.
_PIECE = 256 << 10
# A longer piece is scanned in parts, or else all of its events would be in memory at once.
_LONGEST_PART = 16 << 20
_READ_OPTIONS = ("layout", "dtype", "max_seq_len", "threads", "max_bytes")


class Reader:
    """Reads one reply from pieces that are pushed to it, for a client that calls back and cannot be iterated.

    Routing text is decoded as it arrives, and is not kept. The arguments are those of `read`.

    Example:
        >>> reader = Reader()
        >>> for piece in (b'{"prompt_ids": [6], "completion_ids": [7], "routed', b'_experts": [[[0, 1]]]}'):
        ...     reader.feed(piece)
        >>> reader.finish().routing().shape
        (2, 1, 2)
    """

    def __init__(
        self,
        *,
        layout: MoeLayout | None = None,
        dtype: DTypeLike = "int16",
        max_seq_len: int | None = None,
        size_hint: int | None = None,
        threads: int | None = None,
        max_bytes: int = 4 << 30,
    ) -> None:
        self._options = _core.Options(
            layout=layout, dtype=dtype, max_seq_len=max_seq_len, threads=threads, max_bytes=max_bytes
        )
        self._scanner = _core.BodyReader(self._options, _usable_hint(size_hint))
        self._stream = Stream()
        self._has_text = False
        self._is_open = True

    def feed(self, piece: Body) -> None:
        """Take the next piece of the body, which may be cut at any byte.

        Args:
            piece: UTF-8 bytes, or text. It is not kept, so its buffer may be reused.

        Raises:
            LimitError: The routing so far is above `max_bytes`, or the JSON nests too deeply.
            FormatError: An event of a stream is damaged, or is the server's error.
            RoutingError: The reader has finished, or has failed before.
        """
        if not isinstance(piece, BODY_TYPES):
            raise TypeError(f"piece must be bytes or str, got {type(piece).__name__}")
        self._close()
        self._has_text = True
        for part in _parts(piece):
            for event in self._scanner.feed(part):
                add_event(self._stream, event, self._options)
        self._is_open = True

    def finish(self) -> Reply:
        """End the body.

        Returns:
            The reply, as `read` gives it.

        Raises:
            FormatError: The body is cut off, is not a reply, or is the server's error.
            RoutingError: The reader has finished, or has failed before.
        """
        self._close()
        stream = self._stream
        if self._has_text or not stream.records:
            for document in self._scanner.finish():
                if document.event is None and not stream.records:
                    choices = decode_payloads(find_choices(parse(document, self._options)), self._options)
                    return Reply(choices, partial(as_json, document.json), self._options)
                add_event(stream, document, self._options)
        records = stream.records.values()
        return Reply(detach(stream.finish(), self._options), lambda: list(map(as_json, records)), self._options)

    def _close(self) -> None:
        """Each call closes the reader, and only success reopens it. So a caller cannot go on after a failed piece."""
        if not self._is_open:
            raise RoutingError("this Reader has finished or failed: each reply needs a new one")
        self._is_open = False

    def _add(self, item: Any) -> None:
        if isinstance(item, BODY_TYPES):
            self.feed(item)
        elif type(item) is not dict or item:  # an empty object only keeps the connection alive
            self._stream.add(item, record_of(item))


def read(
    source: Any,
    *,
    layout: MoeLayout | None = None,
    dtype: DTypeLike = "int16",
    max_seq_len: int | None = None,
    size_hint: int | None = None,
    threads: int | None = None,
    max_bytes: int = 4 << 30,
) -> Reply:
    """Read a reply once, whole or streamed. Its routing is decoded at once, so `source` can be freed or reused.

    Args:
        source: A body as bytes or text, a binary file, or an iterable of a body's pieces, cut anywhere. The body
            may be JSON or server-sent events. Or a parsed reply, as a dict or an object, or a stream's parsed chunks.
        layout: The model's layout. SGLang's form needs it, and any other form is checked against it.
        dtype: "int16", or "uint8" for half the memory if the model has at most 256 experts.
        max_seq_len: Keep only the positions below this. Later rows are not decoded.
        size_hint: The body's Content-Length, if known. It only sizes allocations: a wrong one changes no result.
        threads: How many threads may decode a large piece. One of up to 256 KiB never starts a thread.
        max_bytes: The most that one choice's routing may take once decoded.

    Returns:
        A `Reply`, whose `sample` and `samples` give the tokens with their routing.

    Raises:
        FormatError: `source` is cut off, is not a reply, or is the server's error.
        LimitError: The routing is above `max_bytes`, or the JSON nests too deeply.

    Example:
        >>> read(b'{"prompt_ids": [6], "completion_ids": [7], "routed_experts": [[[0, 1]]]}').sample().token_ids
        array([6, 7], dtype=int32)
    """
    is_whole_json = type(source) is bytes and source.startswith(JSON_OPENINGS)
    if is_whole_json or _is_one_parsed_reply(source):
        options = _core.Options(
            layout=layout, dtype=dtype, max_seq_len=max_seq_len, threads=threads, max_bytes=max_bytes
        )
        if not is_whole_json:
            return Reply(detach(find_choices(source), options), partial(as_json, record_of(source)), options)
        document = _core.Document(source)
        choices = parse_in_place(document, options, lambda parsed: decode_payloads(find_choices(parsed), options))
        return Reply(choices, partial(as_json, document.without_routing()), options)

    if isinstance(source, BODY_TYPES):
        source, size_hint = [source if isinstance(source, str) else in_utf8(source)], size_hint or len(source)
    elif hasattr(source, "readinto"):
        source = _pieces_of_file(source)
    reader = Reader(
        layout=layout, dtype=dtype, max_seq_len=max_seq_len, size_hint=size_hint, threads=threads, max_bytes=max_bytes
    )
    for item in source:
        reader._add(item)
    return reader.finish()


async def aread(
    source: AsyncIterable[Any],
    *,
    layout: MoeLayout | None = None,
    dtype: DTypeLike = "int16",
    max_seq_len: int | None = None,
    size_hint: int | None = None,
    threads: int | None = None,
    max_bytes: int = 4 << 30,
) -> Reply:
    """Read a reply once from an async client. The options, the result and the errors are those of `read`.

    Args:
        source: An async iterable of a body's pieces, or of a stream's parsed chunks.

    Example:
        With aiohttp, `reply = await aread(response.content.iter_any(), size_hint=response.content_length)`.
    """
    if not isinstance(source, AsyncIterable):
        raise TypeError(
            f"source must be an async iterable, such as response.content.iter_any() or response.aiter_bytes(), "
            f"got {type(source).__name__}. For anything else, use read"
        )
    reader = Reader(
        layout=layout, dtype=dtype, max_seq_len=max_seq_len, size_hint=size_hint, threads=threads, max_bytes=max_bytes
    )
    # A stream that can be read, such as aiohttp's `response.content`, iterates by lines, and refuses long ones.
    if iscoroutinefunction(read_some := getattr(source, "read", None)):
        while piece := await read_some(_PIECE):
            reader.feed(piece)
    else:
        async for item in source:
            reader._add(item)
    return reader.finish()


def from_response(
    response: Any,
    *,
    choice: int = 0,
    start: int | None = None,
    prompt_len: int | None = None,
    completion_len: int | None = None,
    required: bool = False,
    **options: Unpack[DecodeKeywords],
) -> RoutedExperts | None:
    """One choice's routing: a row for each position from `start` on, checked against the token counts.

    For several choices, for the token ids, or for a body that is still arriving, use `read`.

    Args:
        response: A raw body (`bytes` is fastest), parsed JSON, an SDK object or an in-process engine's output.
        choice: The `index` of the choice.
        start: The first position that the request asked for. By default the reply's echo of it, or else 0.
        prompt_len: The number of prompt tokens, if the reply does not state it. One that contradicts the reply
            is accepted only if the number of rows confirms it exactly.
        completion_len: The number of completion tokens, a stop token included, if the reply does not state it.
        required: Whether a reply without routing is an error.
        **options: `layout` (which SGLang's form needs), `dtype`, `max_seq_len`, `pad`, `on_missing`,
            `allow_surplus`, `threads` and `max_bytes`.

    Returns:
        The rows, which end with a filler row for the last token. None only for a reply that has no routing.

    Raises:
        FormatError: `response` is not a reply, is a server's error, or holds routing that cannot be read.
        AlignmentError: The rows do not match the token counts, or a count is unknown.
        MissingRoutingError: Routing is `required` and absent, or the reply holds only another choice's.
        InvalidRoutingError: An expert id is out of range.
        LimitError: The result would be larger than `max_bytes`.

    Example:
        >>> choice = {"token_ids": [7, 8], "routed_experts": [[[0, 1]], [[2, 3]]]}
        >>> from_response({"prompt_token_ids": [6], "choices": [choice]})
        RoutedExperts(shape=(3, 1, 2), dtype='int16', start=0, padding=1)
    """
    checked = _core.Options(**options) if options else DEFAULTS

    def routing_in(parsed: Any) -> RoutedExperts | None:
        found = pick(find_choices(parsed, only=choice), choice)
        return routing_of(found, (prompt_len, completion_len, start), required, checked)

    if isinstance(response, BODY_TYPES):
        return parse_in_place(_core.Document(whole_utf8(response)), checked, routing_in)
    return routing_in(response)


def from_stream(
    events: Body | Iterable[Any],
    *,
    choice: int = 0,
    start: int | None = None,
    prompt_len: int | None = None,
    completion_len: int | None = None,
    required: bool = False,
    **options: Unpack[DecodeKeywords],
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
    if not isinstance(events, (*BODY_TYPES, Iterable)):
        raise TypeError(
            f"events must be SSE text or an iterable, got {type(events).__name__}. "
            "Give an async stream to aread, and a whole reply to from_response"
        )
    for_routing: Any = dict(options)
    for_read = {name: for_routing.pop(name) for name in _READ_OPTIONS if name in for_routing}
    # `read` would take a list of SGLang's chunks for its list of choices.
    reply = read(iter(events) if isinstance(events, list) else events, **for_read)
    return reply.routing(
        choice, start=start, prompt_len=prompt_len, completion_len=completion_len, required=required, **for_routing
    )


def find_payloads(response: Any, *, choice: int = 0) -> tuple[Payload | None, Payload | None]:
    """One choice's routing as the server sent it, for a proxy or a framework that passes it on undecoded.

    Args:
        response: Parsed JSON, as from `loads`, or any other parsed reply that `read` takes.
        choice: The `index` of the choice.

    Returns:
        The prompt part of the split form, and the completion part or the whole. Each is None if it is absent.

    Raises:
        RoutingError: `read` would refuse to give this choice routing, whatever its rows.

    Example:
        >>> find_payloads({"choices": [{"message": {"routed_experts": "AAAA"}}]})
        (None, 'AAAA')
    """
    found = pick(find_choices(response, only=choice), choice)
    has_routing(found, required=False)
    return found.prompt_payload, found.payload


def _pieces_of_file(file: Any) -> Iterator[Body]:
    """A file in UTF-8 is read a piece at a time. One in another encoding is converted whole."""
    first = file.read(_PIECE)
    yield first if is_utf8(first) else in_utf8(first + file.read())
    yield from iter(partial(file.read, _PIECE), b"")


def _parts(piece: Body) -> Iterable[bytes | memoryview]:
    """The piece as flat bytes, in parts that are short enough to convert and to scan at once."""
    if type(piece) is bytes and len(piece) <= _LONGEST_PART:
        return (piece,)
    if isinstance(piece, str):
        return (piece[at : at + _PIECE].encode("utf-8", "surrogatepass") for at in range(0, len(piece), _PIECE))
    view = memoryview(piece)
    view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    return (view[at : at + _LONGEST_PART] for at in range(0, len(view), _LONGEST_PART))


def _usable_hint(size_hint: int | str | None) -> int | None:
    """The hint may be a header's text, or nonsense. It is only a hint, so it never fails the read."""
    try:
        size = int(size_hint or 0)
    except (ValueError, OverflowError):
        return None
    return size if 0 < size <= sys.maxsize else None


def _is_one_parsed_reply(source: Any) -> bool:
    if isinstance(source, BODY_TYPES) or hasattr(source, "readinto"):
        return False
    if isinstance(source, list):  # SGLang's list of choices, unless it holds pieces or chunks
        return bool(source) and not any(isinstance(item, BODY_TYPES) or is_chunk(item) for item in source)
    # Anything that cannot be iterated counts as a reply too, so that the error for a bad reply names its type.
    return not isinstance(source, Iterable) or isinstance(source, dict) or is_reply_object(source)
