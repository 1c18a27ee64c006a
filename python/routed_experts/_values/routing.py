"""The `RoutedExperts` buffer object."""

from __future__ import annotations

import math
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any, Self, SupportsIndex
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _core
from .._core import Rows, Source
from .errors import FormatError, InvalidRoutingError, RoutingError
from .options import DEFAULTS
from .pydantic_field import field_schema
from .sources import array_source, plain_shape, raw_source, rows_source

if TYPE_CHECKING:
    from pydantic_core import CoreSchema
    from typing_extensions import Buffer

_PICKLE_VERSION = 1
_NO_LIMIT = 2**63


class RoutedExperts(Rows):
    """Expert ids as `[tokens, layers, top_k]`, which cannot be changed. `np.asarray` reads them without a copy.

    Reading a reply gives one of these. The constructor accepts the result of `model_dump`.

    Args:
        shape: The rows, layers and top_k.
        data: Raw little-endian ids, or a `str` of their base64. `bytes` are used in place, and other buffers copied.
        dtype: "int16" or "uint8".
        start: The position of the token that row 0 belongs to.
        padding: How many rows at the end are filler, which stands in for a token that no router saw.

    Raises:
        FormatError: `data` does not match `shape` and `dtype`.
        InvalidRoutingError: An id is below -1.

    Example:
        >>> routing = RoutedExperts.from_numpy([[[1, 2]], [[3, 4]]])
        >>> routing[1:]
        RoutedExperts(shape=(1, 1, 2), dtype='int16', start=1, padding=0)
    """

    __slots__ = ("__weakref__", "_views")
    # Set only on rows that samples may share (see parts.py): the views of this memory that still exist, by position.
    _views: WeakValueDictionary[tuple[int, int], RoutedExperts]

    def __new__(
        cls, *, shape: Sequence[int], data: Buffer | str, dtype: DTypeLike = "int16", start: int = 0, padding: int = 0
    ) -> Self:
        options, shape = storing_as(dtype), plain_shape(shape)
        if isinstance(data, str):
            source = Source.from_object("data", data, shape, options.dtype, None, start, padding)
        else:
            source = raw_source("data", data, shape, options.dtype, start, padding)
        if type(data) is bytes:
            return cls._without_copy(data, source)
        return Rows.__new__(cls, *_core.decode(source, options))

    @classmethod
    def from_numpy(cls, array: ArrayLike, *, dtype: DTypeLike = "int16", start: int = 0, padding: int = 0) -> Self:
        """Copy an integer array of shape `[tokens, layers, top_k]`.

        Args:
            array: The ids, of any integer type. A row of -1 is a missing row.
            dtype: "int16" or "uint8".
            start: The position of the token that row 0 belongs to.
            padding: How many rows at the end are filler.

        Raises:
            FormatError: The array is not 3-D, or not of integers.
            InvalidRoutingError: `dtype` cannot hold an id.
        """
        return Rows.__new__(cls, *_core.decode(array_source(array, "array", start, padding), storing_as(dtype)))

    @classmethod
    def _without_copy(cls, data: Buffer, source: Source) -> Self:
        _core.check_ids(source, DEFAULTS)
        return Rows.__new__(cls, data, source.shape, source.wire_dtype, source.start, source.padding)

    @property
    def data(self) -> memoryview:
        """The bytes, flat and read-only."""
        return memoryview(self._bytes).toreadonly()

    @property
    def nbytes(self) -> int:
        """The size of the ids in bytes."""
        return len(self) * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * (2 if self.dtype == "int16" else 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        """A view of consecutive rows, counted from row 0 and not by position. `start` and `padding` follow."""
        if not isinstance(rows, slice):
            raise TypeError(
                f"RoutedExperts takes a slice of rows, got {type(rows).__name__}. "
                "Its fields are attributes, and np.asarray() gives the ids"
            )
        first, end, step = rows.indices(len(self))
        if step != 1:
            raise RoutingError(f"rows must stay consecutive, so the step must be 1, got {step}")
        end = max(first, end)
        padding = max(0, end - max(first, len(self) - self.padding))
        view = self.data[first * self._row_bytes : end * self._row_bytes]
        return Rows.__new__(type(self), view, (end - first, *self.shape[1:]), self.dtype, self.start + first, padding)

    def copy(self) -> Self:
        """The same rows in memory of their own, so that the parent's can be freed."""
        return Rows.__new__(type(self), *_core.decode(rows_source(self), storing_as(self.dtype)))

    def to_numpy(self, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """Copy the ids into a writable array.

        Args:
            dtype: Any integer type. By default, the routing's own.

        Raises:
            InvalidRoutingError: `dtype` cannot hold an id.
        """
        target: np.dtype[Any] = np.dtype(self.dtype if dtype is None else dtype)
        if target.kind not in "iu":
            raise InvalidRoutingError(f"dtype must be an integer type to hold expert ids, got {target}")
        if not np.can_cast(self.dtype, target):
            limits = np.iinfo(target)
            for extreme in _core.check_ids(rows_source(self), DEFAULTS):
                if not limits.min <= extreme <= limits.max:
                    raise InvalidRoutingError(f"expert id {extreme} does not fit {target}", got=extreme)
        return np.asarray(self).astype(target)

    def __dlpack__(self, **options: Any) -> Any:
        """Share the memory. torch ignores the read-only flag, so do not write to the tensor."""
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.asarray(self).__dlpack_device__()

    def model_dump(self, *, mode: str = "python", exclude_none: bool = False) -> dict[str, Any]:
        """Return plain values that the constructor accepts, in this and every later release.

        Args:
            mode: "python" gives `data` as bytes, and "json" as base64 text.
            exclude_none: Has no effect. It is here for callers that treat this as a pydantic model.

        Returns:
            A dict of `dtype`, `shape`, `data`, `start` and `padding`.
        """
        if mode not in ("python", "json"):
            raise RoutingError(f"mode must be 'python' or 'json', got {mode!r}")
        data = self.data.tobytes() if mode == "python" else b64encode(self.data).decode("ascii")
        return {
            "dtype": self.dtype,
            "shape": list(self.shape),
            "data": data,
            "start": self.start,
            "padding": self.padding,
        }

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return field_schema(cls._validate_field)

    @classmethod
    def _validate_field(cls, value: object) -> RoutedExperts:
        if isinstance(value, RoutedExperts):
            return value
        if not isinstance(value, Mapping) or not {"shape", "data"} <= value.keys():
            raise FormatError(f"expected a RoutedExperts or its model_dump(), got {type(value).__name__}")
        try:
            return cls(**value)
        except TypeError as error:  # pydantic reports only a ValueError as a validation failure
            raise FormatError(f"expected the model_dump() of a RoutedExperts: {error}") from None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        data = PickleBuffer(self.data) if int(protocol) >= 5 else self.data.tobytes()
        return type(self)._unpickle, (_PICKLE_VERSION, data, self.shape, self.dtype, self.start, self.padding)

    @classmethod
    def _unpickle(cls, version: int, *state: Any) -> Self:
        """Stored pickles call this by name, so it must stay and must read every earlier version."""
        check_pickle_version(version, _PICKLE_VERSION)
        data, shape, dtype, start, padding = state
        source = Source.from_raw("data", data, shape, dtype, start, padding)
        return cls._without_copy(PickleBuffer(data).raw(), source)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RoutedExperts):
            return NotImplemented
        return self._metadata() == other._metadata() and np.array_equal(np.asarray(self), np.asarray(other))

    def __hash__(self) -> int:
        return hash(self._metadata())

    def _metadata(self) -> tuple[object, ...]:
        return self.shape, self.dtype, self.start, self.padding

    def __repr__(self) -> str:
        return f"RoutedExperts(shape={self.shape}, dtype={self.dtype!r}, start={self.start}, padding={self.padding})"


def wrap(decoded: tuple[Any, ...]) -> RoutedExperts:
    """Make a `RoutedExperts` of `(data, shape, dtype, start, padding)`. The ids must have been checked already."""
    return Rows.__new__(RoutedExperts, *decoded)


def check_pickle_version(version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise FormatError(f"expected pickle format {newest} or older, got {version!r}: upgrade routed-experts")


def storing_as(dtype: DTypeLike) -> _core.Options:
    """Options for copying ids that are already in memory, so with no limit on their size."""
    try:
        return _core.Options(dtype=dtype, max_bytes=_NO_LIMIT)
    except RoutingError as error:  # the dtype may come from a stored dump, so a bad one is a fault of the data
        raise FormatError(str(error)) from None
