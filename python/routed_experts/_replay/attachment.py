"""The state of replay on one model. An adapter's hooks report to it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn

from .. import MoeLayout, RoutingError
from .._values.public_name import publish
from . import graph
from .blocks import Blocks
from .call import Call
from .metrics import Metrics
from .passes import Pass


class UnsupportedModelError(RoutingError):
    """The model's routers cannot be found, or work in a way that replay would get wrong."""


publish("routed_experts.torch", UnsupportedModelError)

_SHARED_CHECKPOINT = (
    "one checkpoint holds several calls of the model, and its recompute cannot tell their routing apart. "
    "Give each call a checkpoint of its own, or checkpoint the layers"
)


class _Thread(threading.local):
    running: Pass | None = None


# The model's hooks keep its attachment alive. This table keeps neither alive.
_attached: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class Attachment:
    """Every `RouterReplay` of a model is a handle on one of these.

    The adapter calls `begin` and `end` around each call of the model, and `choose` for each router. It appends to
    `on_remove` whatever undoes its changes to the model.

    Args:
        layout: The whole model's layout, even if this rank holds only some of its layers.
        modules: The modules by which `of` finds this attachment again.
    """

    def __init__(self, layout: MoeLayout, modules: Iterable[nn.Module]) -> None:
        if absent := list(graph.absent_calls()):
            raise UnsupportedModelError(
                f"replay needs {' and '.join(absent)}, which torch {torch.__version__} lacks. Use torch 2.8 or later, "
                "or a newer routed-experts"
            )
        self.layout = layout
        self.blocks = Blocks()
        self.metrics = Metrics(layout)
        self.on_remove: list[Callable[[], object]] = []
        self.is_removed = False
        self.recomputes = 0
        self._has_forced = False
        self._thread = _Thread()
        _attached.update(dict.fromkeys(modules, weakref.ref(self)))

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> Self | None:
        """The attachment that one of these modules already has."""
        found = (_attached[module]() for module in modules if module in _attached)
        return next((each for each in found if isinstance(each, cls) and not each.is_removed), None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model is free of replay, so a handle that is copied along with it is attached to nothing."""
        return Attachment, (self.layout, ()), {"is_removed": True}

    def remove(self) -> None:
        self.is_removed = True
        while self.on_remove:
            self.on_remove.pop()()

    def begin(self, call: Call) -> None:
        """The model is called. Raises if the call does not fit the routing that is forced."""
        if not graph.is_in_backward():
            self.abandon()
            self._thread.running = Pass(self.layout, call, self.blocks.current())
            return
        self.recomputes += 1
        if self._has_forced and graph.is_second_call(self):
            raise RoutingError(_SHARED_CHECKPOINT)

    def end(self, output: Any) -> None:
        """The model has returned. `output` is None if it raised."""
        if graph.is_in_backward() or (current := self._thread.running) is None:
            return
        self._thread.running = None
        if output is None or current.call is None:
            return
        if current.is_watched and (missed := set(current.call.layers) - current.layers_run):
            raise RoutingError(f"the router of layer {min(missed)} did not run. Was it replaced after RouterReplay()?")
        current.finish(self.metrics)
        if current.may_be_recomputed:
            graph.tag(output, self, current, self._refuse_if_removed if current.is_forced else lambda _: None)

    def abandon(self) -> None:
        """Forgets this thread's pass. After a KeyboardInterrupt, torch calls no hook that could end it."""
        self._thread.running = None

    def abandon_if_unwatched(self) -> None:
        """A pass that was interrupted outside any block still counts as running, and would hide a new block."""
        if self._thread.running is not None and not self._thread.running.is_watched:
            self.abandon()

    def is_watching(self) -> bool:
        """Whether a router that runs now is forced or captured. If not, it need not call `choose`."""
        if graph.is_in_backward():
            # Also after a mere capture: a recompute must save the same tensors as its forward pass.
            return (recomputed := self._recomputed_pass()) is not None and recomputed.is_watched
        if (current := self._running_pass()) is None:
            return any(block.forcing for block in self.blocks.current())
        return current.is_watched

    def choose(self, layer: int, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        """The experts that a router must use. Nothing here waits for the device.

        Args:
            layer: The router's layer.
            scores: `[tokens, experts]`: what the router ranks the experts by, before it masks any group of them.
            own: `[tokens, top_k]`: the experts that it has chosen.
        """
        if not graph.is_in_backward():
            current = self._running_pass() or Pass(self.layout, None, self.blocks.current())
            self._has_forced |= current.is_forced
            return current.choose(layer, scores, own)
        self.recomputes += 1
        if (recomputed := self._recomputed_pass()) is None or not recomputed.is_forced:
            return own
        if (experts := recomputed.experts_used[layer]).shape != own.shape:
            raise RoutingError(_SHARED_CHECKPOINT)
        return experts.long()

    def _running_pass(self) -> Pass | None:
        current = self._thread.running
        if current is not None and current.has_gradients and graph.is_checkpointed():
            current.may_be_recomputed = True
        return current

    def _recomputed_pass(self) -> Pass | None:
        recomputed: Pass | None = graph.running_tag(self)
        if recomputed is None and self._has_forced:
            raise RoutingError(
                "a router ran again during backward, and its forward pass cannot be told. Either one checkpoint holds "
                "several calls of the model, a call did not return, the layers were called by themselves, or a "
                "reentrant checkpoint holds the whole model or another checkpoint: then pass use_reentrant=False"
            )
        return recomputed

    def _refuse_if_removed(self, _: object) -> None:
        if self.is_removed:
            raise RoutingError("remove() was called between a forced forward pass and its backward")
