"""Each key of `Sample.extra` as a column, which gives every value back unchanged or is refused."""

import reprlib
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from .._values.errors import RoutingError
from .arrow import ARRAY_KEY, array_dtype, import_pyarrow
from .cells import UNNAMED_INDEX, is_nan, plain_scalar
from .row import COLUMNS, FORMAT_VERSION

# What pyarrow raises for values that it cannot convert or write.
_CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, NotImplementedError, RecursionError)


class ExtraColumns:
    """A file's columns are fixed before its first row is written, so they follow from the samples known by then."""

    def __init__(self, known: Iterable[Mapping[str, Any]]) -> None:
        self._pa, self._parquet = import_pyarrow()
        by_key: dict[str, list[Any]] = {}
        for extra in known:
            for key, value in extra.items():
                by_key.setdefault(key, []).append(plain_scalar(value))
        self.fields = {key: self._field(key, values) for key, values in by_key.items()}

    def arrays(self, extras: list[Mapping[str, Any]]) -> list[Any]:
        """The columns of some rows, with a null where a sample lacks a key."""
        late = "Pass save() a list: of an iterator's samples, only the first few decide the columns"
        for extra in extras:
            for key, value in extra.items():
                if key not in self.fields or value is None:
                    _check_has_a_column(key, [value])
                    raise _refusal(key, f"it first appears after the file's columns were fixed. {late}")
        arrays = []
        for key, field in self.fields.items():
            values = [plain_scalar(extra.get(key)) for extra in extras]
            try:
                arrays.append(self._exact_array(values, field))
            except _CONVERSION_ERRORS as error:
                raise _refusal(key, f"a later value does not fit its column of {field.type}: {error}. {late}") from None
        return arrays

    def _field(self, key: str, values: list[Any]) -> Any:
        _check_has_a_column(key, values)
        pa, first = self._pa, values[0]
        try:
            needs_uint64 = all(type(value) is int for value in values) and max(values) >= 2**63
            metadata = {ARRAY_KEY: "true"} if _is_array_of_numbers(first) else None
            field = pa.field(key, pa.uint64() if needs_uint64 else pa.array(values).type, metadata=metadata)
            self._exact_array(values, field)
            # Parquet lacks some of Arrow's types, such as that of an empty dict.
            self._parquet.write_table(pa.schema([field]).empty_table(), pa.MockOutputStream())
        except _CONVERSION_ERRORS as error:
            kinds = " and ".join(sorted({type(value).__name__ for value in values}))
            advice = "Give every sample one plain type there, such as float, str or a list of them"
            raise _refusal(key, f"its values ({kinds}) fit no one column: {error}. {advice}") from None
        return field

    def _exact_array(self, values: list[Any], field: Any) -> Any:
        """pyarrow converts without a word, such as an int to a float, so its result is read back and compared."""
        array = self._pa.array(values, field.type)
        dtype = array_dtype(self._pa, field)
        for value, loaded in zip(values, array.to_pylist(), strict=True):
            if dtype is not None and loaded is not None:
                loaded = np.array(loaded, dtype)
            if not _is_same(value, loaded):
                raise ValueError(f"{reprlib.repr(value)} would be loaded as {reprlib.repr(loaded)}")
        return array


def _check_has_a_column(key: str, values: list[Any]) -> None:
    if key in COLUMNS[FORMAT_VERSION] or UNNAMED_INDEX.fullmatch(key):
        raise _refusal(key, "the file has a column of its own by that name. Use another key")
    if any(value is None for value in values):
        raise _refusal(key, "None would be loaded as an absent key. Leave the key out of that sample")


def _is_array_of_numbers(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf"


def _is_same(value: Any, loaded: Any) -> bool:
    """Equal in type too, at any depth. NaN equals itself, and a scalar of numpy's or pandas' stands for Python's."""
    value = plain_scalar(value)
    if isinstance(loaded, np.ndarray):
        return _is_array_of_numbers(value) and value.dtype == loaded.dtype and np.array_equal(value, loaded, True)
    if isinstance(loaded, list):
        return isinstance(value, list) and len(value) == len(loaded) and all(map(_is_same, value, loaded))
    if isinstance(loaded, dict):
        is_alike = isinstance(value, dict) and value.keys() == loaded.keys()
        return is_alike and all(_is_same(value[key], loaded[key]) for key in loaded)
    is_same_type = type(value) is type(loaded) or isinstance(value, (datetime, timedelta))
    return is_same_type and (value == loaded or (is_nan(value) and is_nan(loaded)))


def _refusal(key: str, reason: str) -> RoutingError:
    return RoutingError(f"extra[{key!r}] cannot be saved: {reason}", field=key)
