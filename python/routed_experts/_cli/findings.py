"""What `inspect` finds out about one choice, and about a whole file."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routed_experts import LimitError, MoeLayout, Report, RoutedExperts, Sample, check, expert_load

from .reading import Decoded
from .terminal import counted

_ANY_EXPERT = 1 << 15
_BYTE_VALUES = 256
# Far above any model's layers times experts. A few bytes of input must not ask for gigabytes of counters.
_MAX_COUNTERS = 1 << 22
_PROBLEMS_SHOWN = 20
# Models that begin with dense layers have up to this many.
_USUAL_DENSE_LAYERS = 3


@dataclass
class Findings:
    decoded: Decoded
    layout: MoeLayout
    is_layout_inferred: bool
    report: Report
    load: NDArray[np.int64]

    @property
    def could_be_wrapped(self) -> bool:
        """Whether the model has more experts than a byte can number, and yet every id fits one."""
        return bool(np.asarray(self.decoded.routing).max(initial=0) < _BYTE_VALUES < self.layout.num_experts)

    def as_json(self) -> dict[str, Any]:
        routing = self.decoded.routing
        return {
            "ok": self.report.ok,
            "form": self.decoded.form,
            "shape": routing.shape,
            "start": routing.start,
            "padding": routing.padding,
            "layout": {**asdict(self.layout), "inferred": self.is_layout_inferred},
            "coverage": self.report.coverage,
            "problems": [vars(problem) for problem in self.report.problems],
            "expert_load": self.load.tolist(),
        }

    @property
    def suspect_layers(self) -> tuple[int, ...]:
        """Without a config, the layers of zeros, unless they look like the few dense layers that begin some models."""
        zero = self.layout.dense_layers if self.is_layout_inferred else ()
        is_usual = len(zero) <= _USUAL_DENSE_LAYERS and 2 * len(zero) < self.layout.layers
        return () if is_usual and zero == tuple(range(len(zero))) else zero

    def as_lines(self) -> list[str]:
        lines = [self.decoded.summary(), f"  {self._verdict()}"]
        lines += [f"  - {problem}" for problem in self.report.first_problems(_PROBLEMS_SHOWN)]
        if (hidden := self.report.problem_count - _PROBLEMS_SHOWN) > 0:
            lines.append(f"  and {hidden} more, which --json lists")
        return lines

    def _verdict(self) -> str:
        if not (zero := self.suspect_layers):
            return f"{self.report}{_assumptions(self.layout) if self.is_layout_inferred else ''}"
        others = "" if self.report.ok else f" The others have {counted(self.report.problem_count, 'problem')}."
        return (
            f"{len(zero)} of {self.layout.layers} layers are all zero: {list(zero)}. Unless they are dense, they were "
            f"not captured; --config checks that.{others}"
        )


@dataclass
class Summary:
    """One line for a file of many samples, in place of two for each."""

    samples: int = 0
    rows: int = 0
    covered_rows: float = 0
    faults: Counter[str] = field(default_factory=Counter)
    suspect_layers: set[tuple[int, ...]] = field(default_factory=set)
    widest_inferred: MoeLayout | None = None

    def add(self, result: Findings | str) -> bool:
        """Returns whether the sample needs lines of its own: it has problems, or is the first with these zeros."""
        self.samples += 1
        if isinstance(result, str):
            self.faults["unreadable or without routing"] += 1
            return True
        rows = len(result.decoded.routing) - result.decoded.routing.padding
        self.rows, self.covered_rows = self.rows + rows, self.covered_rows + rows * result.report.coverage
        zero, is_new = result.suspect_layers, result.suspect_layers not in self.suspect_layers
        self.suspect_layers.add(zero)
        self.faults.update({"with problems": not result.report.ok, "with layers that are all zero": bool(zero)})
        if result.is_layout_inferred and not zero:
            layouts = result.layout, self.widest_inferred or result.layout
            self.widest_inferred = max(layouts, key=lambda layout: layout.num_experts)
        return not result.report.ok or (bool(zero) and is_new)

    def __str__(self) -> str:
        parts = [counted(self.samples, "sample"), counted(self.rows, "row")]
        if self.rows and not any(self.suspect_layers):
            parts.append(f"coverage {self.covered_rows / self.rows:.1%}")
        parts += [f"{count:,} {fault}" for fault, count in self.faults.items() if count] or ["no problems"]
        return ", ".join(parts) + (_assumptions(self.widest_inferred) if self.widest_inferred else "")


def _assumptions(inferred: MoeLayout) -> str:
    dense = f" and dense layers {list(inferred.dense_layers)}" if inferred.dense_layers else ""
    return f" (assuming {inferred.num_experts} experts{dense}; --config checks that)"


def with_any_expert(layout: MoeLayout | None) -> MoeLayout | None:
    """The layout to decode with. It lets an id that is out of range through, to be listed with the other problems."""
    return layout and replace(layout, num_experts=_ANY_EXPERT)


def examine(decoded: Decoded, given: MoeLayout | None) -> Findings:
    routing = decoded.routing
    experts_seen = int(np.asarray(routing).max(initial=0)) + 1
    _, layers, top_k = routing.shape
    if layers * max(experts_seen, top_k) > _MAX_COUNTERS:
        raise LimitError(f"{layers} layers of {max(experts_seen, top_k)} experts are more than any model has")
    layout = given or _infer_layout(routing, experts_seen)
    load = expert_load(routing, replace(layout, num_experts=max(layout.num_experts, experts_seen)))
    report = check(_with_tokens(decoded), layout)
    return Findings(decoded, layout, given is None, report, load[:, : layout.num_experts])


def _infer_layout(routing: RoutedExperts, experts_seen: int) -> MoeLayout:
    _, layers, top_k = routing.shape
    is_zero = np.asarray(routing).max(axis=0, initial=0).max(axis=1) == 0
    dense = [] if top_k == 1 or is_zero.all() else np.flatnonzero(is_zero).tolist()
    return MoeLayout(layers, top_k, max(top_k, experts_seen), dense)


def _with_tokens(decoded: Decoded) -> Sample | RoutedExperts:
    """With the tokens, `check` can tell a stuck buffer from text that repeats itself."""
    routing, tokens = decoded.routing, decoded.tokens
    end = routing.start + len(routing)
    if tokens is None or tokens.start != 0 or len(tokens.ids) < end or routing.padding > 1:
        return routing
    return Sample(tokens.ids[:end], routing)
