"""Parses the records of a text, and finds out which of them make up one reply."""

import re
from collections.abc import Iterator
from typing import Any

from routed_experts import FormatError, RoutingError, loads

from .item import Dump, Item
from .records import Record, records
from .streams import END_OF_STREAM, is_partial_chunk, with_streams_joined
from .text import Text

_PYTHON_REPR = re.compile(rb"[\[\s]*(?:\{\s*'|b['\"]|[A-Z]\w*\(\w+=)")
_JSON_IN_A_STRING = re.compile(rb'"(?:\s|\\[nrt])*(?:[\[{]|data:)')
_REPLY_KEY = re.compile(rb'"(?:choices|meta_info)"\s*:')
_SIGN_OF_A_CHUNK = re.compile(rb'"(?:delta"|finish_reason"\s*:\s*null|choices"\s*:\s*\[\s*\])')
_EXPLAINED_BY_THE_PARSER = (b"{", b"[", b"<", b"HTTP/")
# Members of a list that have one of these keys are replies of their own, and not the choices of one.
_WHOLE_REPLY_KEYS = frozenset({"choices", "outputs", "response", "custom_id"})


def items_in_text(pieces: Iterator[bytes]) -> Iterator[Item]:
    return with_streams_joined(_sized_items(records(Text(pieces))))


def _sized_items(found: Iterator[Record]) -> Iterator[tuple[Item, int]]:
    """Each item, with the size of its text."""
    for record in found:
        if record.kind == "list start":
            yield from _members(found, record.line)
        else:
            content = record.text if _looks_like_a_whole_reply(record.text) else _content(record)
            yield Item(f":{record.line}", content), len(record.text)


def _looks_like_a_whole_reply(text: bytes) -> bool:
    """Such text is left for `read` to parse, which makes no Python objects of logprobs or of lists of ids."""
    is_object = text.startswith(b"{") and text.endswith(b"}")
    return is_object and _REPLY_KEY.search(text) is not None and _SIGN_OF_A_CHUNK.search(text) is None


def _members(found: Iterator[Record], line: int) -> Iterator[tuple[Item, int]]:
    """SGLang's /generate answers n > 1 with a list of choices, which is one reply. Any other list holds several."""
    choices: list[tuple[Item, int]] | None = []
    for index, record in enumerate(found):
        if record.kind == "list end":
            break
        member = Item(f"[{index}]" if line == 1 else f":{line}[{index}]", _content(record)), len(record.text)
        if choices is not None and _is_choice(member[0].content):
            choices.append(member)
        elif choices is not None and record.line == line and isinstance(member[0].content, RoutingError):
            yield Item(f":{line}", member[0].content), member[1]  # most likely one reply on one line, so one error
            choices = None
        else:
            yield from [*(choices or []), member]
            choices = None
    if choices is not None:
        yield Item(f":{line}", [item.content for item, _ in choices]), sum(size for _, size in choices)


def _is_choice(member: Any) -> bool:
    return type(member) is dict and _WHOLE_REPLY_KEYS.isdisjoint(member) and not is_partial_chunk(member)


def _content(record: Record) -> Any:
    if record.kind == "events":
        return record.text
    if record.kind == "damaged list":
        return FormatError(f"the list is damaged on line {record.line}: {record.text.decode(errors='replace')}")
    if len(record.text) < 16 and record.text.strip() == b"[DONE]":
        return END_OF_STREAM
    if _JSON_IN_A_STRING.match(record.text):
        return _encoded_twice()
    try:
        value = loads(record.text)
    except RoutingError as error:
        if _PYTHON_REPR.match(record.text):
            return FormatError("expected JSON, got a Python repr, as print() or str() gives it. Use json.dumps")
        return error if record.text.startswith(_EXPLAINED_BY_THE_PARSER) else _not_a_reply(record.text)
    if isinstance(value, list) and value and isinstance(value[0], str) and value[0].lstrip().startswith(("{", "[")):
        return _encoded_twice()
    if not isinstance(value, (dict, list)):
        return _not_a_reply(record.text)
    return _dump_in(value) or value


def _not_a_reply(text: bytes) -> FormatError:
    return FormatError(f"expected a JSON object, got text that begins {text[:40].decode(errors='replace').strip()!r}")


def _encoded_twice() -> FormatError:
    return FormatError("expected a reply, got JSON that was encoded twice, as a string. Save the text as it came")


def _dump_in(value: Any) -> Dump | None:
    """The value itself, or the one such field in the dump of a pydantic model that is not a reply."""
    if not isinstance(value, dict):
        return None
    if {"data", "shape"} <= value.keys():
        return Dump(value)
    dumps = {
        key: field for key, field in value.items() if isinstance(field, dict) and {"data", "padding"} <= set(field)
    }
    if len(dumps) == 1 and not any(key.endswith("routed_experts") for key in dumps):
        return Dump(*dumps.values())
    return None
