"""The hooks by which a torch model reports to its attachment.

No `forward` is replaced, so libraries that do replace one (accelerate, Liger, kernels) work before and after us.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from types import MethodType, SimpleNamespace
from typing import Any, cast

import torch
from torch import nn
from torch._dynamo import eval_frame

from .. import MoeLayout
from .._replay.attachment import Attachment
from ._call import read_call
from ._survey import Survey
from ._topk import AnswerTopK, stop_answering

# A module keeps its hooks in dicts, and torch.compile makes a graph for each set of keys. So we use the same key in
# every module, and all layers share one graph.
_HOOK_KEY = -1
# Stands in for a hook in a copy of the model. It does nothing, and a pickle that holds it opens without this package.
_IDLE = nullcontext.__exit__


class _Thread(threading.local):
    depth: int | None = None  # which of the entry modules began the running pass; 0 is the outermost


class HookedModel(Attachment):
    """Holds no module, so that a model which is dropped is freed at once."""

    def __init__(self, found: Survey, given_layout: MoeLayout | None) -> None:
        super().__init__(found.layout, found.entries[-1:])
        self.given_layout = given_layout  # the survey may have corrected it
        self.layers = found.layout.moe_layers
        self.tokens_argument = found.tokens_argument
        self.stack_id = id(found.stack)
        self.last_depth = len(found.entries) - 1
        self.entered = _Thread()
        self.number = next(_numbers)
        _by_number[self.number] = self
        for depth, module in enumerate(found.entries):
            _hook(module, _EntryHook(self, depth, module))
        for layer, module, ordinal in found.routers:
            _hook(module, _RouterHook(self, layer, ordinal))
        self.on_remove.append(partial(_unhook_all, [weakref.ref(entry) for entry in found.entries]))
        # A compiled graph ignores new hooks on a module that had none. Dynamo marks the weights that it has traced.
        if any(hasattr(weight, "_dynamo_static_input_type") for weight in found.stack.parameters()):
            torch.compiler.reset()

    def abandon(self) -> None:
        super().abandon()
        self.entered.depth = None
        stop_answering()


class _Hook:
    def __init__(self, attachment: HookedModel) -> None:
        self.attachment = attachment

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model, such as a reference model, is free of replay."""
        return SimpleNamespace, (), {"before": _IDLE, "after": _IDLE}


class _EntryHook(_Hook):
    """Begins and ends a pass. Each module above the layers has one, as PEFT and fused losses skip the outer ones."""

    def __init__(self, attachment: HookedModel, depth: int, module: nn.Module) -> None:
        super().__init__(attachment)
        self._depth = depth
        self._argument_names = list(inspect.signature(type(module).forward).parameters)[1:]

    # The bookkeeping must run on every call, so it stays out of torch.compile's graphs.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        entered = self.attachment.entered
        if entered.depth is None or entered.depth >= self._depth:
            inputs = dict(zip(self._argument_names, args, strict=False)) | kwargs
            call = read_call(inputs, self.attachment.tokens_argument, self.attachment.layers)
            # If this module's arguments do not show the input, those of the next may.
            if call.shape is not None or self._depth == self.attachment.last_depth:
                self.attachment.begin(call)
                entered.depth = self._depth

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self.attachment.entered.depth == self._depth:
            self.attachment.entered.depth = None
            stop_answering()
            self.attachment.end(output)


class _RouterHook(_Hook):
    def __init__(self, attachment: HookedModel, layer: int, ordinal: int) -> None:
        super().__init__(attachment)
        self._key = torch.tensor([attachment.number, layer], device="cpu")
        self._ordinal = ordinal

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or _uncompiled_call(self.attachment.is_watching):
            AnswerTopK(self._ordinal, self._choose).__enter__()  # type: ignore[no-untyped-call]

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        stop_answering()

    def _choose(self, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        experts: torch.Tensor = torch.ops.routed_experts.choose(scores.detach(), own, self._key)
        return experts

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A router that is copied without its model stands in for the original, as in PEFT's `modules_to_save`."""
        return SimpleNamespace(before=_IDLE, after=_IDLE) if self.attachment.stack_id in memo else self


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled_call(function: Callable[[], bool]) -> bool:
    return function()


def _hook(module: nn.Module, hook: _Hook) -> None:
    module._forward_pre_hooks[_HOOK_KEY] = MethodType(_before, hook)
    module._forward_hooks[_HOOK_KEY] = MethodType(_after, hook)
    # First, so that other hooks' own calls of `topk` are left alone.
    cast(OrderedDict[int, Any], module._forward_hooks).move_to_end(_HOOK_KEY, last=False)
    module._forward_pre_hooks_with_kwargs[_HOOK_KEY] = module._forward_hooks_always_called[_HOOK_KEY] = True


def _before(hook: Any, *args: Any) -> None:
    hook.before(*args)


def _after(hook: Any, *args: Any) -> None:
    hook.after(*args)


# pickle finds a method again by its name.
_before.__name__, _after.__name__ = "before", "after"

# torch.compile may trace a router's hooks as part of a graph. Where the graph breaks, it would compile each by itself,
# and it cannot compile a function that returns while still inside a mode. Nothing else needs Dynamo's private call.
if hasattr(eval_frame, "skip_code"):
    for _function in (_before, _after, _RouterHook.before, _RouterHook.after, AnswerTopK.__init__, stop_answering):
        eval_frame.skip_code(_function.__code__)


def _unhook_all(entries: list[weakref.ref[nn.Module]]) -> None:
    outermost = next((module for entry in entries if (module := entry()) is not None), None)
    for module in outermost.modules() if outermost is not None else ():
        for hooks in ("pre_hooks", "pre_hooks_with_kwargs", "hooks", "hooks_always_called"):
            getattr(module, f"_forward_{hooks}").pop(_HOOK_KEY, None)


# A router gets its experts from a custom operator, which torch.compile and selective checkpointing do not look into.
# So its Python code runs in every pass, and one graph serves every batch. `key` holds an attachment's number and a
# layer. It is a CPU tensor because plain integers would be compiled in, which takes a graph for each layer.
_numbers = count()
_by_number: weakref.WeakValueDictionary[int, HookedModel] = weakref.WeakValueDictionary()


def _choose(scores: torch.Tensor, own: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    number, layer = key.tolist()
    flat_own = own.flatten(0, -2)
    experts = _by_number[number].choose(layer, scores.flatten(0, -2), flat_own)
    if experts is flat_own:  # an operator must not return its input
        return own.clone(memory_format=torch.contiguous_format)
    return experts.contiguous().view_as(own)


_SCHEMA = "(Tensor scores, Tensor own, Tensor key) -> Tensor"
torch.library.define("routed_experts::choose", _SCHEMA, tags=[torch.Tag.cudagraph_unsafe])
torch.library.impl("routed_experts::choose", "default", _choose)
torch.library.register_fake("routed_experts::choose", lambda scores, own, key: own.new_empty(own.shape))
