"""Divides a text into JSON values and streams of events. Damage loses only the record that it is in."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from routed_experts import FormatError, RoutingError, read

from .window import Window

_OBJECT = re.compile(r"\{")
_LIST_OF_OBJECTS = re.compile(r"\[[\[\s]*\{(?!')")
_DONE = re.compile(r"\[DONE\]")
_EVENT = re.compile(r"(?:data|event|id|retry)?:")
_END_OF_EVENTS = re.compile(r"\ndata: ?\[DONE\]|\n(?=\{)")
# After a stream's [DONE], a comment or a second [DONE] does not begin a new stream.
_AFTER_EVENTS = re.compile(r":|data: ?\[DONE\]")
_END_OF_LINE = re.compile(r"\n")
# What may follow a value on its line: nothing, or the next value. The comma is for members copied out of a list.
_PROPER_END = re.compile(r"[ \t]*,?[ \t]*(?:[\ufeff\[\]{\r\n]|\Z)")
_SPREADS_OVER_LINES = re.compile(r"[\[{][ \t\r]*\n")
_REPLY_KEY = re.compile(r'"(?:choices|meta_info)"\s*:')
_SIGN_OF_A_CHUNK = re.compile(r'"(?:delta"|finish_reason"\s*:\s*null|choices"\s*:\s*\[\s*\])')
# Where reading resumes after damage. It is strict enough not to turn up by chance in binary data.
_START_OF_A_RECORD = r'\ufeff?(?:(?:\[\s*){0,2}\{\s*"[ -~]{0,99}?"\s*:|data:|\[DONE\])'


class Record(NamedTuple):
    line: int
    text: str
    value: Any = None
    """The parsed JSON, which tells what kind of record it is. None if it was not parsed."""
    last_damaged_line: int | None = None
    """For damaged text, the last line that was skipped with it."""


class JsonList(NamedTuple):
    """A list that is read one member at a time. Its members must be used up before the next record is asked for."""

    line: int
    members: Iterator[Record | FormatError]


def records(text: Window) -> Iterator[Record | JsonList]:
    next_json_line = None
    while text.next_character():
        line = text.line
        if text.begins_with(_EVENT):
            yield Record(line, "".join(text.take_through(_END_OF_EVENTS)))
            while text.next_character() and text.begins_with(_AFTER_EVENTS):
                list(text.take_through(_END_OF_LINE))
        elif text.begins_with(_DONE):
            yield Record(line, text.take(len("[DONE]")))
        elif text.begins_with(_LIST_OF_OBJECTS):
            yield JsonList(line, _members(text))
        elif text.column == 0 and (size := _reply_on_this_line(text, is_json_lines=line == next_json_line)):
            yield Record(line, text.take(size))
            next_json_line = line + 1
        elif text.begins_with(_OBJECT) and (found := text.json_value()) and text.begins_with(_PROPER_END, found[1]):
            yield Record(line, text.take(found[1]), found[0])
            _skip_comma(text)
        else:
            yield _damaged(text)


def _reply_on_this_line(text: Window, *, is_json_lines: bool) -> int:
    """The length of the line if it is one whole reply, or else 0.

    This is a shortcut for JSON Lines. Parsing a reply's logprobs in Python would double the command's time.
    """
    line = text.rest_of_line().rstrip() if text.begins_with(_OBJECT) else ""
    if not line.endswith("}") or not _REPLY_KEY.search(line) or _SIGN_OF_A_CHUNK.search(line):
        return 0
    try:
        if not is_json_lines:  # nothing shows yet that the line holds exactly one reply
            read(line, max_seq_len=0)
    except RoutingError:
        return 0
    return len(line)


def _members(text: Window) -> Iterator[Record | FormatError]:
    list_line = text.line
    text.take(1)
    while (first := text.next_character()) not in ("]", ""):
        line = text.line
        if found := text.json_value():
            yield Record(line, text.take(found[1]), found[0])
            if not _skip_comma(text) and (first := text.next_character()) != "]":
                break
        else:
            yield _damaged(text, or_at=r"|\n(?=\])")
            # The next member can be found only if members have lines of their own.
            if line == list_line or not text.next_character():
                return
    if first != "]":
        yield FormatError("the list is cut off, or a comma is missing")
    elif text.begins_with(_PROPER_END, after=1):
        text.take(1)
        _skip_comma(text)
    else:
        _damaged(text)
        yield FormatError("the list is damaged: other text follows its end")


def _skip_comma(text: Window) -> str:
    return text.take(1) if text.next_character() == "," else ""


def _damaged(text: Window, or_at: str = "") -> Record:
    """Skips to the next line that begins a record, and keeps enough of the text to name the fault."""
    line = text.line
    # If the value was pretty-printed, lines that are indented further still belong to it.
    indent = f"{{0,{text.column}}}" if text.begins_with(_SPREADS_OVER_LINES) else "*"
    parts = text.take_through(re.compile(rf"\n[ \t]{indent}(?={_START_OF_A_RECORD}){or_at}"))
    last = head = "".join(islice(parts, 2))
    for part in parts:
        last = part or last
    return Record(line, head.rstrip(), None, text.line - last[len(last.rstrip()) :].count("\n"))
