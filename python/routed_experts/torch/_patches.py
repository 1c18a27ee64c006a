"""Stand-ins for the `forward` of single modules. Hooks would not do: wrappers such as PEFT call `forward` directly."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from .. import RoutingError
from ._passes import Passes
from ._topk import AnswerTopK


class Patch:
    def __init__(self, module: nn.Module, passes: Passes) -> None:
        self._module = module
        self._passes = passes
        self._had_own_forward = "forward" in vars(module)
        # Under this name, `inspect.signature` finds the arguments of the real forward, as transformers needs.
        self.__wrapped__ = module.forward
        module.forward = self

    def remove(self) -> None:
        """A patch that something else has wrapped since stays in place, and no longer changes anything."""
        while (top := _outermost_patch(self._module)) and top._passes.is_removed:
            if top._had_own_forward:
                self._module.forward = top.__wrapped__
            else:
                del self._module.forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model, such as a reference model, is free of replay."""
        return partial, (self.__wrapped__,)


def _outermost_patch(module: nn.Module) -> Patch | None:
    forward = vars(module).get("forward")
    owner = getattr(forward, "__self__", forward)
    return owner if isinstance(owner, Patch) else None


class EntryPatch(Patch):
    """Marks where a forward pass begins and ends."""

    def __init__(self, module: nn.Module, passes: Passes) -> None:
        self._argument_names = list(inspect.signature(module.forward).parameters)
        super().__init__(module, passes)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        end = self._begin(args, kwargs)
        output = None
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            _uncompiled_call(end, output)
        return output

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _uncompiled_call(self._passes.begin, dict(zip(self._argument_names, args, strict=False)) | kwargs)

    # The bookkeeping must run on every call, so it stays out of torch.compile's graphs. The real forward is compiled.
    _begin = torch.compiler.disable(_begin)
    __call__ = torch.compiler.disable(_call, recursive=False)


_uncompiled_call: Callable[..., Any] = torch.compiler.disable(lambda function, *args: function(*args))


class RouterPatch(Patch):
    """Lets `Passes` answer the router's top-k."""

    def __init__(self, module: nn.Module, passes: Passes, router: int, ordinal: int) -> None:
        self._key = torch.tensor([passes.number, router], device="cpu")
        self._router, self._ordinal = router, ordinal
        super().__init__(module, passes)
        # torch.compile makes a graph for each callable object that it meets, but layers share one for a method.
        module.forward = MethodType(_call, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        answer = AnswerTopK(self._ordinal, self._choose)
        with answer:
            output = self.__wrapped__(*args, **kwargs)
        if not answer.has_answered and not self._passes.is_removed:
            raise RoutingError(f"{type(self._module).__name__} no longer makes the top-k that replay answers")
        return output

    def _choose(self, own: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.routed_experts.choose(own, self._key)
        return _uncompiled_call(self._passes.choose, own, self._router)


def _call(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`target` is a `RouterPatch`, or in a copy of the model what `Patch.__reduce__` put in its place."""
    return target(*args, **kwargs)


_call.__name__ = "__call__"  # pickle finds a method again by this name
