"""A sample's loss mask or logprobs: one value for each token, and zero throughout the prompt."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import bool_array, host_array
from .errors import AlignmentError, FormatError, RoutingError


class TokenValues:
    """A read-only array whose leading zeros are not stored until somebody asks for the whole.

    Written out, the zeros of a long prompt would add a tenth to a group that shares the prompt's routing.
    """

    __slots__ = ("_whole", "length", "tail")

    def __init__(self, length: int, tail: NDArray[Any]) -> None:
        self.length, self.tail = length, tail
        self._whole = tail if len(tail) == length else None

    @classmethod
    def copy_of(cls, values: NDArray[Any]) -> TokenValues:
        is_set = values.view(f"u{values.itemsize}") != 0  # by the bits, so that -0.0 is kept
        first = int(is_set.argmax()) if is_set.any() else len(values)
        return cls(len(values), frozen(values[first:]))

    @property
    def zeros(self) -> int:
        """How many values come before `tail`."""
        return self.length - len(self.tail)

    def to_numpy(self) -> NDArray[Any]:
        if self._whole is None:
            data = bytes(self.zeros * self.tail.itemsize) + self.tail.tobytes()
            self._whole = np.frombuffer(data, self.tail.dtype)
        return self._whole

    def copy(self) -> TokenValues:
        return TokenValues(self.length, frozen(self.tail))

    def cut(self, end: int) -> TokenValues:
        """The first `end` values."""
        return TokenValues(end, self.tail[: max(0, end - self.zeros)])


def frozen(values: NDArray[Any]) -> NDArray[Any]:
    """A copy over `bytes`, which cannot be made writable again."""
    return np.frombuffer(values.tobytes(), values.dtype)


def read_token_values(
    generated: ArrayLike | None, logprobs: ArrayLike | None, tokens: int
) -> tuple[TokenValues | None, TokenValues | None]:
    """Checked copies of what a user gave to `Sample`."""
    mask = None if generated is None else _one_for_each(bool_array(generated, "generated"), tokens, "generated")
    values = None if logprobs is None else _one_for_each(_float_array(logprobs), tokens, "logprobs")
    if mask is not None and values is not None and (is_stray := (values != 0) & ~mask).any():
        position = int(is_stray.argmax())
        raise RoutingError(
            f"logprobs: expected 0 at position {position}, whose token was not generated, got {values[position]:g}. "
            "Entry i belongs to token i itself, and not to the token after it",
            field="logprobs",
            expected=0,
            got=float(values[position]),
            position=position,
        )
    return None if mask is None else TokenValues.copy_of(mask), None if values is None else TokenValues.copy_of(values)


def _float_array(logprobs: ArrayLike) -> NDArray[np.float32]:
    values = host_array(logprobs, "logprobs")
    if values.dtype.kind not in "fiu":
        raise FormatError(f"logprobs: expected numbers, got dtype {values.dtype}", field="logprobs")
    with np.errstate(over="ignore"):  # what is too low for float32 becomes -inf
        return values.astype(np.float32, copy=False)


def _one_for_each(values: NDArray[Any], tokens: int, field: str) -> NDArray[Any]:
    if values.shape != (tokens,):
        got = len(values) if values.ndim == 1 else values.shape
        raise AlignmentError(
            f"{field}: expected one value for each of the {tokens} tokens, prompt included, got shape {values.shape}",
            field=field,
            expected=tokens,
            got=got,
        )
    return values
