"""The hooks by which a transformers model reports to its attachment.

Nothing replaces a `forward`, so whatever else does, before or after, is undisturbed: accelerate, Liger, kernels.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code

from .._replay.attachment import Attachment
from ._lines import ModelCall
from ._survey import Survey
from ._topk import AnswerTopK, stop_answering

# Hooks are kept in dicts, and torch.compile makes a graph for each set of keys. Under one key, all layers share one.
_HOOK_KEY = -1
# Takes any arguments and does nothing, and a pickle that holds it opens without this package.
_IDLE = nullcontext.__exit__


class _Thread(threading.local):
    depth: int | None = None  # of the entry that began the running pass


class HookedModel(Attachment):
    """Holds no module, so that a model which is dropped is freed at once."""

    def __init__(self, found: Survey) -> None:
        super().__init__(found.layout, found.entries[-1:])
        self.layers = found.layout.moe_layers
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
        # A graph ignores hooks on a module that had none when it was compiled. The compiler marks what it has traced.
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
    """On each module on the way to the layers, since PEFT and fused losses skip the outer ones."""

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
            call = _read_call(inputs, self.attachment.layers)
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


def _read_call(inputs: dict[str, Any], layers: tuple[int, ...]) -> ModelCall:
    input_ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    given = inputs.get("inputs_embeds") if input_ids is None else input_ids
    if not isinstance(given, torch.Tensor) or given.ndim < 2:
        return ModelCall(layers, None)
    shape = (given.shape[0], given.shape[1])
    if mask is None or getattr(mask, "shape", None) == shape:
        return ModelCall(layers, shape, input_ids, mask)
    kind = f"has shape {list(mask.shape)}" if isinstance(mask, torch.Tensor) else f"is a {type(mask).__name__}"
    return ModelCall(layers, shape, input_ids, other_mask=f"the mask {kind}, for input_ids of shape {list(shape)}")


class _RouterHook(_Hook):
    def __init__(self, attachment: HookedModel, layer: int, ordinal: int) -> None:
        super().__init__(attachment)
        self._key = torch.tensor([attachment.number, layer], device="cpu")
        self._ordinal = ordinal

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or _uncompiled_call(self.attachment.is_watching):
            AnswerTopK(self._ordinal, self._choose).__enter__()

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        stop_answering()

    def _choose(self, own: torch.Tensor) -> torch.Tensor:
        return torch.ops.routed_experts.choose(own, self._key)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A router that is copied without its model stands in for the original, as in PEFT's `modules_to_save`."""
        return SimpleNamespace(before=_IDLE, after=_IDLE) if self.attachment.stack_id in memo else self


_uncompiled_call: Callable[..., Any] = torch.compiler.disable(lambda function: function())


def _hook(module: nn.Module, hook: _Hook) -> None:
    module._forward_pre_hooks[_HOOK_KEY] = MethodType(_before, hook)
    module._forward_hooks[_HOOK_KEY] = MethodType(_after, hook)
    module._forward_hooks.move_to_end(_HOOK_KEY, last=False)
    module._forward_pre_hooks_with_kwargs[_HOOK_KEY] = module._forward_hooks_always_called[_HOOK_KEY] = True


def _before(hook: Any, *args: Any) -> None:
    hook.before(*args)


def _after(hook: Any, *args: Any) -> None:
    hook.after(*args)


# pickle finds a method again by its name.
_before.__name__, _after.__name__ = "before", "after"

# torch.compile may trace a router's hooks as part of a graph. Where the graph breaks, it would compile each by itself,
# and it cannot compile a function that returns while still inside a mode.
for _function in (_before, _after, _RouterHook.before, _RouterHook.after, AnswerTopK.__init__, stop_answering):
    skip_code(_function.__code__)


def _unhook_all(entries: list[weakref.ref[nn.Module]]) -> None:
    outermost = next((module for entry in entries if (module := entry()) is not None), None)
    for module in outermost.modules() if outermost is not None else ():
        for hooks in ("pre_hooks", "pre_hooks_with_kwargs", "hooks", "hooks_always_called"):
            getattr(module, f"_forward_{hooks}").pop(_HOOK_KEY, None)


# A router asks through an operator, which torch.compile and selective checkpointing take as a whole. The question is
# then asked on every run, and one graph serves every batch. `key` holds an attachment's number and a layer. It is a
# CPU tensor because plain integers would be compiled in, once for each layer.
_numbers = count()
_by_number: weakref.WeakValueDictionary[int, HookedModel] = weakref.WeakValueDictionary()


def _choose(own: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    number, layer = key.tolist()
    rows = own.flatten(0, -2)
    experts = _by_number[number].choose(layer, rows)
    if experts is rows:  # an operator must not return its input
        return own.clone(memory_format=torch.contiguous_format)
    return experts.contiguous().view_as(own)


torch.library.define("routed_experts::choose", "(Tensor own, Tensor key) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
torch.library.impl("routed_experts::choose", "default", _choose)
torch.library.register_fake("routed_experts::choose", lambda own, key: own.new_empty(own.shape))
