"""Errors as one line, in the command's own terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._model.errors import RoutingError

FOUND_PROBLEMS = 1
FAILED = 2
FAILURES = (RoutingError, OSError, MemoryError)

_ADVICE = {
    "allow_surplus": "If speculative decoding added rows at the end, pass --allow-surplus",
    "completion_len": "To say so, pass --completion-len",
    "fill": "To mark the absent rows as missing, pass --on-missing fill",
    "layout": "To describe the model, pass --config CONFIG or --layout L,K,E",
    "lengths": "To say so, pass --prompt-len and --completion-len",
    "prompt_len": "To say so, pass --prompt-len",
    "start": "If the request skipped the first positions, pass --start",
}


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = str(error)
    if isinstance(error, RoutingError):
        message = ". ".join(filter(None, [error.problem, _ADVICE.get(error.remedy or "")]))
    message = " ".join(message.split()) or "out of memory"
    # A server's message is quoted, and must not be able to drive the terminal.
    return "".join(char if char.isprintable() else "?" for char in message)


@contextmanager
def about(label: str) -> Iterator[None]:
    """Names the input in any error."""
    try:
        yield
    except RoutingError as error:
        raise type(error)(f"{label}: {error.problem}", remedy=error.remedy) from None
