"""`Sample.extra` as columns of a row, and back.

A key gets a column of its own if one type holds all its values. The other keys share the column `extra_json`.
The column `extra_hints` notes what a cell cannot show, or what a table library may lose: that it is None or NaN and
not absent, the digits of an integer that a float would round, or the dtype of an array.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .._values.errors import FormatError
from .cells import UNNAMED_INDEX, is_nan, per_token_value, python_value
from .column_types import MAX_COLUMNS, NO_FIT, Fit, arrow_field, can_name_a_column, common_fit, fit_of, is_large_int
from .extra_values import array_dtype, from_json, to_json
from .schema import RESERVED_NAMES

Extra = dict[str, Any]
_NO_HINT = object()


class ExtraColumns:
    """The columns for every value that `widen` has seen."""

    def __init__(self, pa: Any) -> None:
        self._pa = pa
        self._fits: dict[str, Fit] = {}

    def widen(self, extra: Extra) -> None:
        fits = self._fits
        for key, value in extra.items():
            if value is None:
                continue
            if key in fits:
                if fits[key] != NO_FIT:
                    fits[key] = common_fit(fits[key], fit_of(self._pa, value))
            elif len(fits) < MAX_COLUMNS:
                is_free = can_name_a_column(key) and key not in RESERVED_NAMES and not UNNAMED_INDEX.fullmatch(key)
                fits[key] = fit_of(self._pa, value) if is_free else NO_FIT

    def fields(self) -> list[Any]:
        return [arrow_field(self._pa, key, fit) for key, fit in self._fits.items() if fit != NO_FIT]

    def cells(self, extras: list[Extra]) -> dict[str, list[Any]]:
        """For some rows, the cells of `fields`, `extra_json` and `extra_hints`. An absent key is a null."""
        cells = {key: [extra.get(key) for extra in extras] for key, fit in self._fits.items() if fit != NO_FIT}
        as_json, hinted = [], []
        for extra in extras:
            others, hints = {}, {}
            for key, value in extra.items():
                if key not in cells:
                    others[key] = value
                elif type(value) is np.ndarray:
                    hints[key] = value.dtype.name
                elif value is None or value != value or is_large_int(value):
                    hints[key] = "nan" if is_nan(value) else value
            as_json.append(to_json(others) if others else None)
            hinted.append(to_json(hints) if hints else None)
        return cells | {"extra_json": as_json, "extra_hints": hinted}


def read_extra(cells: Mapping[str, Any], hints: Extra, others: Extra, *, nan_is_null: bool) -> Extra:
    """`cells` are the columns that are not ours. A value that was put there after `save` wins over the rest."""
    extra = dict(others)
    for key, cell in cells.items():
        hint = hints.get(key, _NO_HINT)
        if isinstance(hint, str) and hint != "nan" and (array := _as_array(cell, hint)) is not None:
            extra[key] = array
        elif (value := python_value(cell)) is not None and not (nan_is_null and is_nan(value)):
            extra[key] = hint if _is_rounded(value, hint) else value
        elif hint is None or str(hint) == "nan":
            extra[key] = None if hint is None else math.nan
    return extra


def json_object(text: Any, column: str) -> Extra:
    """The content of a cell of `extra_json` or `extra_hints`."""
    if text is None:
        return {}
    try:
        members = from_json(text)
        if not isinstance(members, dict) or not all(isinstance(key, str) for key in members):
            raise ValueError(f"got {type(members).__name__}")
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"{column}: expected the JSON object that save() wrote: {error}", field=column) from None
    return members


def _is_rounded(value: Any, exact: Any) -> bool:
    return type(value) is float and type(exact) is int and exact.bit_length() <= 64 and value == float(exact)


def _as_array(cell: Any, dtype: str) -> Any:
    """None if the cell is null, or has been edited so that the dtype no longer holds it."""
    with suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
        values = per_token_value(cell)
        array = np.array(values if isinstance(values, list) else np.asarray(values), array_dtype(dtype))
        if array.ndim == 1 and np.array_equal(array, values, equal_nan=True):
            return array
    return None
