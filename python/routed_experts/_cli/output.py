"""Writing an output without harm to an input, or to an earlier output."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, Any, BinaryIO

from routed_experts import RoutingError
from routed_experts._parquet.destination import open_destination


def refuse_if_input(path: Path, names: Iterable[str], config: Path | None) -> None:
    inputs: list[Any] = [sys.stdin if name == "-" else Path(name) for name in names]
    if config is not None:
        inputs += [config, config / "config.json"]
    # Only a regular file can be overwritten. A terminal or a socket may well be both input and output.
    if path.is_file() and any(_is_same_file(path, other) for other in inputs):
        raise RoutingError(f"{path} is also an input: choose another output")


def printing_aside_from(path: Path | None) -> AbstractContextManager[object]:
    """If `path` is standard output, what is printed goes to standard error."""
    is_taken = path is not None and _is_same_file(path, sys.stdout)
    return redirect_stdout((sys.stderr or io.StringIO()) if is_taken else sys.stdout)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is complete. Every error names `path`, also one in the middle of a write."""
    try:
        with open_destination(path) as destination:
            with (draft := destination.scratch / "output").open("wb") as file:
                yield file
            destination.deliver(draft)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _is_same_file(path: Path, other: Path | IO[str] | None) -> bool:
    try:
        return other is not None and os.path.samestat(
            path.stat(), other.stat() if isinstance(other, Path) else os.fstat(other.fileno())
        )
    except (OSError, ValueError):  # no such file yet, or a stream that has no descriptor
        return False
