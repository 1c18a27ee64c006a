"""Writing an output without harm to an input, or to an earlier output."""

import io
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from routed_experts import RoutingError

_MAX_LINKS = 40


def refuse_if_input(path: Path, names: Iterable[str], config: Path | None) -> None:
    inputs: list[Any] = [sys.stdin if name == "-" else Path(name) for name in names]
    if config is not None:
        inputs += [config, config / "config.json"]
    # One terminal or socket may well be both.
    if path.is_file() and any(_is_same_file(path, other) for other in inputs):
        raise RoutingError(f"{path} is also an input: choose another output")


def reports_beside(path: Path | None) -> AbstractContextManager[object]:
    """If `path` is standard output, what is printed goes to standard error."""
    is_taken = path is not None and _is_same_file(path, sys.stdout)
    return redirect_stdout((sys.stderr or io.StringIO()) if is_taken else sys.stdout)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file is replaced only once the new one is complete. A device, a pipe or an open descriptor is written to."""
    try:
        if (descriptor := _descriptor_named_by(path)) is not None:
            # Opening it again by name would empty a file that the shell opened with >>.
            with open(descriptor, "wb", closefd=False) as inherited:
                yield inherited
        elif path.exists() and not stat.S_ISREG(path.stat().st_mode):
            with path.open("wb") as device:
                yield device
        else:
            yield from _replacing(Path(os.path.realpath(path)))
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _replacing(target: Path) -> Iterator[BinaryIO]:
    unfinished = target.with_name(f".routed-experts-{os.urandom(6).hex()}.partial")
    try:
        with unfinished.open("xb") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(target, unfinished)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def _descriptor_named_by(path: Path) -> int | None:
    """1 for /dev/stdout, 3 for /dev/fd/3, and the same through any links."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _is_same_file(path: Path, other: Path | IO[str] | None) -> bool:
    try:
        return other is not None and os.path.samestat(
            path.stat(), other.stat() if isinstance(other, Path) else os.fstat(other.fileno())
        )
    except (OSError, ValueError):  # no such file yet, or a stream that has no descriptor
        return False
