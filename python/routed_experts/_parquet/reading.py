"""Samples from a Parquet file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

import numpy as np

from .._values.errors import FormatError, RoutingError
from .._values.sample import Sample
from .extra_columns import Extra
from .row import Row, sample_of_row
from .schema import RESERVED_NAMES, VERSION_KEY, check_format_version, import_pyarrow

# Another program may have rewritten the file as one huge row group, so a group is decoded in steps of about this size.
_STEP_BYTES = 8 << 20
_MAX_STEP_ROWS = 4096
# A row group's stated size counts a shared prompt once, but each decoded row has a copy of it.
_MIN_STEPS = 8
_ARRAY_KEY = b"routed_experts.from_numpy"


def load(path: str | os.PathLike[str] | BinaryIO) -> Iterator[Sample]:
    """Read the samples that `save` wrote, in order and a few at a time.

    The file is opened and its version is checked at once. Damage to a sample is raised when the iterator reaches it.

    Args:
        path: A local file, or an open binary file that can seek.

    Returns:
        An iterator of the saved samples. Columns that another program added are in `extra` too, but not pandas' index.

    Raises:
        FormatError: The file is damaged, is of a newer format version, or has a row that is not a valid sample.
        OSError: The file cannot be read.
        ImportError: pyarrow, which the `parquet` extra installs, is absent.

    Example:
        >>> save("rollouts.parquet", [Sample([5, 6, 7], None)])
        >>> [len(sample) for sample in load("rollouts.parquet")]
        [3]
    """
    pa, parquet = import_pyarrow()
    if hasattr(path, "read"):
        source, closing = path, nullcontext()
    else:  # opened here, because pyarrow would take a name such as "s3://..." for an address
        source = closing = pa.OSFile(os.fsencode(path))
    with _damage_as_format_error(pa):
        file = parquet.ParquetFile(source, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)
        metadata, schema = file.metadata.metadata or {}, file.schema_arrow
        _check_is_ours(metadata.get(VERSION_KEY), schema.names)
        hints = _array_hints(pa, schema)
    return _samples(_rows(pa, file, _index_columns(schema), closing), hints)


def _check_is_ours(version: bytes | None, names: list[str]) -> None:
    # Libraries that rewrite a file may drop its metadata, so each row states the version too.
    if version is not None:
        if not (version.isdigit() and len(version) < 10):
            raise FormatError(f"expected a format version, got {version[:40]!r}", field="format_version")
        check_format_version(int(version))
    if "format_version" not in names:
        raise FormatError(f"expected a file that save() wrote, got one with the columns {names[:20]}")


def _index_columns(schema: Any) -> set[str]:
    """The columns that pandas made of its index, unless they are ours."""
    try:
        names = {name for name in schema.pandas_metadata["index_columns"] if isinstance(name, str)}
    except (TypeError, KeyError, ValueError):  # pandas did not write this file
        return set()
    return names.difference(RESERVED_NAMES)


def _array_hints(pa: Any, schema: Any) -> Extra:
    """Version 2 marked the columns that were saved from numpy arrays in the schema, and not in each row."""
    marked = [field for field in schema if _ARRAY_KEY in (field.metadata or {}) and pa.types.is_list(field.type)]
    return {field.name: np.dtype(field.type.value_type.to_pandas_dtype()).name for field in marked}


def _samples(rows: Iterator[Row], hints: Extra) -> Iterator[Sample]:
    for index, row in enumerate(rows):
        try:
            sample = sample_of_row(row, hints)
        except RoutingError as error:  # `save` writes no such row, so the fault is the file's
            facts = {name: getattr(error, name) for name in ("field", "expected", "got", "position")}
            raise FormatError(f"row {index} is not a valid sample: {error.problem}", **facts) from error
        yield sample


def _rows(pa: Any, file: Any, left_out: set[str], closing: Any) -> Iterator[Row]:
    count = 0
    with closing, _damage_as_format_error(pa):
        for group in range(file.num_row_groups):
            sizes = file.metadata.row_group(group)
            steps = max(_MIN_STEPS, sizes.total_byte_size // _STEP_BYTES)
            step = min(_MAX_STEP_ROWS, max(0, sizes.num_rows) // steps + 1)
            for batch in file.iter_batches(step, [group], use_threads=False):
                count += batch.num_rows
                names = batch.schema.names
                for cells in zip(*batch.columns, strict=True):
                    yield {name: cell for name, cell in zip(names, cells, strict=True) if name not in left_out}
    if count != (expected := file.metadata.num_rows):
        raise FormatError(f"the file is damaged: expected {expected} rows, got {count}", expected=expected, got=count)


@contextmanager
def _damage_as_format_error(pa: Any) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        # pyarrow reports most damage as an OSError too, but only the system's own errors have a number.
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise FormatError(f"the file is damaged, or is not Parquet: {str(error).strip()}") from error
