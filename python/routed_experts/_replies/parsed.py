"""A `Reply` from what is parsed already: JSON values, SDK objects and an in-process engine's outputs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from .._model.options import Options
from .body import BODY_TYPES, loads
from .choices import Choices
from .envelope import is_chunk, is_reply_object
from .places import without_routing
from .reply import Reply
from .stream import fold_events


def is_whole_reply(source: Any) -> bool:
    """Whether `source` is one parsed reply, and not a body, a file, or an iterable of pieces or chunks."""
    if isinstance(source, list):  # SGLang's list of choices, unless it holds pieces or chunks
        return bool(source) and not any(isinstance(item, BODY_TYPES) or is_chunk(item) for item in source)
    # Anything that cannot be iterated is taken for a reply too, so that it is refused by its name.
    return not isinstance(source, Iterable) or isinstance(source, dict) or is_reply_object(source)


def whole_reply(parsed: Any, options: Options) -> Reply:
    return Reply(Choices(parsed), partial(without_routing, parsed), options)


def streamed_reply(events: Any, options: Options) -> Reply:
    """`events` is anything that `from_stream` takes."""
    chunks: list[Any] = []
    return Reply(fold_events(events, loads, chunks), partial(without_routing, chunks), options)
