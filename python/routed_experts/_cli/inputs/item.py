"""One thing that a file holds."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Item:
    label: str
    content: Any
    """A reply (the text of JSON or of events, or `Chunks`), a `Sample`, an array or a `Dump`.

    If the item could not be read, this is the exception, so that one bad line need not end a file.
    """
    size: int = 0
    """The length of its text in the file."""
    parsed: Any = None
    """Its JSON, if that had to be parsed to find out what the item is."""


class Chunks(list[str]):
    """The JSON of each chunk of one streamed reply."""


class Dump(dict[str, Any]):
    """Routing without a reply around it, as `RoutedExperts.model_dump(mode="json")` gives it."""
