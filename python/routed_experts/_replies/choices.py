"""The choices of a whole reply, by their index."""

from typing import Any

from .._model.errors import FormatError
from .._model.fields import Fields
from .choice import Choice
from .envelope import choice_fields, raise_for_server_error, split_reply


class Choices:
    """The choices of a whole reply, indexed once."""

    __slots__ = ("_by_index", "_key", "_repeated", "_reply")

    def __init__(self, response: Any) -> None:
        self._reply, choices, self._key = split_reply(response)
        self._repeated: set[int] = set()
        self._by_index: dict[int, tuple[int, Fields]] | None = None
        if choices is None:
            return
        self._by_index = by_index = {}
        for position, choice in enumerate(choices):
            index, fields = choice_fields(choice, position)
            if index in by_index:
                self._repeated.add(index)
            by_index[index] = position, fields

    def indices(self) -> tuple[int, ...]:
        return (choice_fields(self._reply, 0)[0],) if self._by_index is None else tuple(sorted(self._by_index))

    def pick(self, index: int) -> Choice:
        reply, by_index = self._reply, self._by_index
        if by_index is None:
            if index != 0 and index != choice_fields(reply, 0)[0]:
                raise no_such_choice(index, 1)
            return Choice(reply, reply, index, "", True)
        if index not in by_index:
            raise no_such_choice(index, len(by_index))
        if index in self._repeated:
            raise FormatError(f"choices: expected one choice with index {index}, got several", field="choices")
        position, fields = by_index[index]
        if not self._key:  # in SGLang's list, each choice can fail on its own
            raise_for_server_error(fields)
        return Choice(reply, fields, index, f"{self._key}[{position}].", index == 0 and len(by_index) == 1)


def no_such_choice(index: int, count: int) -> FormatError:
    problem = f"choices: expected a choice with index {index!r}, got none among the reply's {count}"
    return FormatError(problem, field="choices", expected=index)
