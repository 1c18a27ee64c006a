"""A trajectory's branches in a pickle: plain values in a flat list, which needs no private name and no recursion."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._values.parts import Parts, check_consecutive, for_pickle, shareable
from .._values.token_values import last_values
from .branches import Branches
from .placing import as_token_ids
from .tree import GIVEN, ROOT, UNKNOWN, Turn, frozen

# What versions 1 and 2 amount to: no dropped tokens, no mask and no logprobs from position 0 on, and no extra.
_NO_VALUES: Any = [], (b"", 0), (b"", 0), {}


def to_plain(branches: Branches) -> tuple[Any, ...]:
    """Turns are numbered, parents first, and each becomes one record. `ROOT` is number 0, and has none."""
    records, numbers = [], {ROOT: 0}
    for tip in (*branches.tips, branches.uncut or ROOT):
        parent = ROOT
        for turn in tip.split()[1]:
            if turn not in numbers:
                numbers[turn] = len(numbers)
                values = turn.token_ids.tolist(), turn.marks.tobytes(), turn.logprobs.tobytes(), for_pickle(turn.rows)
                records.append((numbers[parent], *values, turn.length, dict(turn.extra or {})))
            parent = turn
    tips, uncut = [numbers[tip] for tip in branches.tips], branches.uncut and numbers[branches.uncut]
    return records, tips, branches.trained_from, branches.latest_index, uncut


def from_plain(
    records: list[Any], tips: list[int], trained_from: list[int], latest: int, uncut: int | None
) -> Branches:
    turns = [ROOT]
    for parent, *record in records:
        turns.append(_turn_of(turns[parent], record))
    return Branches(tuple(turns[tip] for tip in tips), tuple(trained_from), latest, turns[uncut] if uncut else None)


def _turn_of(parent: Turn, record: list[Any]) -> Turn:
    token_ids, marks, logprobs, rows, length, extra = record
    check_consecutive(rows, parent.rows_end)
    arrays = frozen(as_token_ids(token_ids)), np.frombuffer(marks, np.uint8), np.frombuffer(logprobs, "<f4")
    return Turn(parent, *arrays, tuple(map(shareable, rows)), length, extra)


def from_one_sequence(rows: Parts, token_ids: list[int], values: Any = _NO_VALUES) -> Branches:
    """Reads versions 1 to 3, which stored one sequence and not its turns. It becomes a single turn."""
    # `dropped` are the tokens that a fork at the last row had cut off. The mask and the logprobs cover those too.
    # Each of the two comes with the position of the first turn that lacked it, or None.
    dropped, (mask_tail, no_mask_from), (logprobs_tail, no_logprobs_from), extra = values
    positions = np.arange(len(token_ids) + len(dropped))
    marks = last_values(mask_tail, len(positions), np.uint8).copy()
    logprobs = last_values(logprobs_tail, len(positions), np.float32).copy()
    # From that position on, a stored zero may only mean that the value was absent.
    if no_mask_from is not None:
        marks[(positions >= no_mask_from) & (marks == GIVEN)] = UNKNOWN
    if no_logprobs_from is not None:
        logprobs[(positions >= no_logprobs_from) & (marks != GIVEN) & (logprobs == 0)] = np.nan
    turn = _turn_of(ROOT, [token_ids + dropped, marks, logprobs, rows, len(token_ids), extra])
    return Branches((turn,)).fork(len(token_ids) if dropped else None)
