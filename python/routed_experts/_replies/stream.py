"""From a streamed reply to token-aligned routing."""

import sys
from collections.abc import Iterable
from typing import Any, Unpack

from .. import _core
from .._model.errors import FormatError
from .._model.options import Options
from .._model.routing import RoutedExperts
from .aligning import routing_of
from .body import BODY_TYPES, Body, parse_document
from .envelope import is_reply_or_error
from .fold import StreamFold
from .pieces import Pieces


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
    if isinstance(events, BODY_TYPES):
        events = [events]
    elif isinstance(events, dict) or not isinstance(events, Iterable):
        raise TypeError(
            f"events must be SSE text or an iterable, got {type(events).__name__}. "
            "Give an async stream to aread, and a whole reply to from_response"
        )
    # Here `max_bytes` bounds only the result, which a start can make smaller than what arrives.
    arriving: Options = {**options, "max_bytes": sys.maxsize}
    fold, pieces, has_text = StreamFold(), Pieces(_core.Options(**arriving)), False
    for piece in events:
        if isinstance(piece, BODY_TYPES):
            has_text = True
            for document in pieces.feed(piece):
                fold_document(fold, document, read_tokens=False)
        else:
            fold.add(piece)
    for document in pieces.finish() if has_text else ():
        fold_document(fold, document, read_tokens=False)
    fold.finish()
    return routing_of(fold.pick(choice), (prompt_len, completion_len, start), required, options, settings)


def fold_document(fold: StreamFold, document: _core.Document, *, read_tokens: bool) -> bool:
    """Adds an event to `fold`, and says whether it was a chunk of the reply."""
    fold.mark_text()
    if document.event is None:  # a whole reply or an error body, sent in place of events
        if not document.json:
            return False
        fold.add(parse_document(document, read_tokens=read_tokens))
        fold.mark_done()
        return True
    if len(document.json) < 16 and document.json.strip() == b"[DONE]":
        fold.mark_done()
        return False
    # Servers and proxies keep a connection alive with events of other names, which may hold anything.
    may_be_ping = document.event not in ("", "message", "error")
    if may_be_ping and not document.json.lstrip().startswith(b"{"):
        return False
    try:
        chunk = parse_document(document, read_tokens=read_tokens)
    except FormatError as error:
        if document.event != "error":
            raise FormatError(f"an event of the stream is cut off or lacks its line ends: {error.problem}") from None
        chunk = document.json.decode(errors="replace")
    if not is_reply_or_error(chunk) and document.event == "error":
        chunk = {"error": chunk or "no reason given"}
    elif may_be_ping and not is_reply_or_error(chunk):
        return False
    fold.add(chunk)
    return True
