"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

_MAX_LINKS = 40


def atomic_write(path: Path) -> AbstractContextManager[BinaryIO]:
    """A new file that takes the place of `path` once it is complete and on the disk.

    A device, a pipe or an open descriptor cannot be replaced, and is written to.
    """
    if (descriptor := _descriptor_named_by(path)) is not None:
        # Opening it again by name would empty a file that the shell opened with >>.
        return open(descriptor, "wb", closefd=False)
    return path.open("wb") if path.exists() and not path.is_file() else _replacing(path)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    # The leading dot makes readers of a whole folder skip what a killed process leaves behind.
    partial = target.with_name(f".routed-experts-{os.urandom(6).hex()}.partial")
    try:
        file = partial.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _descriptor_named_by(path: Path) -> int | None:
    """1 for /dev/stdout, 3 for /dev/fd/3, and the same through any links."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None
