"""A window on a long text, from which the front is taken as it is understood."""

import re
from collections.abc import Iterator

# Files that were joined with `cat` may have a byte order mark in the middle.
_BLANK = re.compile(rb"(?:\s++|\xef\xbb\xbf)*+")
_MAX_DEPTH = 256
_HEAD_BYTES = 1 << 16


def _balanced(levels: int) -> bytes:
    """A pattern for text that leaves the depth of nesting as it was, with up to `levels` of brackets inside it.

    It lets the regex engine pass over logprobs and lists of ids, which is many times faster than a loop in Python.
    It stops at a long string, for which `find` is faster, and at a bracket that begins a line, which may show damage.
    """
    plain_or_short_string = rb'[^"\[\]{}]++|"[^"\\\n]{0,64}+(?:\\.[^"\\\n]{0,64}+){0,8}+"'
    nested = rb"|(?<!\n)[\[{]%b[\]}]" % _balanced(levels - 1) if levels else b""
    return b"(?:%b%b)*+" % (plain_or_short_string, nested)


_SAME_DEPTH = re.compile(_balanced(4))


class Text:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._window = bytearray()
        self.line = 1
        self.column = 0

    def peek(self, size: int) -> bytes:
        """The next bytes, as far as the end of their line. Empty at the end of the text."""
        while len(self._window) < size and b"\n" not in self._window and self._read_more():
            pass
        head, newline, _ = self._window[:size].partition(b"\n")
        return bytes(head + newline)

    def take(self, size: int) -> bytes:
        with memoryview(self._window) as view:
            taken = view[:size].tobytes()
        del self._window[:size]
        if b"\n" in taken:
            self.line += taken.count(b"\n")
            self.column = len(taken) - taken.rindex(b"\n") - 1
        else:
            self.column += len(taken)
        return taken

    def take_line(self) -> bytes:
        return self.take(self._measure_line() + 1)

    def take_line_if_it_ends_with(self, end: bytes) -> bytes | None:
        """The line without the white space at its end, or None if it ends otherwise and has not been taken."""
        size = self._measure_line()
        tail = self._window[max(0, size - 64) : size]
        return self.take(size - len(tail) + len(tail.rstrip())) if tail.rstrip().endswith(end) else None

    def skip_line(self) -> bytes:
        """Drops a line of any length, and gives its first part."""
        head = self.peek(_HEAD_BYTES)
        while (end := self._window.find(b"\n")) < 0:
            self.take(len(self._window))
            if not self._read_more():
                break
        self.take(end + 1)
        return head

    def skip_blanks(self) -> bytes:
        """Gives the next byte that is not white space, without taking it. Empty at the end of the text."""
        while self.peek(3) and (size := self._run_length(_BLANK, 0)):
            self.take(size)
        return self.peek(1)

    def measure_value(self) -> tuple[int, bool]:
        """The size of the JSON object or list at the front, and whether it is complete.

        This only matches brackets, and the parser checks the rest. It gives up at the first sign of damage, which
        after a cut-off line of JSON Lines comes within two more lines, so that little has to be held.
        """
        window, position, depth = self._window, 1, 1
        while depth:
            position += self._run_length(_SAME_DEPTH, position)
            if position == len(window):
                if not self._read_more():
                    return position, False
            elif window[position] == ord('"'):
                position, is_closed = self._end_of_string(position + 1)
                if not is_closed:
                    return position, False
            elif window[position] in b"]}":
                position, depth = position + 1, depth - 1
            elif depth < _MAX_DEPTH and window[max(0, position - 64) : position].rstrip()[-1:] in b"[,:":
                position, depth = position + 1, depth + 1
            else:
                return position + 1, False
        return position, True

    def front(self, size: int) -> bytes:
        """The next bytes, which `measure_value` has read, without taking them."""
        return bytes(self._window[:size])

    def _measure_line(self) -> int:
        searched = 0
        while (end := self._window.find(b"\n", searched)) < 0:
            searched = len(self._window)
            if not self._read_more():
                return searched
        return end

    def _end_of_string(self, position: int) -> tuple[int, bool]:
        window = self._window
        while True:
            quote = window.find(b'"', position)
            end = len(window) if quote < 0 else quote
            if (newline := window.find(b"\n", position, end)) >= 0:  # no JSON string holds one
                return newline, False
            if quote < 0:
                position = end
                if not self._read_more():
                    return end, False
                continue
            while window[end - 1] == ord("\\"):
                end -= 1
            position = quote + 1
            if (quote - end) % 2 == 0:  # after an odd number of backslashes, a quote is part of the string
                return position, True

    def _run_length(self, pattern: re.Pattern[bytes], position: int) -> int:
        match = pattern.match(self._window, position)
        return match.end() - position if match else 0

    def _read_more(self) -> bool:
        piece = next(self._pieces, b"")
        self._window += piece
        return bool(piece)
