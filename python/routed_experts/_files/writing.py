"""Samples to a Parquet file."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._model.errors import LimitError
from .._model.row import MAX_ROW_BYTES, Row, to_row
from .._model.sample import Sample
from .arrow import import_pyarrow, schema
from .atomic import atomic_write

# A row group is what a writer or a reader holds in memory at one time.
_ROW_GROUP_BYTES = 8 << 20
# What a row costs in Python objects, so that tiny samples also fill a group.
_ROW_OVERHEAD_BYTES = 1024


def save(path: str | os.PathLike[str], samples: Iterable[Sample]) -> None:
    """Write samples to a Parquet file, one row for each, compressed with zstd.

    Samples are written as they come, so a generator of any length needs little memory. An existing file is replaced
    only once the new one is complete.

    Args:
        path: A local file. Its folder must exist.
        samples: Any iterable of `Sample`s. They may differ in length, model and dtype, and their routing may be None.

    Raises:
        TypeError: An item is not a `Sample`.
        LimitError: One sample takes more than 2 GB, which is the most that Parquet holds in a cell.
        OSError: The file cannot be written.
        ImportError: pyarrow, which the `parquet` extra installs, is absent.

    Example:
        >>> routing = RoutedExperts.from_numpy([[[1, 2]], [[3, 4]]])
        >>> save("rollouts.parquet", [Sample([5, 6, 7], routing)])
    """
    pa, parquet = import_pyarrow()
    if isinstance(samples, Sample):
        raise TypeError("samples must be an iterable of Samples, got one Sample: pass [sample]")
    columns = schema(pa)
    with (
        atomic_write(Path(path)) as file,
        parquet.ParquetWriter(
            file, columns, compression="zstd", use_dictionary=False, write_statistics=False, write_page_checksum=True
        ) as writer,
    ):
        for rows in _row_groups(samples):
            writer.write_table(pa.Table.from_pylist(rows, columns))


def _row_groups(samples: Iterable[Sample]) -> Iterator[list[Row]]:
    rows: list[Row] = []
    held = 0
    for index, sample in enumerate(samples):
        if not isinstance(sample, Sample):
            raise TypeError(
                f"samples[{index}] must be a Sample, got {type(sample).__name__}. "
                "Sample(token_ids, routing) joins routing to its tokens"
            )
        row = to_row(sample.token_ids, sample.routing)
        size = sample.token_ids.nbytes + len(row["routing"] or b"")
        if size > MAX_ROW_BYTES:
            field = f"samples[{index}]"
            problem = f"{field}: expected at most {MAX_ROW_BYTES} bytes, which a Parquet cell holds, got {size}"
            raise LimitError(problem, field=field, expected=MAX_ROW_BYTES, got=size)
        rows.append(row)
        held += size + _ROW_OVERHEAD_BYTES
        if held >= _ROW_GROUP_BYTES:
            yield rows
            rows, held = [], 0
    if rows:
        yield rows
