"""Which Arrow type holds some values of `extra` without changing any of them.

pyarrow infers types too, but only from all the values at once, and it converts some in silence, such as True to 1.0.
Here each value has a *fit*, which says what can hold it, and `common_fit` combines those one value at a time:

- a tuple lists the types that can hold a scalar, best first. The empty one, `NO_FIT`, means that no column will do;
- a list holds the fit of a list's members, and a dict the fit of each field of a struct;
- None means that nothing is known yet, as about the members of an empty list.
"""

from contextlib import suppress
from decimal import Decimal
from functools import reduce
from itertools import compress
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np

from .extra_values import is_unicode

Fit: TypeAlias = tuple[Any, ...] | list["Fit"] | dict[str, "Fit"] | None

NO_FIT = ()
MAX_EXACT_IN_FLOAT = 2**53
MAX_COLUMNS = 1000
_NULL = ("null",)
_FIT_OF_TYPE = {
    type(None): _NULL,
    bool: ("bool",),
    float: ("float64",),
    bytes: ("binary",),
    tuple: NO_FIT,
    UUID: NO_FIT,
}
_NUMBER_TYPES = ("int64", "uint64", "float64")
# Readers refuse a schema that is nested much more deeply than this.
_MAX_LEVELS = 16
_DECIMAL_DIGITS = 38


def fit_of(pa: Any, value: Any, level: int = 0) -> Fit:
    """The fit of a result of `snapshot`."""
    if (kind := type(value)) in _FIT_OF_TYPE:
        return _FIT_OF_TYPE[kind]
    if kind is int:
        fits = -(2**63) <= value < 2**63, 0 <= value < 2**64, abs(value) <= MAX_EXACT_IN_FLOAT
        return tuple(compress(_NUMBER_TYPES, fits))
    if kind is str:
        return ("string",) if is_unicode(value) else NO_FIT
    if level == _MAX_LEVELS:
        return NO_FIT
    if kind is list:
        return _list_of(reduce(common_fit, (fit_of(pa, member, level + 1) for member in value), None))
    if kind is dict:
        # pandas turns a struct's integers into floats if a row lacks the struct, which would round a large one.
        if len(value) > MAX_COLUMNS or not all(map(can_name_a_column, value)) or any(map(is_large_int, value.values())):
            return NO_FIT
        return _struct_of({key: fit_of(pa, member, level + 1) for key, member in value.items()})
    with suppress(ValueError, TypeError, ArithmeticError, NotImplementedError):  # Arrow has no type for it
        if kind is np.ndarray:
            is_column = level == 0 and value.ndim == 1 and value.dtype.isnative
            return (pa.list_(pa.from_numpy_dtype(value.dtype)),) if is_column else NO_FIT
        if (scalar := pa.scalar(value)).as_py() == value:
            return _decimal_types(pa, scalar.type) if kind is Decimal else (scalar.type,)
    return NO_FIT


def common_fit(a: Fit, b: Fit) -> Fit:
    if a == b or a is None or b is None:
        return b if a is None else a
    if _NULL in (a, b):
        # Inside a list or a struct, pandas cannot tell a None among numbers from NaN.
        other = b if a == _NULL else a
        return NO_FIT if isinstance(other, tuple) and other and other[0] in _NUMBER_TYPES else other
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(each for each in a if each in b)
    if isinstance(a, list) and isinstance(b, list):
        return _list_of(common_fit(a[0], b[0]))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return _struct_of({key: common_fit(a[key], b[key]) for key in a})
    return NO_FIT


def arrow_field(pa: Any, name: str, fit: Fit) -> Any:
    """The best field for any fit but `NO_FIT`."""
    if isinstance(fit, list):
        return pa.field(name, pa.list_(arrow_field(pa, "item", fit[0])))
    if isinstance(fit, dict):
        return pa.field(name, pa.struct([arrow_field(pa, *member) for member in fit.items()]))
    # Any type can hold nulls alone. Arrow has one just for them, but pyarrow 16 loses members of lists of that type.
    return pa.field(name, fit[0] if fit and fit != _NULL else "string")


def can_name_a_column(key: Any) -> bool:
    return isinstance(key, str) and key.isprintable()


def is_large_int(value: Any) -> bool:
    return type(value) is int and abs(value) > MAX_EXACT_IN_FLOAT


def _list_of(members: Fit) -> Fit:
    return NO_FIT if members == NO_FIT else [members]


def _struct_of(fields: dict[str, Fit]) -> Fit:
    # Parquet has no struct without fields.
    return fields if fields and NO_FIT not in fields.values() else NO_FIT


def _decimal_types(pa: Any, narrowest: Any) -> Fit:
    whole_digits = narrowest.precision - narrowest.scale
    scales = range(max(0, narrowest.scale), _DECIMAL_DIGITS - max(0, whole_digits) + 1)
    return tuple(pa.decimal128(_DECIMAL_DIGITS, scale) for scale in scales)
