"""Reads a reply once, from wherever it is."""

from __future__ import annotations

import io
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _core
from .._model.errors import RoutingError
from .body import BODY_TYPES, Body, is_event_stream, loads, to_utf8
from .parsed import is_whole_reply, streamed_reply, whole_reply

if TYPE_CHECKING:
    from collections.abc import AsyncIterable

    from numpy.typing import DTypeLike

    from .._model.layout import MoeLayout
    from .._model.options import Options
    from .reply import Reply

_FILE_PIECE = 256 << 10


class Reader:
    """Reads one reply, JSON or server-sent events, from pieces that are pushed to it. The options are `read`'s."""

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
        _core.Options(**self._options)
        self._pieces: list[bytes] = []
        self._chunks: list[Any] = []
        self._is_finished = False

    def feed(self, piece: Body) -> None:
        """Takes the next piece of the body, cut anywhere. The caller may reuse its buffer afterwards."""
        if self._is_finished:
            raise RoutingError("this Reader has finished: each reply needs a new one")
        if not isinstance(piece, BODY_TYPES):
            raise TypeError(f"piece must be bytes or str, got {type(piece).__name__}")
        self._pieces.append(piece.encode("utf-8", "surrogatepass") if isinstance(piece, str) else bytes(piece))

    def finish(self) -> Reply:
        """Ends the body, and gives the `Reply`."""
        self._is_finished = True
        if self._chunks:
            return streamed_reply([*self._chunks, *self._pieces], self._options)
        body = to_utf8(b"".join(self._pieces))
        if is_event_stream(body):
            return streamed_reply(body, self._options)
        return whole_reply(loads(body), self._options)

    def _add(self, item: Any) -> None:
        if isinstance(item, BODY_TYPES):
            self.feed(item)
        else:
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
    """Reads a reply once: anything that `from_response` or `from_stream` takes, a binary file, or pieces of a body."""
    reader = Reader(
        layout=layout, dtype=dtype, max_seq_len=max_seq_len, size_hint=size_hint, threads=threads, max_bytes=max_bytes
    )
    if isinstance(source, BODY_TYPES):
        source = [source]
    elif isinstance(source, (io.RawIOBase, io.BufferedIOBase)):
        source = iter(partial(source.read, _FILE_PIECE), b"")
    elif is_whole_reply(source):
        return whole_reply(source, reader._options)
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
    """`read` for an async iterable of a body's pieces, or of parsed chunks."""
    reader = Reader(
        layout=layout, dtype=dtype, max_seq_len=max_seq_len, size_hint=size_hint, threads=threads, max_bytes=max_bytes
    )
    async for item in source:
        reader._add(item)
    return reader.finish()
