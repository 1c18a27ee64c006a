"""A trajectory's turns in a pickle: plain values in a flat list, so that no private name or recursion is involved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._values.parts import Parts, check_consecutive, for_pickle, shareable
from .._values.token_values import last_values
from .placing import as_token_ids
from .tree import GIVEN, ROOT, UNKNOWN, Turn, frozen


def flatten(branches: Iterable[Turn]) -> tuple[list[Any], dict[Turn, int]]:
    """A record for each turn, parents first, and each turn's number. `ROOT` is number 0, and has no record."""
    records, numbers = [], {ROOT: 0}
    for branch in branches:
        parent = ROOT
        for turn in branch.split()[1]:
            if turn not in numbers:
                numbers[turn] = len(numbers)
                values = turn.token_ids.tolist(), turn.marks.tobytes(), turn.logprobs.tobytes(), for_pickle(turn.rows)
                records.append((numbers[parent], *values, turn.length, dict(turn.extra or {})))
            parent = turn
    return records, numbers


def unflatten(records: list[Any]) -> list[Turn]:
    """The turns, by their numbers."""
    turns = [ROOT]
    for parent, token_ids, marks, logprobs, rows, length, extra in records:
        check_consecutive(rows, turns[parent].rows_end)
        arrays = frozen(as_token_ids(token_ids)), np.frombuffer(marks, np.uint8), np.frombuffer(logprobs, "<f4")
        turns.append(Turn(turns[parent], *arrays, tuple(map(shareable, rows)), length, extra))
    return turns


def old_branch(rows: Parts, token_ids: list[int], values: Any = ([], (b"", 0), (b"", 0), {})) -> tuple[Turn, Any]:
    """The one sequence in a pickle of versions 1 to 3, and the same with the tokens that a fork dropped, or None.

    Only version 3 has `values`: those tokens; the tails of the mask and of the logprobs, each with the position from
    which a turn had none; and `extra`.
    """
    dropped, (mask, no_mask_from), (tail, no_logprobs_from), extra = values
    count = len(token_ids) + len(dropped)
    marks, logprobs = last_values(mask, count, np.uint8).copy(), last_values(tail, count, np.float32).copy()
    positions = np.arange(count)
    if no_mask_from is not None:
        marks[(positions >= no_mask_from) & (marks == GIVEN)] = UNKNOWN
    if no_logprobs_from is not None:
        logprobs[(positions >= no_logprobs_from) & (marks != GIVEN) & (logprobs == 0)] = np.nan
    _, branch = unflatten([(0, token_ids + dropped, marks, logprobs, rows, len(token_ids), extra)])
    return (branch.cut(len(token_ids)), branch) if dropped else (branch, None)
