"""Finds out which records of a text make up one reply. Reading the reply is left to `read`."""

import re
from collections.abc import Iterator
from typing import Any

from routed_experts import FormatError, RoutingError, read

from .item import Dump, Item
from .records import JsonList, Record, records
from .streams import is_partial_chunk, with_streams_joined
from .window import Window

_PYTHON_REPR = re.compile(r"[\[\s]*(?:\{\s*'|b['\"]|[A-Z]\w*\(\w+=)")
_JSON_IN_A_STRING = re.compile(r'[\[\s]*"(?:\s|\\[nrt])*(?:[\[{]|data:)')
# Members of a list that have one of these keys are replies of their own, and not the choices of one.
_WHOLE_REPLY_KEYS = frozenset({"choices", "outputs", "response", "custom_id"})


def items_in_text(pieces: Iterator[str]) -> Iterator[Item]:
    return with_streams_joined(_items_in(Window(pieces)))


def _items_in(text: Window) -> Iterator[Item]:
    for record in records(text):
        yield from _items_in_list(record) if isinstance(record, JsonList) else [_item_of(f":{record.line}", record)]


def _items_in_list(json_list: JsonList) -> Iterator[Item]:
    """SGLang's /generate answers n > 1 with a list of choices, which is one reply. Any other list holds several."""
    line = f":{json_list.line}"
    choices: list[Item] | None = []  # None once a member has shown that this is not one reply
    for index, member in enumerate(json_list.members):
        label = f"{line if json_list.line > 1 else ''}[{index}]"
        item = Item(label, member) if isinstance(member, FormatError) else _item_of(label, member)
        if choices is not None and _is_choice(item.parsed):
            choices.append(item)
            continue
        breaks_list = isinstance(member, FormatError) or (member.last_damaged_line and member.line == json_list.line)
        if choices is not None and breaks_list:  # the list is most likely one reply, so it gets one error
            choices, item.label = [], line
        yield from choices or []
        yield item
        choices = None
    if choices:
        text = "[" + ",".join(choice.content for choice in choices) + "]"
        yield Item(line, text, len(text))


def _is_choice(value: Any) -> bool:
    return isinstance(value, dict) and _WHOLE_REPLY_KEYS.isdisjoint(value) and not is_partial_chunk(value)


def _item_of(label: str, record: Record) -> Item:
    if record.last_damaged_line is not None:
        skipped = f" (skipped to line {record.last_damaged_line})" if record.last_damaged_line > record.line else ""
        return Item(label, FormatError(_fault_in(record.text) + skipped))
    if dump := _dump_in(record.value):
        return Item(label, dump, len(record.text))
    return Item(label, record.text, len(record.text), record.value)


def _fault_in(text: str) -> str:
    if _PYTHON_REPR.match(text):
        return "expected JSON, got a Python repr, as print() or str() gives it. Use json.dumps"
    if _JSON_IN_A_STRING.match(text):
        return "expected a reply, got JSON that was encoded twice, as a string. Save the text as it came"
    try:
        if text.startswith(("{", "[", "<", "HTTP/")):
            read(text)
    except RoutingError as error:
        return error.problem
    return f"expected a JSON object, got text that begins {text[:40].splitlines()[0]!r}"


def _dump_in(value: Any) -> Dump | None:
    """The routing that `model_dump` wrote, either alone or as the one such field of a user's pydantic model."""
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
