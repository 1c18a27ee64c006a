"""The token ids behind a trajectory's rows. Counts cannot show that a chat template rewrote history; ids can."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._values.errors import AlignmentError
from .._values.token_ids import common_prefix, flat_integers

_RUN_RATIO = 16


def as_token_ids(token_ids: ArrayLike, field: str = "token_ids") -> NDArray[Any]:
    """A contiguous array of integers. The caller's own array is not copied."""
    ids = flat_integers(token_ids, field)
    # numpy would join uint64 and a signed type as floats.
    is_joinable = ids.dtype.isnative and (ids.dtype.kind == "i" or (ids.dtype.kind == "u" and ids.itemsize < 8))
    return np.ascontiguousarray(ids, None if is_joinable else np.int64)


class _Run(NamedTuple):
    """Consecutive tokens. `ids` views `data`, or only its beginning after a cut."""

    start: int
    ids: NDArray[Any]
    data: bytes

    @classmethod
    def copy_of(cls, start: int, ids: NDArray[Any]) -> _Run:
        data = ids.tobytes()
        return cls(start, np.frombuffer(data, ids.dtype), data)


class TokenHistory:
    """A sequence of token ids that never changes. A longer or shorter one shares its memory.

    Each run is many times as long as the next. So there are few runs to compare, and however many turns follow,
    a token is copied only a logarithmic number of times.
    """

    __slots__ = ("_length", "_runs")

    def __init__(self, runs: tuple[_Run, ...] = ()) -> None:
        self._runs = runs
        self._length = runs[-1].start + len(runs[-1].ids) if runs else 0

    def __len__(self) -> int:
        return self._length

    def to_numpy(self) -> NDArray[Any]:
        return np.concatenate([run.ids for run in self._runs] or [np.empty(0, np.int32)])

    def cut(self, end: int) -> TokenHistory:
        """The first `end` tokens."""
        if end >= self._length:
            return self
        runs = list(self._runs)
        while runs and runs[-1].start >= end:
            runs.pop()
        if runs:
            start, ids, data = runs.pop()
            runs.append(_Run(start, ids[: end - start], data))
        return TokenHistory(tuple(runs))

    def extended_to(self, ids: NDArray[Any]) -> TokenHistory:
        """The history of `ids`, which begin with these tokens."""
        if len(ids) <= self._length:
            return self
        runs, start = list(self._runs), self._length
        while runs and len(runs[-1].ids) <= _RUN_RATIO * (len(ids) - start):
            start = runs.pop().start
        return TokenHistory((*runs, _Run.copy_of(start, ids[start:])))

    def common_prefix(self, ids: NDArray[Any]) -> int:
        """How many tokens are the same from the start."""
        for start, held, data in self._runs:
            given = ids[start : start + len(held)]
            # `startswith` is a memcmp, which is faster than numpy's comparison and allocates nothing.
            if given.dtype == held.dtype and data.startswith(given.data):
                continue
            same = common_prefix(held, given)
            if same < len(held):
                return start + same
        return min(self._length, len(ids))

    def agreement_from(self, start: int, ids: NDArray[Any]) -> int:
        """As `common_prefix`, for `ids` that are known to agree below `start`."""
        for run in self._runs:
            if held := len(tail := run.ids[start - run.start :]):
                same = common_prefix(tail, ids[start:])
                start += same
                if same < held:
                    break
        return start

    def check_continued_by(self, ids: NDArray[Any]) -> None:
        position = self.common_prefix(ids)
        if position < min(self._length, len(ids)):
            expected, got = int(self.to_numpy()[position]), int(ids[position])
            raise AlignmentError(
                f"token_ids: expected token {expected} at position {position}, got {got}. "
                f"History was rewritten: go on with fork(at={position})",
                field="token_ids",
                expected=expected,
                got=got,
                position=position,
            )
