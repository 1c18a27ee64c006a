"""Compares the tokens that routing belongs to with the tokens that a trainer is about to run."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._values.arrays import host_array
from .._values.errors import AlignmentError, FormatError, RoutingError
from .._values.token_ids import token_mismatch


def known_tokens(token_ids: NDArray[np.int32] | None) -> NDArray[np.int32]:
    if token_ids is None:
        problem = "there are no token ids to verify against: every sample must be a Sample, which holds its tokens"
        raise RoutingError(problem, field="token_ids")
    return token_ids


def read_input_ids(input_ids: ArrayLike) -> NDArray[Any]:
    ids = host_array(input_ids, "input_ids")
    if ids.size and ids.dtype.kind not in "iu":
        raise FormatError(f"input_ids: expected integers, got dtype {ids.dtype}", field="input_ids")
    return ids


def wrong_shape(expected: tuple[int, ...], got: tuple[int, ...]) -> AlignmentError:
    """The error's `expected` and `got` are the numbers of tokens if those differ, and otherwise the shapes."""
    counts = int(np.prod(expected)), int(np.prod(got))
    facts = counts if counts[0] != counts[1] else (expected, got)
    problem = f"input_ids: expected shape {expected}, one token for each row of routing, got shape {got}"
    return AlignmentError(problem, field="input_ids", expected=facts[0], got=facts[1])


def check_same_tokens(
    expected: NDArray[Any], given: NDArray[Any], field: str, locate: Callable[[int], tuple[int, int]]
) -> None:
    """Both arrays are flat, and `expected` is -1 at padding. `locate` returns the sample and the position of a row."""
    differs = (expected != given) & (expected >= 0)
    if differs.any():
        row = int(differs.argmax())
        sample, position = locate(row)
        raise token_mismatch(
            field,
            expected=expected[row],
            got=given[row],
            position=position,
            sample=sample,
            place=f"in row {row}",
            cause="The tokens were changed, or are laid out in another way than their routing",
        )
