"""Reads a text that may be larger than memory, holding only the part that is being looked at."""

import json
import re
from collections.abc import Iterator
from typing import Any

# How many characters a pattern may need to see before it matches.
_LOOKAHEAD = 1024
_LONGEST_LINE = 256 << 20
# Files that were joined with `cat` may have a byte order mark in the middle.
_BLANK = re.compile(r"[ \t\r\n\ufeff]*")
_DECODER = json.JSONDecoder()


class Window:
    """Consumes a text from the front, and counts lines.

    If reading fails, as it does on a cut-off gzip file, the error is raised only after the text before it is used up.
    """

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text, self._at = "", 0
        self._last_value_size = 0
        self._error: Exception | None = None
        self.line, self.column = 1, 0

    def begins_with(self, pattern: re.Pattern[str], after: int = 0) -> bool:
        self._fill(after + _LOOKAHEAD)
        return pattern.match(self._text, self._at + after) is not None

    def next_character(self) -> str:
        """Skips white space, and gives what follows it without taking that. Empty at the end of the text."""
        while self._fill(_LOOKAHEAD) and (blank := _BLANK.match(self._text, self._at)) and blank[0]:
            self.take(len(blank[0]))
        if self._error and self._at == len(self._text):
            raise self._error
        return self._text[self._at : self._at + 1]

    def rest_of_line(self) -> str:
        """The text up to the next line break, without taking it. Empty if that is too far away."""
        held = 0
        while (end := self._text.find("\n", self._at + held)) < 0:
            held = len(self._text) - self._at
            if held > _LONGEST_LINE:
                return ""
            if self._fill(2 * held) == held:
                end = len(self._text)
                break
        return self._text[self._at : end]

    def json_value(self) -> tuple[Any, int] | None:
        """The JSON value at the front and its size, without taking it. None if it is damaged."""
        wanted = 2 * self._last_value_size  # so that most values are parsed at the first attempt
        while True:
            held = self._fill(wanted)
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error near the end of what is held may only mean that the rest has not been read yet.
                if error.pos < len(self._text) - _LOOKAHEAD and not error.msg.startswith("Unterminated string"):
                    return None
            except (ValueError, RecursionError):
                return None
            else:
                self._last_value_size = end - self._at
                return value, self._last_value_size
            if held < wanted:
                if self._error:
                    raise self._error
                return None
            wanted = 3 * held + 1

    def take(self, size: int) -> str:
        taken = self._text[self._at : self._at + size]
        self._at += len(taken)
        if (newline := taken.rfind("\n")) >= 0:
            self.line, self.column = self.line + taken.count("\n"), len(taken) - newline - 1
        else:
            self.column += len(taken)
        return taken

    def take_through(self, boundary: re.Pattern[str]) -> Iterator[str]:
        """The text up to the end of the first match, or else all the rest, in parts."""
        while (found := boundary.search(self._text, self._at)) is None:
            yield self.take(max(0, len(self._text) - self._at - _LOOKAHEAD))
            if self._fill(_LOOKAHEAD + 1) <= _LOOKAHEAD:
                if (found := boundary.search(self._text, self._at)) is None and self._error:
                    raise self._error
                break
        yield self.take((found.end() if found else len(self._text)) - self._at)

    def _fill(self, size: int) -> int:
        """Reads on until `size` characters are held or the text ends, and gives how many are held."""
        held, parts = len(self._text) - self._at, []
        try:
            while held < size and (piece := next(self._pieces, None)) is not None:
                parts.append(piece)
                held += len(piece)
        except Exception as error:
            self._error = error
        if parts:
            self._text, self._at = "".join([self._text[self._at :], *parts]), 0
        return held
