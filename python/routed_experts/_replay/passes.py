"""One forward pass: the experts that its routers get, and get again in a recompute."""

from __future__ import annotations

import torch

from .. import MoeLayout
from .blocks import Block
from .call import Call
from .capture import CapturedPass
from .metrics import Metrics, PassCounts
from .rows import Rows, narrow_type


class Pass:
    """`call` is None for a router that is called by itself, which is forced but neither captured nor counted."""

    def __init__(self, layout: MoeLayout, call: Call | None, blocks: list[Block]) -> None:
        self.call = call
        self.has_gradients = torch.is_grad_enabled()
        self.may_repeat = False
        self.layers_run: set[int] = set()
        self.rows: Rows | None = None
        self._layout = layout
        self._narrow = getattr(torch, narrow_type(layout))
        self._routers = {layer: index for index, layer in enumerate(call.layers if call else layout.moe_layers)}
        self._captures = [block.capture for block in blocks if block.capture is not None and call]
        self._own: dict[int, torch.Tensor] = {}
        self._unforced: dict[int, torch.Tensor] = {}
        self._counts: PassCounts | None = None
        for block in blocks:
            block.is_used = True
        if forcing := [arrange for block in blocks if (arrange := block.arrange)]:
            self.rows = forcing[-1](call)
        if self.rows is not None and call is not None:
            self._counts = PassCounts(self.rows, layout)
        self.is_watched = self.rows is not None or bool(self._captures)

    def choose(self, layer: int, own: torch.Tensor) -> torch.Tensor:
        self.layers_run.add(layer)
        if self._captures:
            self._own[layer] = own.to(self._narrow, copy=True)
        if self.rows is None:
            return own
        experts = self.rows.experts(self._routers[layer], own)
        if self.may_repeat:
            self._unforced[layer] = own.index_select(0, self.rows.on(own.device).unforced).to(self._narrow)
        if self._counts is not None:
            self._counts.add(layer, own, experts)
        return experts

    def repeat(self, layer: int, own: torch.Tensor) -> torch.Tensor:
        """What `choose` gave. Near a tie, a recompute's own choice can differ from that of its forward pass."""
        if self.rows is None:
            return own
        experts = self.rows.experts(self._routers[layer], own)
        return experts.index_copy_(0, self.rows.on(own.device).unforced, self._unforced[layer].long())

    def finish(self, metrics: Metrics) -> None:
        """Hands over the results, and drops all that a recompute does not need."""
        if self._captures and self.call is not None:
            captured = CapturedPass.of(self._layout, self.call, [self._own[layer] for layer in self.call.layers])
            for capture in self._captures:
                capture._passes.append(captured)
        if self._counts is not None:
            metrics.add(self._counts)
        self.call, self._captures, self._own, self._counts = None, [], {}, None
