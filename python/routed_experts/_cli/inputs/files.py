"""Opens a file, and tells its kind from its first bytes."""

import codecs
import errno
import gzip
import io
import json
import shutil
import string
import sys
import tempfile
import tokenize
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, count
from typing import Any

from numpy.lib import format as npy

from routed_experts import FormatError, RoutingError, load

from ..failure import FAILURES
from .item import Item
from .replies import items_in_text

_PIECE_BYTES = 1 << 20
_HEAD_BYTES = 8
_MAX_GZIP_LAYERS = 3
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as np.savez or torch.save writes. Store samples with routed_experts.save",
    **{bytes([0x80, protocol]): "a pickle. Store samples with routed_experts.save" for protocol in range(2, 6)},
    b"\x28\xb5\x2f\xfd": "zstd data. Decompress it first",
    b"\xfd7zXZ": "xz data. Decompress it first",
    b"BZh9": "bzip2 data. Decompress it first",
}


def read_items(name: str, on_bytes: Callable[[int], None] = lambda _: None) -> Iterator[Item]:
    """At least one item, read as the iterator advances. Labels name the file and, if it holds several, the place."""
    label = "standard input" if name == "-" else name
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
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            yield from _items(file, on_bytes)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        yield Item("", FormatError(f"the gzip data is cut off or damaged: {error}"))
    except UnicodeDecodeError as error:
        yield Item("", FormatError(f"the text is cut off or is not valid {error.encoding}: {error.reason}"))
    except FAILURES as error:
        yield Item("", error)


def _items(file: Any, on_bytes: Callable[[int], None], gzip_layers: int = 0) -> Iterator[Item]:
    head = file.read(_HEAD_BYTES)
    whole = io.BufferedReader(_Restarted(head, file, on_bytes))
    if head.startswith(b"\x1f\x8b"):
        if gzip_layers == _MAX_GZIP_LAYERS:
            raise FormatError(f"the file is compressed more than {_MAX_GZIP_LAYERS} times over")
        yield from _items(gzip.GzipFile(fileobj=whole), lambda _: None, gzip_layers + 1)
    elif head.startswith(b"PAR1"):
        yield from _samples(whole)
    elif head.startswith(npy.MAGIC_PREFIX):
        yield from _arrays(whole)
    else:
        for magic, kind in _OTHER_KINDS.items():
            if head.startswith(magic):
                raise FormatError(f"expected replies, Parquet or .npy, got {kind}")
        pieces: Iterator[bytes] = iter(partial(whole.read1, _PIECE_BYTES), b"")
        encoding = json.detect_encoding(head)
        # Damage such as zero bytes at the start of a UTF-8 file also looks like UTF-16, but does not decode to text.
        if not encoding.startswith("utf-8") and set(head.decode(encoding, "replace")[:2]) <= set(string.printable):
            pieces = codecs.iterencode(codecs.iterdecode(pieces, encoding, "surrogatepass"), "utf-8", "surrogatepass")
        yield from items_in_text(pieces)


def _samples(file: "io.BufferedReader[_Restarted]") -> Iterator[Item]:
    with nullcontext(file) if file.seekable() else tempfile.TemporaryFile() as seekable:
        if seekable is not file:  # Parquet has its index at the end, so a pipe must be stored first
            shutil.copyfileobj(file, seekable)
        try:
            samples = load(seekable)
        except ImportError as error:
            raise RoutingError(str(error)) from None
        yield from (Item(f"[{index}]", sample) for index, sample in enumerate(samples))


def _arrays(file: "io.BufferedReader[_Restarted]") -> Iterator[Item]:
    """A file may hold one array after another, and an array of four dimensions is a batch of sequences."""
    indices = count()
    while file.peek(1):
        try:
            array = npy.read_array(file, allow_pickle=False)
        except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            raise FormatError(f"the .npy data is cut off, is damaged or holds objects: {error}") from None
        for sequence in array if array.ndim == 4 and array.size else [array]:
            yield Item(f"[{next(indices)}]", sequence)


class _Restarted(io.RawIOBase):
    """A file from its start again, although `head` has been read and a pipe cannot go back. Counts what is read."""

    def __init__(self, head: bytes, file: Any, on_bytes: Callable[[int], None]) -> None:
        self._head, self._file, self._on_bytes = io.BytesIO(head), file, on_bytes
        if self.seekable():
            file.seek(-len(self._head.read()), io.SEEK_CUR)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._head.readinto(buffer) or self._file.readinto1(buffer)
        self._on_bytes(size)
        return size

    def seekable(self) -> bool:
        # gzip claims that it can, but does so by decompressing everything again.
        return not isinstance(self._file, gzip.GzipFile) and self._file.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self.seekable():
            raise io.UnsupportedOperation("seek")
        return int(self._file.seek(offset, whence))
