"""Decides which routing a router gets: that of the forward pass that it belongs to.

Under gradient checkpointing a router runs again during backward, when other routing or none is being forced. Autograd
numbers its nodes in the order that it makes them, so the number of the node that is running tells which forward pass
is being repeated. That holds for every kind of checkpointing, since none has to be known or wrapped.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from .. import MoeLayout, RoutingError
from ._capture import as_rows
from ._forced import Forced


@dataclass(eq=False)
class _Pass:
    """One call of the model. Its autograd graph keeps it alive, and with it the forced ids."""

    forced: Forced | None
    nodes: range = range(0)
    shape: tuple[int, ...] | None = None
    is_verified: bool = False
    routers_run: set[int] = field(default_factory=set)
    own_choices: dict[int, torch.Tensor] = field(default_factory=dict)


class Passes:
    """The state behind one `RouterReplay`. It is not per thread, because a GPU's backward has a thread of its own."""

    def __init__(self, layout: MoeLayout) -> None:
        self.layout = layout
        self.forced: Forced | None = None
        self.captures: list[list[torch.Tensor]] = []
        self.forced_choices = 0
        self.is_removed = False
        self.number = next(_numbers)
        self._routers = set(range(len(layout.moe_layers)))
        self._running: _Pass | None = None
        self._finished: weakref.WeakSet[_Pass] = weakref.WeakSet()
        _by_number[self.number] = self

    def begin(self, inputs: Mapping[str, Any]) -> Callable[[Any], None]:
        """The model, or a module on the way to its layers, is called. Returns what to call with its output."""
        if _in_backward():
            return lambda _: None
        is_outermost = self._running is None
        current = self._running or _Pass(self.forced)
        _admit(current, inputs)
        first_node = torch.autograd._get_sequence_nr()
        self._running = current

        def end(output: Any) -> None:
            """`output` is None if the call raised."""
            if is_outermost:
                self._running = None
                current.nodes = range(first_node, torch.autograd._get_sequence_nr())
                self._finished.add(current)
            if output is not None:
                self._tie_to_graph(current, output)
                if is_outermost and (current.forced or self.captures):
                    self._conclude(current)

        return end

    def choose(self, own: torch.Tensor, router: int) -> torch.Tensor:
        """The experts for a router whose own choice is `own`, as a new tensor."""
        if _in_backward():
            forced = self._forced_in_repeated_pass()
        elif (current := self._running) is None:  # a layer or a router that is called by itself
            forced = self.forced
        else:
            forced = current.forced
            current.routers_run.add(router)
            if self.captures:
                current.own_choices[router] = own
        if forced is None:
            return own.clone()
        self.forced_choices += 1
        return forced.choose(own, router)

    def _forced_in_repeated_pass(self) -> Forced | None:
        if (node := torch._C._current_autograd_node()) is not None:
            for finished in self._finished:
                if node._sequence_nr() in finished.nodes:
                    return finished.forced
        if not self.forced_choices:
            return None
        raise RoutingError(
            "a router ran again during backward, and its forward pass cannot be told. Call the model rather than its "
            "layers, checkpoint each layer once, and do not put the whole model inside a checkpoint"
        )

    def _tie_to_graph(self, current: _Pass, output: Any) -> None:
        def before_backward(_: object) -> None:
            if current.forced and self.is_removed:
                raise RoutingError("remove() was called between a forced forward pass and its backward")

        for tensor in _tensors(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(before_backward)

    def _conclude(self, current: _Pass) -> None:
        if missed := self._routers - current.routers_run:
            layer = self.layout.moe_layers[min(missed)]
            raise RoutingError(f"the router of layer {layer} did not run. Was it replaced after RouterReplay()?")
        if self.captures and current.shape:
            ids = as_rows(current.own_choices, current.shape, self.layout)
            current.own_choices.clear()
            for passes in self.captures:
                passes.append(ids)


def _admit(current: _Pass, inputs: Mapping[str, Any]) -> None:
    input_ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    given = embeddings if input_ids is None else input_ids
    if given is None:
        return
    current.shape = tuple(given.shape[:2])
    if current.forced:
        current.forced.admit(current.shape, given.device)
        if input_ids is not None and not current.is_verified:
            current.forced.verify(input_ids)
            current.is_verified = True


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (Mapping, tuple, list)):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)


# A compiled router asks through an operator, which torch.compile keeps in its graph without looking inside. The
# question is then asked on every run, and one graph serves every batch. `key` holds a `Passes.number` and a router's
# number. It is a CPU tensor because plain integers would be compiled in, once for each layer.
_numbers = count()
_by_number: weakref.WeakValueDictionary[int, Passes] = weakref.WeakValueDictionary()


def _choose(own: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    number, router = key.tolist()
    # A compiled graph reuses the memory of `own`, which a capture keeps.
    return _by_number[number].choose(own.clone(), router).contiguous()


torch.library.define("routed_experts::choose", "(Tensor own, Tensor key) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
torch.library.impl("routed_experts::choose", "default", _choose)
torch.library.register_fake("routed_experts::choose", lambda own, key: own.new_empty(own.shape))
