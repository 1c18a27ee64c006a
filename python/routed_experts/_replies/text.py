"""The one place where bytes in any Unicode encoding become UTF-8, which is all that the core reads."""

import codecs
import json
import string

from .._values.errors import FormatError

# How many bytes `json.detect_encoding` looks at.
_SIGNATURE_BYTES = 4


class Utf8:
    """Converts a text that comes in pieces, cut at any byte, to UTF-8 without a byte order mark."""

    __slots__ = ("_decoder", "_encoding", "_head")

    def __init__(self) -> None:
        self._head = b""
        self._encoding: str | None = None
        self._decoder: codecs.IncrementalDecoder | None = None

    def convert(self, piece: bytes | memoryview, *, is_last: bool = False) -> bytes | memoryview:
        """The next part of the text. A piece of plain UTF-8 comes back as it is, unchecked and not copied."""
        if self._encoding is None:
            piece = self._head + piece if self._head else piece
            if len(piece) < _SIGNATURE_BYTES and not is_last:
                self._head = bytes(piece)
                return b""
            head = bytes(piece[:_SIGNATURE_BYTES])
            self._encoding = json.detect_encoding(head)
            # A log whose first line is damaged by zero bytes only looks like UTF-16: real JSON begins in ASCII.
            if "utf-8" in self._encoding or head.decode(self._encoding, "replace")[:1] not in string.printable:
                piece = piece[len(codecs.BOM_UTF8) :] if head.startswith(codecs.BOM_UTF8) else piece
            else:
                self._decoder = codecs.getincrementaldecoder(self._encoding)("surrogatepass")
        if self._decoder is None:
            return piece
        try:
            return self._decoder.decode(piece, is_last).encode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            raise FormatError(f"the body is cut off or is not valid {self._encoding}: {error.reason}") from None
