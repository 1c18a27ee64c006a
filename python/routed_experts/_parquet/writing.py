"""Samples to a Parquet file."""

import errno
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._values.errors import LimitError
from .._values.sample import Sample
from .arrow import import_pyarrow, schema
from .atomic import atomic_write
from .cells import is_nan, plain_scalar
from .extra import ExtraColumns
from .row import COLUMNS, FORMAT_VERSION, MAX_ROW_BYTES, STORED_TYPES, Row, checksum

# A row group is what a writer or a reader holds in memory at one time.
_ROW_GROUP_BYTES = 8 << 20
# What a row costs in Python objects, so that tiny samples also fill a group.
_ROW_OVERHEAD_BYTES = 1024
_ENCODING = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}


def save(path: str | os.PathLike[str] | BinaryIO, samples: Iterable[Sample]) -> None:
    """Write samples to a Parquet file, with a row for each, and a column for each key of `extra`.

    Samples are written as they come, so a generator of any length needs little memory. An existing file is replaced
    only once the new one is complete. A failure leaves a pipe or an open file with bytes that `load` refuses.

    Args:
        path: A local file, whose folder must exist, or an open binary file, which is left open.
        samples: Any iterable of `Sample`s. They may differ in length, model, dtype and keys, and may lack routing.

    Raises:
        TypeError: An item is not a `Sample`.
        RoutingError: A value of `extra` would not be loaded as it is, or its key is one of the file's own columns.
            From an iterator, so is a key or a type that first appears after about 8 MB of samples.
        LimitError: One sample takes more than 2 GB, which is the most that Parquet holds in a cell.
        OSError: The file cannot be written.
        ImportError: pyarrow, which the `parquet` extra installs, is absent.

    Example:
        >>> save("rollouts.parquet", [Sample([5, 6, 7], [[[1, 2]], [[3, 4]]], extra={"reward": 1.0})])
    """
    pa, parquet = import_pyarrow()
    if isinstance(samples, Sample):
        raise TypeError("samples must be an iterable of Samples, got one Sample: pass [sample]")
    if isinstance(path, io.TextIOBase):
        raise TypeError("path must be a file name or a binary file, got a text file: open it with mode 'wb'")
    with nullcontext(path) if hasattr(path, "write") else atomic_write(Path(path)) as file:
        groups = _row_groups(samples)
        rows, extras = next(groups, ([], []))
        can_look_ahead = isinstance(samples, (Sequence, Set, ValuesView))
        extra_columns = ExtraColumns((sample.extra for sample in _checked(samples)) if can_look_ahead else extras)
        columns, sink = schema(pa, list(extra_columns.fields.values())), _Sink(file)
        with parquet.ParquetWriter(sink, columns, **_ENCODING) as writer:
            # Leaving this block writes the footer, also after an error. Without it, no reader accepts the rows so far.
            try:
                while rows:
                    ours = [[row[name] for row in rows] for name in COLUMNS[FORMAT_VERSION]]
                    writer.write_table(pa.table(ours + extra_columns.arrays(extras), schema=columns))
                    rows, extras = next(groups, ([], []))
            except BaseException:
                sink.discards = True
                raise
        if hasattr(file, "flush"):
            file.flush()


class _Sink:
    """What pyarrow writes to. It keeps pyarrow from closing the file, or from losing the rest of a short write."""

    closed = False

    def __init__(self, file: Any) -> None:
        self._file = file
        self.discards = False

    def write(self, data: bytes) -> None:
        while data and not self.discards:
            written = self._file.write(data)
            if not isinstance(self._file, io.RawIOBase):
                return
            if written is None:
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            data = data[written:]


def _checked(samples: Iterable[Any]) -> Iterator[Sample]:
    for index, sample in enumerate(samples):
        if not isinstance(sample, Sample):
            raise TypeError(
                f"samples[{index}] must be a Sample, got {type(sample).__name__}. "
                "Sample(token_ids, routing) joins routing to its tokens"
            )
        yield sample


def _row_groups(samples: Iterable[Sample]) -> Iterator[tuple[list[Row], list[Mapping[str, Any]]]]:
    """A few samples at a time: our columns of each, and its `extra`."""
    rows: list[Row] = []
    extras: list[Mapping[str, Any]] = []
    held = 0
    for index, sample in enumerate(_checked(samples)):
        row = _row(sample)
        size = sum(map(_approximate_bytes, [*row.values(), *sample.extra.values()]))
        if size > MAX_ROW_BYTES:
            field = f"samples[{index}]"
            problem = f"{field}: expected at most {MAX_ROW_BYTES} bytes, which a Parquet cell holds, got {size}"
            raise LimitError(problem, field=field, expected=MAX_ROW_BYTES, got=size)
        rows.append(row)
        extras.append(sample.extra)
        held += size + _ROW_OVERHEAD_BYTES
        if held >= _ROW_GROUP_BYTES:
            yield rows, extras
            rows, extras, held = [], [], 0
    if rows:
        yield rows, extras


def _row(sample: Sample) -> Row:
    row: Row = dict.fromkeys(COLUMNS[FORMAT_VERSION])
    # Numbers are never null, because pandas turns a column of integers with a null into floats.
    row |= {"format_version": FORMAT_VERSION, "routing_start": 0, "routing_padding": 0}
    view = sample[:]  # the sample itself would keep the arrays that it spells out for us
    row |= {"token_ids": view.token_ids, "generated": view.generated, "logprobs": view.logprobs}
    row["extra_nan_keys"] = [key for key, value in sample.extra.items() if is_nan(plain_scalar(value))]
    if parts := sample.routing_parts:
        ids = [np.asarray(part) for part in parts]
        stored_as = _narrowest_type(ids)
        # Bytes, because pyarrow never releases a memoryview that it is given.
        row["routing"] = b"".join(part.astype(STORED_TYPES[stored_as], copy=False).data for part in ids)
        row |= {"routing_stored_as": stored_as, "routing_shape": sample.routing_shape, "routing_dtype": parts[0].dtype}
        row |= {"routing_start": parts[0].start, "routing_padding": parts[-1].padding}
    row["checksum"] = checksum(row)
    return row


def _narrowest_type(parts: list[Any]) -> str:
    if parts[0].dtype == np.uint8:
        return "uint8"
    low, high = min(part.min(initial=0) for part in parts), max(part.max(initial=0) for part in parts)
    return next(name for name in STORED_TYPES if np.iinfo(name).min <= int(low) and int(high) <= np.iinfo(name).max)


def _approximate_bytes(value: Any, levels: int = 8) -> int:
    if isinstance(value, (list, dict)) and levels:
        members = value.values() if isinstance(value, dict) else value
        return sum(_approximate_bytes(member, levels - 1) for member in members)
    return len(value) if isinstance(value, (str, bytes)) else value.nbytes if isinstance(value, np.ndarray) else 8
