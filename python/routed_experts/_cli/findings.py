"""What `inspect` finds out about one choice."""

from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model.layout import MoeLayout
from .._model.routing import RoutedExperts
from .._training.checks import Report, check, expert_load
from .reading import Decoded, decode_choice

_ANY_EXPERT = 1 << 15


@dataclass
class Findings:
    decoded: Decoded
    layout: MoeLayout
    is_layout_inferred: bool
    report: Report
    load: NDArray[np.int64]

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
            "problems": [asdict(problem) for problem in self.report.problems],
            "expert_load": self.load.tolist(),
        }


def examine(label: str, reply: Any, choice: int, args: Namespace, given: MoeLayout | None) -> Findings:
    # An id out of range is to be reported with the other problems, so decoding must let it through.
    decoded = decode_choice(label, reply, choice, args, given and replace(given, num_experts=_ANY_EXPERT))
    routing = decoded.routing
    experts_seen = int(np.asarray(routing).max(initial=0)) + 1
    layout = given or _infer_layout(routing, experts_seen)
    load = expert_load(routing, replace(layout, num_experts=max(layout.num_experts, experts_seen)))
    return Findings(decoded, layout, given is None, check(routing, layout), load[:, : layout.num_experts])


def _infer_layout(routing: RoutedExperts, experts_seen: int) -> MoeLayout:
    _, layers, top_k = routing.shape
    is_zero = np.asarray(routing).max(axis=0, initial=0).max(axis=1) == 0
    dense = [] if top_k == 1 or is_zero.all() else np.flatnonzero(is_zero).tolist()
    return MoeLayout(layers, top_k, max(top_k, experts_seen), dense)
