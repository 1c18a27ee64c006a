"""The state of replay on one model. An adapter's hooks report to it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn

from .. import MoeLayout, RoutingError
from . import graph
from .blocks import Blocks
from .call import Call
from .metrics import Metrics
from .passes import Pass


class UnsupportedModelError(RoutingError):
    """The model's routers cannot be found, or work in a way that replay would get wrong."""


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
        if graph.is_in_backward():
            return
        self.abandon()
        self._thread.running = Pass(self.layout, call, self.blocks.current())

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
        if current.may_repeat:
            graph.mark(output, self, current, self._refuse_if_removed if current.rows else lambda _: None)

    def abandon(self) -> None:
        """Forgets this thread's pass. After a KeyboardInterrupt, torch calls no hook that could end it."""
        self._thread.running = None

    def abandon_if_idle(self) -> None:
        """An interrupted pass that was in no block must not take in the calls of a later block."""
        if self._thread.running is not None and not self._thread.running.is_watched:
            self.abandon()

    def is_watching(self) -> bool:
        """Whether `choose` has anything to do for a router that runs now. Asking first is optional."""
        if graph.is_in_backward():
            # Also after a mere capture: a recompute must save the same tensors as its forward pass.
            return (repeated := self._repeated_pass()) is not None and repeated.is_watched
        if (current := self._running_pass()) is None:
            return any(block.arrange for block in self.blocks.current())
        return current.is_watched

    def choose(self, layer: int, own: torch.Tensor) -> torch.Tensor:
        """The experts for a router whose own choice is `own`, `[rows, top_k]`. Nothing here waits for the device."""
        if graph.is_in_backward():
            repeated = self._repeated_pass()
            self.recomputes += 1
            return own if repeated is None else repeated.repeat(layer, own)
        current = self._running_pass() or Pass(self.layout, None, self.blocks.current())
        self._has_forced |= current.rows is not None
        return current.choose(layer, own)

    def _running_pass(self) -> Pass | None:
        current = self._thread.running
        if current is not None and current.has_gradients and graph.is_checkpointed():
            current.may_repeat = True
        return current

    def _repeated_pass(self) -> Pass | None:
        repeated: Pass | None = graph.running_mark(self)
        if repeated is None and self._has_forced:
            raise RoutingError(
                "a router ran again during backward, and its forward pass cannot be told. Either the model's call did "
                "not return, its layers were called by themselves, or a reentrant checkpoint holds the whole model or "
                "another checkpoint. For the last two, pass use_reentrant=False"
            )
        return repeated

    def _refuse_if_removed(self, _: object) -> None:
        if self.is_removed:
            raise RoutingError("remove() was called between a forced forward pass and its backward")
