"""What the ids say: faults, differences and expert load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .. import _core
from .._model.errors import InvalidRoutingError
from .._model.layout import MoeLayout
from .._model.payload import Payload, to_source

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PROBLEMS_IN_A_MESSAGE = 5


@dataclass(frozen=True)
class Problem:
    """Positions `start` to `end - 1` are "repeated", "out_of_range", "half_missing" or "uncaptured".

    `layer` is the model's layer number, or None if every MoE layer is affected.
    """

    kind: str
    start: int
    end: int
    layer: int | None

    @property
    def tokens(self) -> range:
        return range(self.start, self.end)

    def __str__(self) -> str:
        tokens = f"token {self.start}" if len(self.tokens) == 1 else f"tokens {self.start} to {self.end - 1}"
        return f"{self.kind}: {tokens}, {'every MoE layer' if self.layer is None else f'layer {self.layer}'}"


@dataclass(frozen=True)
class Report:
    """`coverage` is the share of rows, filler aside, that are neither missing nor uncaptured."""

    coverage: float
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    def raise_for_problems(self) -> None:
        if self.problems:
            shown = "; ".join(map(str, self.problems[:_PROBLEMS_IN_A_MESSAGE]))
            hidden = len(self.problems) - _PROBLEMS_IN_A_MESSAGE
            raise InvalidRoutingError(f"the routing has problems: {shown}" + (f"; and {hidden} more" * (hidden > 0)))


@dataclass(frozen=True)
class Diff:
    """Of `compared` positions, `changed_tokens` have another set of experts; `per_layer` counts them by layer."""

    compared: int
    changed_tokens: int
    per_layer: list[int]
    first_changed: int | None


def check(routing: Payload, layout: MoeLayout) -> Report:
    """Find content that no router produces. Dense layers, filler and missing rows are not faults."""
    source = to_source(routing, "routing", _core.Options(layout=layout))
    covered, problems = _core.check(source, layout, Problem)
    rows = source.shape[0] - source.padding
    return Report(covered / rows if rows else 1.0, problems)


def diff(a: Payload, b: Payload, *, layout: MoeLayout | None = None) -> Diff:
    """Compare the sets of experts at the positions where both have a real row."""
    options = _core.Options(layout=layout)
    found = _core.compare(to_source(a, "a", options), to_source(b, "b", options), options)
    return Diff(found["compared"], found["changed"], found["changed_per_layer"], found["first_changed"])


def expert_load(routing: Payload, layout: MoeLayout) -> NDArray[np.int64]:
    """How often each expert was chosen, `[layers, num_experts]`. Filler and dense layers count nothing."""
    counts = _core.expert_load(to_source(routing, "routing", _core.Options(layout=layout)), layout)
    return np.frombuffer(memoryview(counts), np.int64).reshape(layout.layers, layout.num_experts)
