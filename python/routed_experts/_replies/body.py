"""From the bytes of a reply to Python objects."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from .. import _core
from .._model.errors import FormatError, LimitError
from .._model.options import DEFAULTS

Body: TypeAlias = bytes | bytearray | memoryview | str
BODY_TYPES = (bytes, str, bytearray, memoryview)

_SSE_LINE = re.compile(rb"\s*(?:data|event|id|retry)?:")
_HTML_TITLE = re.compile(rb"<title>([^<]{1,120})<", re.IGNORECASE)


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
    return parse(body, DEFAULTS, routing_only=False)


def parse(body: Body, options: _core.Options, *, routing_only: bool, guesses: list[_core.Text] | None = None) -> Any:
    """With `routing_only`, token ids become ranges, logprobs None, and nested lists of routing a `Source`.

    Given `guesses`, the end of long routing text is guessed, and the caller must confirm each text added to it.
    """
    if type(body) is not bytes or not body.startswith((b'{"', b"[{")):
        body = to_utf8(body)
    try:
        return _core.parse_json(body, routing_only, guesses, options)
    except UnicodeError:
        return _parse_leniently(body, memoryview)
    except FormatError as error:
        raise _what_came_instead(body) or error from None


def parse_document(document: _core.Document, *, read_tokens: bool) -> Any:
    """As `parse` with `routing_only`, for a body or an event whose routing text was decoded as it arrived."""
    try:
        return document.parse(read_tokens)
    except UnicodeError:
        return _parse_leniently(document.json, document.text)
    except FormatError as error:
        raise _what_came_instead(document.json) or error from None


def to_utf8(body: Body) -> bytes:
    """UTF-8 without a BOM. Anything but `bytes` is copied, since it could change while it is read."""
    if isinstance(body, str):
        return body.removeprefix("\ufeff").encode("utf-8", "surrogatepass")
    if not isinstance(body, (bytes, bytearray, memoryview)):
        raise TypeError(f"body must be bytes or str, got {type(body).__name__}")
    if isinstance(body, memoryview) and type(body.obj) is bytes and body.c_contiguous and body.nbytes == len(body.obj):
        body = body.obj
    data = bytes(body)
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return data
    try:
        return to_utf8(data.decode(encoding, "surrogatepass"))
    except UnicodeDecodeError as error:
        raise FormatError(f"the body is cut off or is not valid {encoding}: {error.reason}") from None


def is_event_stream(body: bytes) -> bool:
    return _SSE_LINE.match(body) is not None


def _what_came_instead(body: bytes) -> FormatError | None:
    head = body[:4096].lstrip()
    if not head and not body.strip():
        return FormatError("expected JSON, but the body is empty")
    if head.startswith(b"<"):
        title = _HTML_TITLE.search(head)
        named = f" titled {title[1].decode(errors='replace').strip()!r}" if title else ""
        return FormatError(f"expected JSON, got an HTML page{named}. A proxy or gateway answered with an error page")
    if head.startswith(b"\x1f\x8b"):
        return FormatError("expected JSON, got gzip data: decompress it first")
    if head.startswith(b"HTTP/"):
        return FormatError("expected JSON, got HTTP headers: save the body alone")
    if is_event_stream(head):
        return FormatError("expected JSON, got a stream of server-sent events", remedy="from_stream")
    return None


def _parse_leniently(body: bytes, as_text: Callable[[bytes], Any]) -> Any:
    """The slow way, for the lone surrogates that `json.loads` accepts and jiter does not."""

    def convert(value: Any, path: tuple[str | None, ...]) -> Any:
        if isinstance(value, dict):
            return {key: convert(member, (*path, key)) for key, member in value.items()}
        if isinstance(value, list):
            return [convert(item, (*path, None)) for item in value]
        if isinstance(value, str) and _core.is_routing_text(path):
            return as_text(value.encode("utf-8", "surrogatepass"))
        return value

    try:
        return convert(json.loads(body.decode("utf-8", "surrogatepass")), ())
    except RecursionError:
        raise LimitError("the body nests too deeply") from None
    except ValueError as error:
        raise FormatError(f"the body is cut off or is not valid JSON: {error}") from None
