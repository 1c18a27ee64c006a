"""Cuts a text into JSON values and streams of events, however it is laid out. Damage loses only its own record."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .text import Text

_EVENT_FIELD = re.compile(rb"(?:data|event|id|retry)?:")
_LAST_EVENT = re.compile(rb"data: ?\[DONE\]")
_OPENERS = (b"{", b"[")
_LIST_OF_VALUES = re.compile(rb"\[\s*(?:\{(?!')|\[|$)")
# What may follow a value on its line: nothing, or the next value. The comma is for members copied out of a list.
_PROPER_END = re.compile(rb"\s*,?\s*(?:\xef\xbb\xbf)?(?:[\[{]|$)")
_QUOTED_BYTES = 4096


@dataclass
class Record:
    """Damaged text is "json" too, since the parser will say what is wrong. A "damaged list" says so in `text`."""

    kind: Literal["json", "events", "list start", "list end", "damaged list"]
    line: int
    text: bytes = b""


def records(text: Text) -> Iterator[Record]:
    """The members of a list at the top level come one by one, so that a list of any length streams."""
    previous = None
    line_of_last_object = None  # if it was all on one line
    while first := text.skip_blanks():
        if _EVENT_FIELD.match(text.peek(6)):
            events = _events(text)
            # Comments may follow the end of a stream.
            if previous != "events" or b"data:" in events.text:
                yield events
            previous = "events"
            continue
        if _LIST_OF_VALUES.match(text.peek(1024)):
            yield from _list(text)
        elif first in _OPENERS:
            line = text.line
            # In JSON Lines the line's end is the object's, which saves matching its brackets.
            is_next_line = first == b"{" and line_of_last_object == line - 1
            whole_line = text.take_line_if_it_ends_with(b"}") if is_next_line else None
            yield _value(text) if whole_line is None else Record("json", line, whole_line)
            line_of_last_object = line if text.line == line else None
        else:
            yield _other_text(text, is_preamble=previous is None)
        previous = "other"


def _value(text: Text) -> Record:
    line, column = text.line, text.column
    size, is_complete = text.measure_value()
    if not is_complete:
        return _damaged(text, size, column if text.peek(1024).strip() in _OPENERS else None)
    return Record("json", line, text.take(size) + _surplus_on_line(text))


def _surplus_on_line(text: Text) -> bytes:
    """Takes what should not follow a value, such as the members of an object that damage closed too soon."""
    if not _PROPER_END.match(text.peek(1024)):
        return text.skip_line()
    if text.peek(1) == b",":
        text.take(1)
    return b""


def _list(text: Text) -> Iterator[Record]:
    line = member_line = text.line
    text.take(1)
    yield Record("list start", line)
    while (first := text.skip_blanks()) in _OPENERS:
        member_line = text.line
        size, is_complete = text.measure_value()
        if is_complete:
            yield Record("json", member_line, text.take(size))
            if (first := text.skip_blanks()) != b",":
                break
            text.take(1)
        else:
            # Only if members have lines of their own is there a way to find the next one.
            yield _damaged(text, size, None if member_line == line else text.column)
            if member_line == line or not text.skip_blanks():
                yield Record("list end", line)
                return
    if first == b"]":
        last_line = text.line
        text.take(1)
        if _surplus_on_line(text):
            yield Record("damaged list", last_line, b"other text follows its end")
    elif first in (*_OPENERS, b""):
        yield Record("damaged list", member_line, b"it is cut off, or a comma is missing")
    else:
        yield Record("damaged list", text.line, b"a member is not a JSON object: " + text.skip_line()[:40].strip())
    yield Record("list end", line)


def _damaged(text: Text, size: int, column: int | None) -> Record:
    """Skips the line. With the `column` of a value that spans lines, skips on to the next value that starts there."""
    line, known = text.line, text.front(size)
    text.skip_line()
    if column is None:
        return Record("json", line, known.partition(b"\n")[0])
    while (first := text.skip_blanks()) and not (text.column <= column and first in _OPENERS):
        if first == b"]" and text.column < max(column, 1) and text.peek(3).strip() == b"]":
            break
        text.skip_line()
    return Record("json", line, known)


def _other_text(text: Text, *, is_preamble: bool) -> Record:
    """One line. What comes before any JSON is one record, so that an HTML page is one error and not hundreds."""
    line, head = text.line, text.skip_line()
    while is_preamble and text.skip_blanks() not in (*_OPENERS, b"") and text.peek(5) != b"data:":
        head = (head + text.skip_line())[:_QUOTED_BYTES]
    return Record("json", line, head)


def _events(text: Text) -> Record:
    line, lines = text.line, [text.take_line()]
    while not _LAST_EVENT.match(lines[-1]) and text.peek(1) not in (b"{", b""):
        lines.append(text.take_line())
    return Record("events", line, b"".join(lines))
