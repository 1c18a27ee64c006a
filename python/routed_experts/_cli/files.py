"""Replies from files as people save them: JSON, JSON Lines or SSE, in any Unicode encoding."""

import codecs
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from .._model.errors import FormatError, RoutingError
from .._model.options import DEFAULTS
from .._replies.body import is_event_stream, parse, to_utf8
from .._replies.stream import Stream, is_partial_chunk

_parse = partial(parse, options=DEFAULTS, routing_only=True)


@dataclass
class SavedReply:
    label: str
    load: Callable[[], Any]
    """Gives parsed JSON or a `Stream`. Deferred, so that one bad line need not end a file."""


def read_replies(name: str, on_bytes: Callable[[int], None] = lambda _: None) -> Iterator[SavedReply]:
    """At least one reply. JSON Lines are read a line at a time."""
    label = "standard input" if name == "-" else name
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        try:
            lines = _utf8_lines(file, on_bytes)
            number, first = next(((number, line) for number, line in lines if line.strip()), (0, b""))
        except FormatError as error:
            raise FormatError(f"{label}: {error}") from None
        rest = (line for _, line in lines)
        if is_event_stream(first):
            yield SavedReply(label, partial(Stream, chain([first], rest), DEFAULTS))
            return
        try:
            reply = _parse(first)
        except RoutingError:  # one document over many lines, or no JSON at all
            yield SavedReply(label, partial(_parse, b"".join([first, *rest])))
            return
        others = ((number, line) for number, line in lines if line.strip())
        if is_partial_chunk(reply):
            chunks = (_parse(line) for _, line in others if line.strip() != b"[DONE]")
            yield SavedReply(label, partial(Stream, chain([reply], chunks), DEFAULTS))
            return
        second = next(others, None)
        yield SavedReply(f"{label}:{number}" if second else label, lambda: reply)
        for number, line in chain([second] if second else [], others):
            yield SavedReply(f"{label}:{number}", partial(_parse, line))


def _utf8_lines(file: BinaryIO, on_bytes: Callable[[int], None]) -> Iterator[tuple[int, bytes]]:
    head = file.readline()
    if json.detect_encoding(head) not in ("utf-8", "utf-8-sig"):
        whole = head + file.read()
        on_bytes(len(whole))
        yield from enumerate(io.BytesIO(to_utf8(whole)), 1)
        return
    for number, line in enumerate(chain([head], file), 1):
        on_bytes(len(line))
        yield number, line.removeprefix(codecs.BOM_UTF8)
