"""Has the core parse a body or a server-sent event, and explains input that is not JSON."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from .. import _core
from .._values.errors import FormatError, RoutingError
from .envelope import is_reply_or_error
from .merge import Stream
from .places import without_routing

Bytes: TypeAlias = bytes | bytearray | memoryview
Body: TypeAlias = Bytes | str
BODY_TYPES = (bytes, str, bytearray, memoryview)
# A body that begins with one of these is JSON in UTF-8.
JSON_OPENINGS = (b'{"', b"[{", b"{\n ", b"[\n ")
Result = TypeVar("Result")

_JSON_START = re.compile(rb'\{\s*(?:["}]|$)|\[\s*(?:[]["{\d-]|null|true|false|$)|"')
_SSE_LINE = re.compile(rb"(?:data|event|id|retry)?:")
_HTML_TITLE = re.compile(rb"<title>([^<]{1,120})<", re.IGNORECASE)
_LONGEST_QUOTE = 200


def loads(body: Body) -> Any:
    """Parse JSON as `json.loads` does, but leave routing text as memoryviews of the body.

    Args:
        body: The JSON, in any Unicode encoding. UTF-8 `bytes` are read in place, and anything else is copied.

    Returns:
        The parsed value. Its views keep the whole body alive.

    Raises:
        FormatError: The body is cut off or is not JSON.
        LimitError: It nests deeper than 200 levels.

    Example:
        >>> bytes(loads(b'{"routed_experts": "AAAA"}')["routed_experts"])
        b'AAAA'
    """
    text = whole_utf8(body)
    try:
        return _core.loads(text)
    except FormatError as error:
        raise _error_naming_the_content(text) or error from None


def as_json(record: Any) -> Any:
    """What `Reply.json` gives for a parsed reply or chunk, or for the JSON text of one."""
    return without_routing(loads(bytes(record)) if isinstance(record, (bytes, _core.OwnedBytes)) else record)


def is_utf8(head: bytes) -> bool:
    """Whether JSON that begins with these bytes is UTF-8, with or without a byte order mark."""
    return json.detect_encoding(head[:4]).startswith("utf-8")


def in_utf8(body: Bytes) -> Bytes:
    """A whole body in UTF-8 without a byte order mark, which is all that the core reads."""
    if (encoding := json.detect_encoding(bytes(body[:4]))) == "utf-8":
        return body
    try:
        return bytes(body).decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise FormatError(f"the body is cut off or is not valid {encoding}: {error.reason}") from None


def whole_utf8(body: Body) -> bytes:
    """The body as UTF-8 `bytes`. Any other buffer is copied, since it could change while it is read."""
    if type(body) is bytes and body.startswith(JSON_OPENINGS):
        return body
    if not isinstance(body, BODY_TYPES):
        raise TypeError(f"body must be bytes or str, got {type(body).__name__}")
    if isinstance(body, memoryview) and type(body.obj) is bytes and body.c_contiguous and body.nbytes == len(body.obj):
        body = body.obj
    return bytes(in_utf8(body.encode("utf-8", "surrogatepass") if isinstance(body, str) else bytes(body)))


def parse(document: _core.Document, options: _core.Options, guess: bool = False) -> Any:
    try:
        return document.parse(options, guess)
    except FormatError as error:
        raise _error_naming_the_content(document.json) or error from None


def parse_in_place(document: _core.Document, options: _core.Options, use: Callable[[Any], Result]) -> Result:
    """Parses a body without copying its routing text, and returns `use(parsed)`.

    Searching for the end of long routing text takes about as long as decoding it. So the parser guesses
    the end, and `use` confirms it by decoding. If a guess was wrong, the result or the error is thrown away, and the
    body is parsed again without guessing.
    """
    parsed = parse(document, options, True)
    try:
        result = use(parsed)
    except RoutingError:
        if document.guessed_right(options):
            raise
    else:
        if document.guessed_right(options):
            return result
    return use(parse(document, options))


def add_event(stream: Stream, event: _core.Document, options: _core.Options) -> None:
    """Gives the stream a server-sent event, unless that only keeps the connection alive."""
    stream.needs_done = True
    if event.event is None:  # a whole reply or an error body, sent after parsed chunks
        if event.json:
            stream.add(parse(event, options), event.json)
            stream.is_done = True
        return
    data = event.json.strip()
    if data == b"[DONE]":
        stream.is_done = True
        return
    # Servers and proxies send events of other names as pings, which may hold anything.
    may_be_ping = event.event not in ("", "message", "error")
    if (may_be_ping and not data.startswith(b"{")) or (event.event != "error" and re.fullmatch(rb"\{\s*\}", data)):
        return
    try:
        chunk = parse(event, options)
    except FormatError as error:
        if event.event != "error":
            raise FormatError(f"an event of the stream is cut off or lacks its line ends: {error.problem}") from None
        chunk = None
    if event.event == "error" and not is_reply_or_error(chunk):
        chunk = {"error": data.decode(errors="replace")}
    if not may_be_ping or is_reply_or_error(chunk):
        stream.add(chunk, event.json)


def _error_naming_the_content(body: bytes) -> FormatError | None:
    head = body[:4096].lstrip()
    if not head:
        return None if body.strip() else FormatError("expected JSON, but the body is empty")
    if head.startswith(b"\x1f\x8b"):
        return FormatError("expected JSON, got gzip data: decompress it first")
    if not is_utf8(body):
        encoding = json.detect_encoding(body[:4])
        return FormatError(f"a body in pieces must be UTF-8, got {encoding}. Pass it whole, or as an open file")
    if _JSON_START.match(head):
        return None
    if head.startswith(b"<"):
        title = _HTML_TITLE.search(head)
        named = f" titled {title[1].decode(errors='replace').strip()!r}" if title else ""
        return FormatError(f"expected JSON, got an HTML page{named}. A proxy or gateway answered with an error page")
    if head.startswith(b"HTTP/"):
        return FormatError("expected JSON, got HTTP headers: save the body alone")
    if _SSE_LINE.match(head):
        return FormatError("expected JSON, got a stream of server-sent events", remedy="from_stream")
    text = head[:_LONGEST_QUOTE].rstrip().decode(errors="replace")
    return FormatError(f"the body is not valid JSON. It reads: {text!r}")
