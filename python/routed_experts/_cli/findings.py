"""What `inspect` finds out about one choice."""

from dataclasses import asdict, dataclass, replace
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
        """Whether the ids all fit a byte, although the model's do not."""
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

    def as_lines(self) -> list[str]:
        lines = [self.decoded.summary(), f"  {self._verdict()}"]
        lines += [f"  - {problem}" for problem in self.report.first_problems(_PROBLEMS_SHOWN)]
        if (hidden := self.report.problem_count - _PROBLEMS_SHOWN) > 0:
            lines.append(f"  and {hidden} more, which --json lists")
        return lines

    def _verdict(self) -> str:
        layers, dense = self.layout.layers, list(self.layout.dense_layers)
        if not self.is_layout_inferred:
            return str(self.report)
        experts = f"assuming {self.layout.num_experts} experts"
        if not dense:
            return f"{self.report} ({experts}; --config checks that)"
        if dense[-1] == len(dense) - 1 and len(dense) <= _USUAL_DENSE_LAYERS and 2 * len(dense) < layers:
            return f"{self.report} ({experts} and dense layers {dense}; --config checks that)"
        others = f" The others have {counted(self.report.problem_count, 'problem')}." * (not self.report.ok)
        return (
            f"{len(dense)} of {layers} layers are all zero: {dense}. Unless they are dense, they were not captured; "
            f"--config checks that.{others}"
        )


def lenient(layout: MoeLayout | None) -> MoeLayout | None:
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
