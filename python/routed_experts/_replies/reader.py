"""Reads a reply once, as it arrives."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _core
from .._model.errors import RoutingError
from .body import BODY_TYPES, Body, loads, parse_document
from .choices import Choices
from .envelope import is_chunk, is_reply_object
from .fold import StreamFold
from .pieces import Pieces
from .places import without_routing
from .reply import Reply
from .stream import fold_document

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from .._model.layout import MoeLayout
    from .._model.options import Options

_FILE_PIECE = 256 << 10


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
        self._options: Options = {
            "layout": layout,
            "dtype": dtype,
            "max_seq_len": max_seq_len,
            "threads": threads,
            "max_bytes": max_bytes,
        }
        self._pieces = Pieces(_core.Options(**self._options), _usable_hint(size_hint))
        self._fold = StreamFold()
        self._chunks: list[Any] = []
        """For `Reply.json`: each chunk of a stream, parsed or as JSON without its routing text."""
        self._has_text = False
        self._is_open = True

    def feed(self, piece: Body) -> None:
        """Take the next piece of the body, which may be cut at any byte.

        Args:
            piece: Bytes or text. It is not kept, so its buffer may be reused.

        Raises:
            LimitError: The routing so far is above `max_bytes`, or the JSON nests too deeply.
            FormatError: An event of a stream is damaged, or is the server's error.
            RoutingError: The reader has finished, or has failed before.
        """
        if not isinstance(piece, BODY_TYPES):
            raise TypeError(f"piece must be bytes or str, got {type(piece).__name__}")
        self._close()
        self._has_text = True
        for document in self._pieces.feed(piece):
            self._add_event(document)
        self._is_open = True

    def finish(self) -> Reply:
        """End the body.

        Returns:
            The reply, which can then be asked for each choice's routing.

        Raises:
            FormatError: The body is cut off, is not a reply, or is the server's error.
            RoutingError: The reader has finished, or has failed before.
        """
        self._close()
        for document in self._pieces.finish() if self._has_text or not self._chunks else ():
            if document.event is None and not self._chunks:
                choices = Choices(parse_document(document, read_tokens=True))
                return Reply(choices, partial(_plain, document.json), self._options)
            self._add_event(document)
        self._fold.finish()
        return Reply(self._fold, partial(_plain_chunks, self._chunks), self._options)

    def _close(self) -> None:
        """Each step closes the reader and only success opens it again, so that no piece can go missing unseen."""
        if not self._is_open:
            raise RoutingError("this Reader has finished or failed: each reply needs a new one")
        self._is_open = False

    def _add_event(self, document: _core.Document) -> None:
        if fold_document(self._fold, document, read_tokens=True):
            self._chunks.append(document.json)

    def _add(self, item: Any) -> None:
        if isinstance(item, BODY_TYPES):
            self.feed(item)
        else:
            self._fold.add(item)
            self._chunks.append(item)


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
    """Read a reply once, whole or streamed, and decode its routing as it arrives.

    Args:
        source: A body as bytes or text, a binary file, or an iterable of a body's pieces, cut anywhere. Its first
            bytes tell JSON from server-sent events. Or anything parsed that `from_response` or `from_stream` takes.
        layout: The model's layout. SGLang's form needs it, and any other form is checked against it.
        dtype: "int16", or "uint8" for half the memory if the model has at most 256 experts.
        max_seq_len: Keep only the positions below this. Later rows are not decoded.
        size_hint: The body's Content-Length, if known. It only sizes allocations: a wrong one changes no result.
        threads: How many threads may decode a large piece. One of up to 256 KiB never starts a thread.
        max_bytes: The most that one choice's routing may take once decoded.

    Returns:
        A `Reply`, to be asked for each choice's `sample` or `routing`.

    Raises:
        FormatError: `source` is cut off, is not a reply, or is the server's error.
        LimitError: The routing is above `max_bytes`, or the JSON nests too deeply.

    Example:
        >>> read(b'{"prompt_ids": [6], "completion_ids": [7], "routed_experts": [[[0, 1]]]}').sample().token_ids
        array([6, 7], dtype=int32)
    """
    if size_hint is None and isinstance(source, BODY_TYPES):
        size_hint = len(source)
    reader = Reader(
        layout=layout, dtype=dtype, max_seq_len=max_seq_len, size_hint=size_hint, threads=threads, max_bytes=max_bytes
    )
    if isinstance(source, BODY_TYPES):
        source = [source]
    elif hasattr(source, "readinto"):
        source = iter(partial(source.read, _FILE_PIECE), b"")
    elif _is_one_parsed_reply(source):
        return Reply(Choices(source), partial(without_routing, source), reader._options)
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
    async for item in source:
        reader._add(item)
    return reader.finish()


def _usable_hint(size_hint: int | str | None) -> int | None:
    """A header's value may be text, or nonsense. Neither may fail the read."""
    try:
        size = int(size_hint or 0)
    except (ValueError, OverflowError):
        return None
    return size if 0 < size <= sys.maxsize else None


def _is_one_parsed_reply(source: Any) -> bool:
    if isinstance(source, list):  # SGLang's list of choices, unless it holds pieces or chunks
        return bool(source) and not any(isinstance(item, BODY_TYPES) or is_chunk(item) for item in source)
    # Anything that cannot be iterated is taken for a reply too, so that it is refused by its name.
    return not isinstance(source, Iterable) or isinstance(source, dict) or is_reply_object(source)


def _plain(chunk: Any) -> Any:
    return without_routing(loads(chunk) if isinstance(chunk, bytes) else chunk)


def _plain_chunks(chunks: list[Any]) -> list[Any]:
    return list(map(_plain, chunks))
