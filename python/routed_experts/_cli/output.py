"""Writing a file whole or not at all."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .._model.errors import RoutingError


@contextmanager
def replacing(path: Path, inputs: Iterable[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    if path.exists():
        if any(os.path.exists(name) and path.samefile(name) for name in inputs):
            raise RoutingError(f"{path} is also an input: choose another output")
        if not path.is_file():  # a device or a pipe is written to, not replaced
            with path.open("wb") as device:
                yield device
            return
    target = path.resolve()
    partial = target.with_name(f".routed-experts-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def is_standard_output(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, AttributeError):  # no such file yet, or no standard output
        return False
