"""Opens a file, and tells its kind from its first bytes."""

import codecs
import errno
import gzip
import io
import json
import shutil
import sys
import tempfile
import tokenize
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain, count
from typing import Any

from numpy.lib import format as npy

from routed_experts import FormatError, RoutingError, load

from ..failure import FAILURES
from .item import Item
from .replies import items_in_text

_PIECE_BYTES = 256 << 10
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as np.savez or torch.save writes. Store samples with routed_experts.save",
    **{bytes([0x80, protocol]): "a pickle. Store samples with routed_experts.save" for protocol in range(2, 6)},
    b"\x1f\x8b": "gzip data inside gzip data. Decompress it first",
    b"\x28\xb5\x2f\xfd": "zstd data. Decompress it first",
    b"\xfd7zXZ": "xz data. Decompress it first",
    b"BZh9": "bzip2 data. Decompress it first",
}


def label_of(name: str) -> str:
    return "standard input" if name == "-" else name


def read_items(name: str, on_bytes: Callable[[int], None]) -> Iterator[Item]:
    """At least one item, read as the iterator advances. Labels name the file and, if it holds several, the place."""
    label = label_of(name)
    items = _items_or_error(name, on_bytes)
    first, second = next(items, None), next(items, None)
    if first is None or second is None:
        yield Item(label, FormatError("the file is empty") if first is None else first.content)
        return
    for item in chain([first, second], items):
        yield Item(label + item.label, item.content)


def _items_or_error(name: str, on_bytes: Callable[[int], None]) -> Iterator[Item]:
    try:
        if name == "-" and sys.stdin is None:
            raise OSError(errno.EBADF, "it is closed")
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as source:
            file = io.BufferedReader(_CountedFile(source, on_bytes))
            yield from _items(gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        yield Item("", FormatError(f"the gzip data is cut off or damaged: {error}"))
    except FAILURES as error:
        yield Item("", error)


class _CountedFile(io.RawIOBase):
    """Tells the progress bar how much is read. A read waits until it is full, so `peek` on a pipe sees enough."""

    def __init__(self, file: Any, on_bytes: Callable[[int], None]) -> None:
        self._file, self._on_bytes = file, on_bytes
        vars(self).update(readable=file.readable, seekable=file.seekable, seek=file.seek)

    def readinto(self, buffer: Any) -> int:
        size: int = self._file.readinto(buffer)
        self._on_bytes(size)
        return size


def _items(file: Any) -> Iterator[Item]:
    head = file.peek(len(npy.MAGIC_PREFIX))
    if head.startswith(b"PAR1"):
        return _samples(file)
    if head.startswith(npy.MAGIC_PREFIX):
        return _arrays(file)
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise FormatError(f"expected replies, Parquet or .npy, got {kind}")
    # A byte that cannot be decoded spoils only its own character. Routing and token ids are ASCII, and are checked.
    pieces = iter(lambda: file.read1(_PIECE_BYTES), b"")
    return items_in_text(codecs.iterdecode(pieces, json.detect_encoding(head), "replace"))


def _samples(file: Any) -> Iterator[Item]:
    # A Parquet reader must seek. A pipe cannot, and gzip would decompress everything again, so those are copied.
    can_seek = file.seekable() and not isinstance(file, gzip.GzipFile)
    with nullcontext(file) if can_seek else tempfile.TemporaryFile() as seekable:
        if not can_seek:
            shutil.copyfileobj(file, seekable)
        try:
            samples = load(seekable)
        except ImportError as error:
            raise RoutingError(str(error)) from None
        yield from (Item(f"[{index}]", sample) for index, sample in enumerate(samples))


def _arrays(file: Any) -> Iterator[Item]:
    """A file may hold one array after another, and an array of four dimensions is a batch of sequences."""
    indices = count()
    while file.peek(1):
        try:
            array = npy.read_array(file, allow_pickle=False)
        except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            raise FormatError(f"the .npy data is cut off, is damaged or holds objects: {error}") from None
        # An array that holds no ids is refused once, however many sequences it claims.
        is_batch = array.ndim == 4 and array.size and array.dtype.kind in "iu"
        for sequence in array if is_batch else [array]:
            yield Item(f"[{next(indices)}]", sequence)
