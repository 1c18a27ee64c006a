"""The tree of an episode's turns.

A turn holds what it added to its parent, so the path from `ROOT` to a turn spells out one sequence: a *branch*, which
is known by its last turn. Turns never change, and know only their parent. So branches and forks share all that they
have in common, and a turn is freed with the last branch that holds it. To edit a branch is to rebuild its last turns.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._values.parts import Parts, between, end_of
from .._values.routing import RoutedExperts
from .._values.token_ids import common_prefix

# What is known about a token. A turn that came without a loss mask leaves it unknown.
GIVEN, SAMPLED, UNKNOWN = 0, 1, 2
# Every new turn is compared with all tokens before it. So that this need not visit each turn of a long episode, every
# 8th turn also holds the tokens of the last 8 in one piece, every 64th those of the last 64, and so on.
_RUN = 8


@dataclass(eq=False, repr=False, slots=True)
class Turn:
    """Its tokens follow its parent's tokens, and its rows follow its parent's rows, which usually end one earlier."""

    parent: Turn | None
    token_ids: NDArray[Any]  # over `bytes`
    marks: NDArray[np.uint8]  # GIVEN, SAMPLED or UNKNOWN
    logprobs: NDArray[np.float32]  # NaN where unknown
    rows: Parts = ()  # without filler
    # The length and the `extra` of the sample that was added. A branch that holds only part of it has neither.
    length: int = 0
    extra: Mapping[str, Any] | None = None

    end: int = field(init=False, default=0)
    rows_end: int = field(init=False, default=0)
    _depth: int = field(init=False, default=0)
    # An ancestor, and the tokens from there to this turn's end, as an array and as the bytes that begin with them.
    _run: tuple[Turn, NDArray[Any], bytes] = field(init=False)

    def __post_init__(self) -> None:
        if self.parent is None:
            return
        self.end, self._depth = self.parent.end + len(self.token_ids), self.parent._depth + 1
        self.rows_end = end_of(self.rows[-1]) if self.rows else self.parent.rows_end
        before, ids = self.parent, self.token_ids
        if self._depth % _RUN == 0:
            runs, count = [ids], _RUN
            while self._depth % (count * _RUN) == 0:
                count *= _RUN
            while before._depth > self._depth - count:
                before, ids, _ = before._run
                runs.append(ids)
            ids = frozen(np.concatenate(runs[::-1]))
        memory: Any = ids
        while not isinstance(memory, bytes):
            memory = memory.base
        self._run = before, ids, memory

    def split(self, position: int = -1) -> tuple[Turn, list[Turn]]:
        """The last turn that holds nothing from `position` on, and the turns after it. By default, all turns."""
        turn, later = self, []
        while turn.parent is not None and (turn.end > position or turn.rows_end > position):
            later.append(turn)
            turn = turn.parent
        return turn, later[::-1]

    def cut(self, end: int) -> Turn:
        """The branch of the tokens and rows before position `end`."""
        branch, later = self.split(end)
        for turn in later:
            kept = slice(end - branch.end)
            token_ids = turn.token_ids[kept]
            rows = tuple(between(part, part.start, end) for part in turn.rows if part.start < end)
            length, extra = (turn.length, turn.extra) if turn.length <= end else (0, None)
            if len(token_ids) or rows or extra:
                branch = Turn(branch, token_ids, turn.marks[kept], turn.logprobs[kept], rows, length, extra)
        return branch

    def with_rows(self, rows: Iterable[RoutedExperts]) -> Turn:
        """The branch with further rows, and no further tokens."""
        return Turn(self, ROOT.token_ids, ROOT.marks, ROOT.logprobs, tuple(rows))

    def rows_from(self, start: int) -> list[RoutedExperts]:
        """The branch's rows from position `start` on, without a copy."""
        parts = [part for turn in self.split(start)[1] for part in turn.rows]
        return [between(part, max(start, part.start), end_of(part)) for part in parts if end_of(part) > start]

    def arrays(self) -> tuple[NDArray[Any], NDArray[np.uint8], NDArray[np.float32]]:
        """New arrays of the whole branch's token ids, marks and logprobs."""
        turns = [ROOT, *self.split()[1]]
        token_ids, marks = [turn.token_ids for turn in turns], [turn.marks for turn in turns]
        return np.concatenate(token_ids), np.concatenate(marks), np.concatenate([turn.logprobs for turn in turns])


def frozen(values: NDArray[Any]) -> NDArray[Any]:
    """A copy over `bytes`, which cannot be made writable again."""
    return np.frombuffer(values.tobytes(), values.dtype)


ROOT = Turn(None, np.frombuffer(b"", np.int32), np.empty(0, np.uint8), np.empty(0, np.float32))


def shared_lengths(branches: Iterable[Turn], ids: NDArray[Any]) -> list[int]:
    """How many leading tokens each branch has in common with `ids`. Turns that they share are compared once."""
    known, lengths, dtype, view = {ROOT: 0}, [], ids.dtype, ids.data
    for turn in branches:
        path = []
        while turn not in known:
            path.append(turn)
            turn = turn._run[0]
        shared = known[turn]
        for turn in reversed(path):
            before, held, memory = turn._run
            if shared == before.end:
                given = view[shared : turn.end]
                # `startswith` is a memcmp, which is faster than numpy's comparison and allocates nothing.
                is_same = held.dtype == dtype and memory.startswith(given)
                shared += len(given) if is_same else common_prefix(held, ids[shared:])
            known[turn] = shared
        lengths.append(shared)
    return lengths
