"""A sample's loss mask and logprobs, which have one value for each token.

Each is held as a *tail*: the array's bytes without its leading zeros. Written out, the zeros of a long prompt would
add a twentieth to the memory of a group that shares the prompt's routing.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import bool_array, host_array
from .errors import AlignmentError, FormatError, RoutingError


def tail_of(values: NDArray[Any] | None) -> bytes | None:
    if values is None:
        return None
    is_set = values.view(f"u{values.itemsize}") != 0  # by the bits, so that -0.0 is kept
    return values[is_set.argmax() :].tobytes() if is_set.any() else b""


def last_values(tail: bytes, count: int, dtype: type[np.generic]) -> NDArray[Any]:
    """The values of the last `count` tokens, as a read-only array."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(tail[max(0, len(tail) - size) :].rjust(size, b"\0"), dtype)


# Samples do not keep their whole arrays. The last few are remembered, so that `sample.logprobs[i]` is cheap in a loop.
all_values = lru_cache(maxsize=4)(last_values)


def unknown_logprobs(generated: NDArray[Any]) -> NDArray[np.float32]:
    """NaN at the generated tokens, and 0 at the others."""
    return np.where(generated, np.float32("nan"), np.float32(0))


def read_tails(generated: ArrayLike | None, logprobs: ArrayLike | None, tokens: int) -> list[bytes | None]:
    """Checks the mask and the logprobs that a user gave to `Sample`, and returns the tail of each."""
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
    return [tail_of(mask), tail_of(values)]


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
