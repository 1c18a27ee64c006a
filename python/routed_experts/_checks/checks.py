"""`check` finds ids that no router produces, and `expert_load` counts how often each expert was chosen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _core
from .._batches.batch import Batch
from .._batches.plan import view
from .._payloads.sources import Payload
from .._values.errors import AlignmentError, InvalidRoutingError
from .._values.layout import MoeLayout
from .._values.sample import Sample
from .selection import flatten, source_of, wanted_rows

_PROBLEMS_IN_A_MESSAGE = 5
# In the order of the core's `Kind`. Pickled reports hold these indices, so add only at the end.
_KINDS = ("repeated", "out_of_range", "half_missing", "uncaptured", "stuck", "not_dense")


@dataclass(frozen=True)
class Problem:
    """Consecutive tokens whose ids have one kind of fault.

    Attributes:
        kind: "uncaptured" (a layer's ids are all zero), "repeated" (an expert is chosen twice), "out_of_range",
            "half_missing" (-1 in part of a row), "stuck" (the same row for many tokens), or "not_dense" (a dense
            layer holds a router's ids in every row, so the columns are other layers than the layout says).
        start: The position of the first token.
        end: The position after the last token.
        layer: The model's layer number, or None if every MoE layer is affected.
    """

    kind: str
    start: int
    end: int
    layer: int | None

    @property
    def tokens(self) -> range:
        """The positions of the tokens."""
        return range(self.start, self.end)

    def __str__(self) -> str:
        tokens = f"token {self.start}" if len(self.tokens) == 1 else f"tokens {self.start} to {self.end - 1}"
        return f"{self.kind}: {tokens}, {'every MoE layer' if self.layer is None else f'layer {self.layer}'}"


@dataclass(frozen=True)
class Report:
    """What `check` found. `str(report)` sums it up in one line.

    Attributes:
        coverage: The share of routing that is there. Each token counts once in each MoE layer, and is not covered
            where that layer's ids are missing or uncaptured. Filler rows do not count.
        problems: Every `Problem`, by position. Badly damaged routing can have a million, so the list is built on first
            use. `ok`, `problem_count` and `first_problems` do not build it.
    """

    coverage: float
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return self.problem_count == 0

    @property
    def problem_count(self) -> int:
        """How many problems there are."""
        return len(self.problems if "problems" in vars(self) else vars(self)["_table"])

    def first_problems(self, count: int) -> list[Problem]:
        """The same as `problems[:count]`, without making the others."""
        return self.problems[:count] if "problems" in vars(self) else _problems_in(vars(self)["_table"][:count])

    def raise_for_problems(self) -> None:
        """Do nothing if the report is `ok`.

        Raises:
            InvalidRoutingError: There are problems. Its message lists the first few.
        """
        if shown := self.first_problems(_PROBLEMS_IN_A_MESSAGE):
            hidden = self.problem_count - len(shown)
            problem = f"the routing has problems: {'; '.join(map(str, shown))}" + f"; and {hidden} more" * (hidden > 0)
            raise InvalidRoutingError(problem, field="routing", position=shown[0].start)

    def __str__(self) -> str:
        count = self.problem_count
        return f"coverage {self.coverage:.1%}, {count or 'no'} problem{'s' * (count != 1)}"

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name != "problems" or "_table" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return vars(self).setdefault("problems", _problems_in(vars(self)["_table"]))


def check(routing: Sample | Payload, layout: MoeLayout) -> Report:
    """Find content that no router produces. Hash layers, filler and whole missing rows are not faults.

    Args:
        routing: A `Sample`, or routing in any form that `decode` takes.
        layout: The model's layout.

    Returns:
        A `Report`. A fault in the ids is a problem in it, and not an exception.

    Raises:
        AlignmentError: The routing has other layers or another `top_k` than the layout.
        MissingRoutingError: There is no routing.

    Example:
        >>> report = check([[[1, 2]], [[0, 0]]], MoeLayout(1, 2, 8))
        >>> print(report, report.problems[0], sep="; ")
        coverage 50.0%, 1 problem; uncaptured: token 1, every MoE layer
    """
    found = _core.check(source_of(routing, "routing", _core.Options(layout=layout)), layout)
    table = view(found["problems"], np.int64, (-1, 4))
    if isinstance(routing, Sample):
        table = _without_repeated_text(table, routing.token_ids)
    report = Report.__new__(Report)
    vars(report).update(coverage=found["coverage"], _table=table)
    return report


def expert_load(
    routing: Sample | Batch | Payload, layout: MoeLayout, *, mask: ArrayLike | None = None
) -> NDArray[np.int64]:
    """Count how often each expert was chosen. Filler, dense layers, and missing or uncaptured ids count nothing.

    Args:
        routing: A `Sample`, a `Batch`, a `[B, T, layers, top_k]` array, or routing in any form that `decode` takes.
        layout: The model's layout.
        mask: True for the tokens to count, such as `sample.generated`: one flag for each position from 0, or the shape
            of a batch's `mask`.

    Returns:
        Counts of shape `[layers, num_experts]`.

    Raises:
        AlignmentError: The routing has other layers or another `top_k` than the layout, or `mask` another shape.
        InvalidRoutingError: An id is out of range.
        MissingRoutingError: There is no routing.

    Example:
        >>> expert_load([[[1, 2]], [[1, 3]]], MoeLayout(1, 2, 4)).tolist()
        [[0, 2, 1, 1]]
    """
    flat = flatten(routing, "routing", layout)
    chosen = routing.layers if isinstance(routing, Batch) else None
    held = layout if chosen is None else MoeLayout(len(chosen), layout.top_k, layout.num_experts)
    counts = view(_core.expert_load(flat.source, held, wanted_rows(mask, flat)), np.int64, (held.layers, -1))
    if chosen is None:
        return counts
    if (highest := max(chosen)) >= layout.layers:
        problem = f"routing: the batch holds layer {highest}, but the layout has only {layout.layers} layers"
        raise AlignmentError(problem, field="routing", expected=layout.layers, got=highest)
    by_layer = np.zeros((layout.layers, layout.num_experts), np.int64)
    by_layer[list(chosen)] = counts
    return by_layer


def _problems_in(table: NDArray[np.int64]) -> list[Problem]:
    return [
        Problem(_KINDS[kind], start, end, None if layer < 0 else layer) for kind, start, end, layer in table.tolist()
    ]


def _without_repeated_text(table: NDArray[np.int64], token_ids: NDArray[np.int32]) -> NDArray[np.int64]:
    """Drops "stuck" problems where one token repeats throughout, since its rows can really all be the same."""
    stuck = np.flatnonzero(table[:, 0] == _KINDS.index("stuck"))
    excused = [index for index in stuck if np.ptp(token_ids[table[index, 1] : table[index, 2]]) == 0]
    return np.delete(table, excused, axis=0) if excused else table
