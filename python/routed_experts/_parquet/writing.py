"""Samples to a Parquet file."""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO

from .._values.errors import RoutingError
from .._values.sample import Sample
from .destination import Destination, open_destination
from .draft import Draft, snapshot_extra
from .extra_columns import ExtraColumns
from .schema import import_pyarrow


def save(path: str | os.PathLike[str] | BinaryIO, samples: Iterable[Sample]) -> None:
    """Write samples to a Parquet file, with a row for each.

    Samples are written as they come, so a generator of any length needs little memory. Each key of `extra` becomes a
    column if one type holds all its values, and is otherwise kept as JSON. Consecutive samples with the same prompt
    store its routing once.

    The file is built in a hidden folder beside `path`, and takes its place only once it is complete. For an open file,
    it is built in the temporary folder and then copied. If `save` fails or is interrupted, the samples that it has
    consumed are kept in a complete file in that place, which a note on the exception names.

    Args:
        path: A local file, whose folder must exist, or an open binary file, which is left open.
        samples: Any iterable of `Sample`s. They may differ in length, model, dtype and keys, and may lack routing.

    Raises:
        TypeError: An item is not a `Sample`.
        RoutingError: A value of `extra` is of a type that a file cannot hold, such as a class of your own.
        LimitError: One sample takes more than 2 GB, which is the most that Parquet holds in a cell.
        OSError: The file cannot be written.
        ImportError: pyarrow, which the `parquet` extra installs, is absent.

    Example:
        >>> save("rollouts.parquet", [Sample([5, 6, 7], [[[1, 2]], [[3, 4]]], extra={"reward": 1.0})])
    """
    pa, _ = import_pyarrow()
    if isinstance(samples, Sample):
        raise TypeError("samples must be an iterable of Samples, got one Sample: pass [sample]")
    if isinstance(path, io.TextIOBase):
        raise TypeError("path must be a file name or a binary file, got a text file: open it with mode 'wb'")
    columns = ExtraColumns(pa)
    with open_destination(path) as destination:
        draft = Draft(destination.scratch, columns)
        try:
            if isinstance(samples, (list, tuple)):
                _look_ahead(columns, samples)
            _add_each(draft, samples)
            destination.deliver(draft.finish())
        except BaseException as error:
            _rescue(draft, destination, error)
            raise


def _look_ahead(columns: ExtraColumns, samples: Iterable[Any]) -> None:
    """Knowing every column from the start saves writing the file twice. Errors wait until their sample's turn."""
    with suppress(RoutingError):
        for index, sample in enumerate(samples):
            if isinstance(sample, Sample) and sample.extra:
                columns.widen(snapshot_extra(sample, index))


def _add_each(draft: Draft, samples: Iterable[Any]) -> None:
    index = -1
    try:
        for index, sample in enumerate(samples):
            if not isinstance(sample, Sample):
                raise TypeError(
                    f"samples[{index}] must be a Sample, got {type(sample).__name__}. "
                    "Sample(token_ids, routing) joins routing to its tokens"
                )
            draft.add(sample)
    except (KeyboardInterrupt, SystemExit):
        if index == len(draft):  # the iterator has already given this sample up
            with suppress(Exception):
                draft.add(sample)
        raise


def _rescue(draft: Draft, destination: Destination, error: BaseException) -> None:
    """If the draft cannot be finished, as on a full disk or after a second Ctrl-C, its complete segments are kept."""
    try:
        with suppress(Exception):
            draft.finish()
    finally:
        draft.close()
        for path, count in draft.complete_files():
            with suppress(OSError):
                error.add_note(f"save() kept {count} of the {len(draft)} samples so far in {destination.rescue(path)}")
