"""Reads the cells of a row from any table library. Each library wraps values, and marks a null, in its own way."""

import re
from typing import Any

import numpy as np

from .._values.errors import FormatError

# The name under which pandas stores an index that has none.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def cells_of(row: Any) -> dict[str, Any]:
    """The row's cells by column name, as the library gave them, without pandas' unnamed index."""
    if hasattr(row, "column_names") and hasattr(row, "num_rows"):  # a pyarrow table, or a whole dataset
        if row.num_rows != 1:
            raise FormatError(f"expected one row, got a table of {row.num_rows}", expected=1, got=row.num_rows)
        cells = {name: row[name][0] for name in row.column_names}
    elif hasattr(row, "_asdict"):  # from pandas' itertuples()
        cells = row._asdict()
        if row._fields[:1] == ("Index",):
            del cells["Index"]
    elif hasattr(row, "items"):
        cells = dict(row.items())
    else:
        raise TypeError(f"row must be a mapping from column names to values, got {type(row).__name__}")
    return {str(name): cell for name, cell in cells.items() if not UNNAMED_INDEX.fullmatch(str(name))}


def python_value(cell: Any) -> Any:
    """The cell as lists, dicts and scalars that share no memory with the table. None for a null."""
    if hasattr(cell, "as_py"):
        try:
            return cell.as_py()
        except (ValueError, OverflowError):  # Python has no such value, as with a date after the year 9999
            return cell
    if isinstance(cell, np.generic):
        return plain_scalar(cell)
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "mM":  # `tolist` would make integers of nanoseconds
        return cell.copy()[()]
    if hasattr(cell, "tolist"):
        return python_value(cell.tolist()) if cell.dtype == object else cell.tolist()
    if isinstance(cell, list):
        return list(map(python_value, cell))
    if isinstance(cell, dict):
        return {key: python_value(member) for key, member in cell.items()}
    return None if type(cell).__name__ in ("NAType", "NaTType") else cell


def per_token_value(cell: Any) -> Any:
    """A long cell as a list, an array or bytes, without making a Python object of each member. None for a null."""
    if hasattr(cell, "as_py") and cell.is_valid:
        if hasattr(cell, "as_buffer") and "string" not in str(cell.type):
            return memoryview(cell.as_buffer())
        values: Any = getattr(cell, "values", None)
        if hasattr(values, "to_numpy"):
            return values.to_numpy(zero_copy_only=False)
    if isinstance(cell, list) or getattr(cell, "ndim", 0) > 0:
        return cell
    return value_or_none(cell)


def value_or_none(cell: Any) -> Any:
    """Like `python_value`, but NaN is None too. That suits our own columns, where pandas uses NaN for a null."""
    value = python_value(cell)
    return None if is_nan(value) else value


def plain_scalar(value: Any) -> Any:
    """Python's own bool, number or text for a scalar of numpy's or torch's. Anything else stays as it is."""
    if getattr(value, "ndim", None) != 0 or not hasattr(value, "dtype"):
        return value
    return value.item() if getattr(value.dtype, "kind", "f") in "biufSU" else value  # torch's dtypes have no kind


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and value != value
