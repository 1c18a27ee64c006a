"""Errors as one line, in the command's own terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._core import RoutingError

FOUND_PROBLEMS = 1
FAILED = 2
FAILURES = (RoutingError, OSError, MemoryError)

_FLAGS = {
    "layout=MoeLayout(layers, top_k, num_experts)": "--config CONFIG or --layout L,K,E",
    "pass layout=": "pass --config or --layout",
    "pass start=": "pass --start",
    "prompt_len=": "--prompt-len",
    "completion_len=": "--completion-len",
    "allow_surplus=True": "--allow-surplus",
    "on_missing='fill'": "--on-missing fill",
}


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = " ".join(str(error).split()) or "out of memory"
    for keyword, flag in _FLAGS.items():
        message = message.replace(keyword, flag)
    # A server's message is quoted, and must not be able to drive the terminal.
    return "".join(char if char.isprintable() else "?" for char in message)


@contextmanager
def about(label: str) -> Iterator[None]:
    """Names the input in any error."""
    try:
        yield
    except RoutingError as error:
        raise type(error)(f"{label}: {error}") from None
