"""One forward pass: the experts that its routers get, and get again when a checkpoint recomputes them."""

from __future__ import annotations

import torch

from .. import MoeLayout
from .blocks import Block
from .call import Call
from .capture import CapturedPass
from .forced import narrow_type, to_device
from .guard import is_implausible
from .metrics import Metrics, PassCounts


class Pass:
    """`call` is None for a router that runs by itself, which is forced but neither captured nor counted."""

    def __init__(self, layout: MoeLayout, call: Call | None, blocks: list[Block]) -> None:
        self.call = call
        self.has_gradients = torch.is_grad_enabled()
        self.may_be_recomputed = False
        self.layers_run: set[int] = set()
        self.experts_used: dict[int, torch.Tensor] = {}  # by layer, and only if the pass may be recomputed
        self._layout, self._moe_layers = layout, layout.moe_layers
        self._narrow = getattr(torch, narrow_type(layout))
        self._routers = {layer: index for index, layer in enumerate(call.layers if call else self._moe_layers)}
        self._captures = [block.capture for block in blocks if block.capture is not None and call]
        self._own: dict[int, torch.Tensor] = {}
        self._is_rejected: torch.Tensor | None = None  # also true for tokens without a row, which are not counted
        for block in blocks:
            block.is_used = True
        self._forcing = next((block.forcing for block in reversed(blocks) if block.forcing), None)
        self._routing = self._forcing.arrange(call) if self._forcing else None
        self._counts: PassCounts | None = None
        if call and self._forcing and self._routing:
            self._counts = PassCounts(self._routing, self._forcing, layout)
        self.is_forced = self._forcing is not None
        self.is_watched = self.is_forced or bool(self._captures)

    def choose(self, layer: int, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        self.layers_run.add(layer)
        if self._captures:
            self._own[layer] = own.to(self._narrow, copy=True)
        if self._forcing is None or self._routing is None:
            return own
        recorded, keeps_own = self._routing.recorded(self._routers[layer], own)
        choices = torch.stack([own, recorded])
        if self._counts is not None:
            self._counts.add(layer, choices)
        if self._forcing.is_judged:
            # A wrong row looks plausible to some routers by chance, so a token stays rejected for the rest of the pass.
            earlier = keeps_own if self._is_rejected is None else to_device(self._is_rejected, own.device)
            self._is_rejected = earlier | is_implausible(scores, choices, self._moe_layers.index(layer))
            if self._forcing.is_guarded:
                keeps_own = self._is_rejected
        experts = torch.where(keeps_own, own, choices[1])
        if self.may_be_recomputed:
            # Deciding again would not do: near a tie, a recompute's scores can fall the other way.
            self.experts_used[layer] = experts.to(self._narrow)
        return experts

    def finish(self, metrics: Metrics) -> None:
        """Hands over the results, and drops all that a recompute does not need."""
        if self._captures and self.call is not None:
            captured = CapturedPass.of(self._layout, self.call, [self._own[layer] for layer in self.call.layers])
            for capture in self._captures:
                capture._passes.append(captured)
        if self._counts is not None:
            self._counts.finish(self._is_rejected)
            metrics.add(self._counts)
        self.call = self._forcing = self._routing = self._counts = self._is_rejected = None
        self._captures, self._own = [], {}
