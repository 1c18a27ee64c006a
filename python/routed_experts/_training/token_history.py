"""The token ids behind a trajectory's rows. Counts cannot show that a chat template rewrote history; ids can."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from .._model.errors import AlignmentError, FormatError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

TokenIds: TypeAlias = "NDArray[np.int64]"


def as_token_ids(token_ids: ArrayLike) -> TokenIds:
    """A private copy."""
    try:
        ids = np.asarray(token_ids)
    except (TypeError, ValueError) as error:
        raise FormatError(f"token_ids: expected a flat sequence of integers: {error}") from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise FormatError(f"token_ids: expected a flat sequence of integers, got shape {ids.shape} of {ids.dtype}")
    return ids.astype(np.int64)


def common_prefix(held: TokenIds, ids: TokenIds) -> int:
    length = min(len(held), len(ids))
    differs = held[:length] != ids[:length]
    return int(differs.argmax()) if differs.any() else length


def check_same_history(held: TokenIds, ids: TokenIds) -> None:
    position = common_prefix(held, ids)
    if position < min(len(held), len(ids)):
        raise AlignmentError(
            f"token_ids: expected token {held[position]} at position {position}, got {ids[position]}. "
            f"History was rewritten: go on with fork(at={position})"
        )
