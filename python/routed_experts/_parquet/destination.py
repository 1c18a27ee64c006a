"""Writing a file whole or not at all: it is built in a scratch folder, and then moved or copied to its destination."""

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

_MAX_LINKS = 40
_COPY_BYTES = 256 << 10


class Destination:
    """A path to replace, or else a stream to write to: an open file, a device or a pipe."""

    def __init__(self, path: Path, stream: Any, scratch: Path) -> None:
        self._path, self._stream, self.scratch = path, stream, scratch

    def deliver(self, finished: Path) -> None:
        """Gives the destination the content of a file in `scratch`."""
        with finished.open("rb+") as file:
            if self._stream is not None:
                _copy(file, self._stream)
                return
            os.fsync(file.fileno())
        self._set_mode(finished)
        finished.replace(self._path)

    def rescue(self, finished: Path) -> Path:
        """Moves a file out of `scratch` before that is deleted, and returns its new path."""
        self._set_mode(finished)
        # Readers of a whole folder skip a name that begins with "_", or one that does not end in ".parquet".
        return finished.rename(self._path.with_name(f"_{self._path.name[:50]}.rescued-{os.urandom(4).hex()}"))

    def _set_mode(self, finished: Path) -> None:
        if self._stream is not None:
            finished.chmod(0o600)  # other users can see into the temporary folder
        elif self._path.is_file():
            shutil.copymode(self._path, finished)


@contextmanager
def open_destination(target: Any) -> Iterator[Destination]:
    """`target` is a path or an open file. A bad path fails at once. The scratch folder is deleted afterwards."""
    with ExitStack() as stack:
        stream = target if hasattr(target, "write") else stack.enter_context(_open_if_stream(Path(target)))
        path = Path(os.path.realpath(target)) if stream is None else Path(tempfile.gettempdir(), "samples")
        try:
            # The leading dot makes readers of a whole folder skip what a killed process leaves behind.
            scratch = tempfile.TemporaryDirectory(".partial", ".routed-experts-", path.parent)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(target if stream is None else path.parent)) from None
        yield Destination(path, stream, Path(stack.enter_context(scratch)))


def _open_if_stream(path: Path) -> AbstractContextManager[BinaryIO | None]:
    """A device, a pipe or an open descriptor cannot be replaced, and is written to."""
    if (descriptor := _descriptor_named_by(path)) is not None:
        # Opening it again by name would empty a file that the shell opened with >>.
        return open(descriptor, "wb", closefd=False)
    return path.open("wb") if path.exists() and not path.is_file() else nullcontext()


def _copy(file: BinaryIO, stream: Any) -> None:
    """Unlike `shutil.copyfileobj`, this goes on after an unbuffered stream has taken only a part of a write."""
    while data := file.read(_COPY_BYTES):
        written = stream.write(data)
        if isinstance(stream, io.RawIOBase):
            if written is None:
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            file.seek(written - len(data), os.SEEK_CUR)
    if hasattr(stream, "flush"):
        stream.flush()


def _descriptor_named_by(path: Path) -> int | None:
    """1 for /dev/stdout, 3 for /dev/fd/3, and the same through any links."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None
