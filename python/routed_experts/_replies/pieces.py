"""From the pieces of a body, in any Unicode encoding, to the JSON documents that they complete."""

import codecs
import json
from collections.abc import Iterable, Iterator

from .. import _core
from .._model.errors import FormatError
from .body import Body

# What `json.detect_encoding` looks at.
_SIGNATURE_BYTES = 4
_CHARACTERS_AT_A_TIME = 256 << 10


class Pieces:
    """The core reads UTF-8 without a byte order mark, so anything else is converted on the way."""

    def __init__(self, options: _core.Options, size_hint: int | None = None) -> None:
        self._reader = _core.BodyReader(options, size_hint)
        self._head: bytes | None = b""
        """The first bytes, until there are enough of them to tell the encoding."""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._encoding = "utf-8"

    def feed(self, piece: Body) -> Iterable[_core.Document]:
        """The result must be used up before the next call."""
        if type(piece) is bytes and self._head is None and self._decoder is None:
            return self._reader.feed(piece)
        if not isinstance(piece, str):
            return self._feed_bytes(memoryview(piece))
        parts = (piece[at : at + _CHARACTERS_AT_A_TIME] for at in range(0, len(piece), _CHARACTERS_AT_A_TIME))
        return (document for part in parts for document in self.feed(part.encode("utf-8", "surrogatepass")))

    def finish(self) -> Iterator[_core.Document]:
        yield from self._release_head()
        yield from self._convert(memoryview(b""), is_last=True)
        yield from self._reader.finish()

    def _feed_bytes(self, piece: memoryview) -> Iterator[_core.Document]:
        piece = piece.cast("B") if piece.c_contiguous and piece.nbytes else memoryview(piece.tobytes())
        if self._head is not None:
            lacking = _SIGNATURE_BYTES - len(self._head)
            self._head, piece = self._head + piece[:lacking], piece[lacking:]
            if len(self._head) < _SIGNATURE_BYTES:
                return
            yield from self._release_head()
        yield from self._convert(piece)

    def _release_head(self) -> list[_core.Document]:
        head, self._head = self._head, None
        if head is None:
            return []
        self._encoding = json.detect_encoding(head)
        if not self._encoding.startswith("utf-8"):
            self._decoder = codecs.getincrementaldecoder(self._encoding)("surrogatepass")
        return self._convert(memoryview(head.removeprefix(codecs.BOM_UTF8)))

    def _convert(self, piece: memoryview, *, is_last: bool = False) -> list[_core.Document]:
        if self._decoder is None:
            return self._reader.feed(piece)
        try:
            text = self._decoder.decode(piece, is_last)
        except UnicodeDecodeError as error:
            raise FormatError(f"the body is cut off or is not valid {self._encoding}: {error.reason}") from None
        return self._reader.feed(text.encode("utf-8", "surrogatepass"))
