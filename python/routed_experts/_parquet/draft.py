"""The file that `save` is building, which takes one sample at a time and can be completed at any moment.

A Parquet file's columns are fixed before its first row is written. If later samples need other columns, they go to a
new *segment*, and `finish` writes all the segments again as one file.
"""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._values.errors import LimitError, RoutingError
from .._values.sample import Sample
from .extra_columns import Extra, ExtraColumns
from .extra_values import approximate_bytes, snapshot
from .reading import load
from .row import MAX_ROW_BYTES, Row, row_of
from .schema import arrow_schema, import_pyarrow

# A row group is what a writer holds in memory at one time.
_ROW_GROUP_BYTES = 8 << 20
# A prompt is stored again in each row group, so one may grow this far to keep the samples of a prompt together.
_MAX_ROW_GROUP_BYTES = 256 << 20
_MAX_ROWS_KEPT_TOGETHER = 32
# What a row costs in Python objects, so that tiny samples also fill a row group.
_ROW_OVERHEAD_BYTES = 1024
_BYTES_PER_TOKEN = 9  # its id, its logprob and its flag in the loss mask
# From this size on, it is quicker to lend Arrow a row's routing than to let it make a copy.
_LARGE_ROUTING_BYTES = 64 << 10
_WRITER_OPTIONS = {
    "compression": "zstd",
    # This stores only what follows the bytes that a row shares with the row before it, within one page.
    "column_encoding": {"routing": "DELTA_BYTE_ARRAY"},
    "data_page_size": _MAX_ROW_GROUP_BYTES,
    "write_batch_size": 1 << 16,
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


class Draft:
    """A `KeyboardInterrupt` may come between any two lines here. `finish` must then still write each sample once."""

    def __init__(self, scratch: Path, columns: ExtraColumns) -> None:
        self._pa, self._parquet = import_pyarrow()
        self._scratch, self._columns = scratch, columns
        self._segments: list[_Segment] = []
        self._held = _RowGroup(first_index=0)

    def __len__(self) -> int:
        return self._held.first_index + len(self._held.rows)

    def add(self, sample: Sample) -> None:
        row, extra = row_of(sample), {}
        size = _ROW_OVERHEAD_BYTES + len(row["routing"] or b"") + _BYTES_PER_TOKEN * len(row["token_ids"])
        if sample.extra:
            extra = snapshot_extra(sample, len(self))
            size += approximate_bytes(extra)
        if size > MAX_ROW_BYTES:
            field = f"samples[{len(self)}]"
            problem = f"{field}: expected at most {MAX_ROW_BYTES} bytes, which a Parquet cell holds, got {size}"
            raise LimitError(problem, field=field, expected=MAX_ROW_BYTES, got=size)
        if self._held.ends_before(row, size):
            self._write_held()
        self._columns.widen(extra)
        self._held.add(row, extra, size)

    def finish(self) -> Path:
        """One complete file with every sample that was added."""
        if self._held.rows or not self._segments:
            self._write_held()
        self._close_last_segment()
        if len(self._segments) > 1:
            with closing(Draft(self._scratch, self._columns)) as merged:
                for segment in self._segments:
                    for sample in load(segment.path):
                        merged.add(sample)
                merged.finish()
            self._segments = merged._segments
        return self._segments[0].path

    def close(self) -> None:
        with suppress(OSError):  # the error that led here says more
            self._close_last_segment()

    def complete_files(self) -> Iterator[tuple[Path, int]]:
        """After `close`, each segment that can be read and is not empty, with its number of samples."""
        for segment in self._segments:
            with suppress(OSError, ValueError):  # it has no footer
                if count := self._parquet.read_metadata(self._pa.OSFile(bytes(segment.path))).num_rows:
                    yield segment.path, count

    def _close_last_segment(self) -> None:
        if self._segments:
            self._segments[-1].close()

    def _write_held(self) -> None:
        held, pa = self._held, self._pa
        if not (self._segments and self._segments[-1].has_written(held)):
            schema = arrow_schema(pa, self._columns.fields())
            if not self._segments or self._segments[-1].schema != schema:
                self._close_last_segment()
                self._segments.append(_Segment(self._scratch / os.urandom(8).hex(), schema))
            self._segments[-1].write(held, held.table(pa, schema, self._columns))
        self._held = _RowGroup(first_index=len(self))


def snapshot_extra(sample: Sample, index: int) -> Extra:
    extra = {}
    for key, value in sample.extra.items():
        try:
            extra[key] = snapshot(value)
        except (ValueError, RecursionError) as error:
            raise RoutingError(f"samples[{index}].extra[{key!r}] cannot be saved: {error}", field=key) from None
    return extra


class _RowGroup:
    """Rows that wait in memory to be written together."""

    def __init__(self, first_index: int) -> None:
        self.first_index = first_index
        self.rows: list[tuple[Row, Extra]] = []
        self._bytes = 0
        self._last_routing = b""
        self._rows_with_this_prompt = 0

    def add(self, row: Row, extra: Extra, size: int) -> None:
        self._rows_with_this_prompt = self._rows_with_this_prompt + 1 if self._shares_a_prompt(row, size) else 1
        self._last_routing = row["routing"] or self._last_routing
        self._bytes += size
        self.rows.append((row, extra))

    def ends_before(self, row: Row, size: int) -> bool:
        if self._bytes < _ROW_GROUP_BYTES:
            return False
        has_room = self._bytes + size <= _MAX_ROW_GROUP_BYTES and self._rows_with_this_prompt < _MAX_ROWS_KEPT_TOGETHER
        return not (has_room and self._shares_a_prompt(row, size))

    def table(self, pa: Any, schema: Any, columns: ExtraColumns) -> Any:
        cells = columns.cells([extra for _, extra in self.rows])
        cells |= {name: [row[name] for row, _ in self.rows] for name in schema.names if name not in cells}
        if self._bytes >= _LARGE_ROUTING_BYTES * len(self.rows):
            cells["routing"] = pa.chunked_array([_one_cell(pa, data) for data in cells["routing"]], pa.binary())
        return pa.table([cells[name] for name in schema.names], schema=schema)

    def _shares_a_prompt(self, row: Row, size: int) -> bool:
        """Whether an eighth of the row repeats the row before it. A sample without routing does not end a group."""
        routing, eighth = row["routing"] or self._last_routing, size // 8
        return len(routing) >= eighth and self._last_routing.startswith(routing[:eighth])


class _Segment:
    def __init__(self, path: Path, schema: Any) -> None:
        pa, parquet = import_pyarrow()
        self.path, self.schema = path, schema
        # With pyarrow's own file object, no Python code runs in the middle of a write, so Ctrl-C cannot tear one.
        self._file = pa.OSFile(bytes(path), "wb")
        self._writer = parquet.ParquetWriter(self._file, schema, **_WRITER_OPTIONS)
        self._last_write = -1, 0
        """The index of the first row that `write` was last given, and the size of the file until then."""

    def write(self, rows: _RowGroup, table: Any) -> None:
        self._last_write = rows.first_index, self._file.tell()
        if rows.rows:
            self._writer.write_table(table)

    def has_written(self, rows: _RowGroup) -> bool:
        """An interrupt does not say whether it came before a write or after it, but the file's size does."""
        first_index, size_before = self._last_write
        return first_index == rows.first_index and self.path.stat().st_size > size_before

    def close(self) -> None:
        self._writer.close()
        self._file.close()


def _one_cell(pa: Any, data: bytes | None) -> Any:
    if data is None:
        return pa.nulls(1, pa.binary())
    offsets = np.array([0, len(data)], np.int32)
    return pa.Array.from_buffers(pa.binary(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
