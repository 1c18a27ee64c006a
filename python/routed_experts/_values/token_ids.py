"""Token ids as arrays, and comparisons between them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .errors import AlignmentError, FormatError

_HIGHEST = np.iinfo(np.int32).max


def flat_integers(token_ids: ArrayLike, field: str = "token_ids") -> NDArray[Any]:
    """`token_ids` as an array, without a copy if it is one already."""
    try:
        ids = np.asarray(token_ids)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{field}: expected a flat sequence of integers: {error}", field=field) from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise FormatError(
            f"{field}: expected a flat sequence of integers, got shape {ids.shape} of {ids.dtype}", field=field
        )
    return ids


def frozen_token_ids(token_ids: ArrayLike, field: str = "token_ids") -> NDArray[np.int32]:
    """A read-only copy. It is backed by `bytes`, so that nobody can make it writable again."""
    return np.frombuffer(token_id_bytes(token_ids, field), np.int32)


def token_id_bytes(token_ids: ArrayLike, field: str) -> bytes:
    """The ids as int32. Negative ones are refused, because a batch marks its padding with -1."""
    if (plain := _core.plain_token_ids(token_ids)) is not None:
        return plain
    ids = flat_integers(token_ids, field)
    if ids.size and (ids.min() < 0 or ids.max() > _HIGHEST):
        position = int(((ids < 0) | (ids > _HIGHEST)).argmax())
        raise FormatError(
            f"{field}: expected a token id from 0 to {_HIGHEST} at position {position}, got {ids[position]}",
            field=field,
            got=int(ids[position]),
            position=position,
        )
    return ids.astype(np.int32, copy=False).tobytes()


def common_prefix(a: NDArray[Any], b: NDArray[Any]) -> int:
    """How many tokens are the same from the start."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def token_mismatch(
    field: str, *, expected: int, got: int, position: int, sample: int | None = None, place: str = "", cause: str
) -> AlignmentError:
    """The error for a token that is not the one that its routing was recorded for.

    `place` says where the wrong token lies in the caller's own input, such as "in row 3". `cause` may explain it.
    """
    which = f"at position {position}" if sample is None else f"of sample {sample}, position {position}"
    parts = [f"{field}: expected token {expected} {which}", place, f"got {got}. {cause}"]
    problem = ", ".join(filter(None, parts))
    return AlignmentError(problem, field=field, expected=int(expected), got=int(got), position=position)
