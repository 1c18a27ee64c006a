"""Server-sent events, from pieces that may be cut at any byte."""

import codecs
from collections.abc import Iterator

from .body import Body

_FIELDS = (b"event", b"id", b"retry", b"")


class EventReader:
    def __init__(self) -> None:
        self._open_line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False
        self._has_events = False
        self._other: list[bytes] = []

    def feed(self, piece: Body) -> Iterator[bytes]:
        """The data of each event that `piece` completes."""
        text = piece.encode("utf-8", "surrogatepass") if isinstance(piece, str) else bytes(piece)
        if not text:
            return
        position = 1 if self._after_cr and text.startswith(b"\n") else 0
        self._after_cr = text.endswith(b"\r")
        # `find` is many times faster than `splitlines` over a line of routing text.
        next_cr = next_lf = -1
        while True:
            if next_cr < position:
                next_cr = _find(text, b"\r", position)
            if next_lf < position:
                next_lf = _find(text, b"\n", position)
            end = min(next_cr, next_lf)
            self._open_line.append(text[position:end])
            if end == len(text):
                return
            yield from self._end_line()
            position = end + (2 if text.startswith(b"\r\n", end) else 1)

    def finish(self) -> Iterator[bytes]:
        """The last event, which a saved stream may leave without its blank line."""
        yield from self._end_line()
        yield from self._end_line()

    def other_text(self) -> bytes:
        """What came in place of events, such as an error body. Empty if there were events."""
        return b"" if self._has_events else b"\n".join(self._other)

    def _end_line(self) -> Iterator[bytes]:
        line = b"".join(self._open_line).removeprefix(codecs.BOM_UTF8)
        self._open_line.clear()
        if line.startswith(b"data:"):
            self._data.append(line[6:] if line.startswith(b"data: ") else line[5:])
            self._has_events = True
        elif not line or line.isspace():
            data = b"\n".join(self._data)
            self._data.clear()
            if data and not data.isspace():
                yield data
        elif not self._has_events and line[:6].partition(b":")[0] not in _FIELDS:
            self._other.append(line)


def _find(text: bytes, byte: bytes, start: int) -> int:
    offset = text.find(byte, start)
    return len(text) if offset < 0 else offset
