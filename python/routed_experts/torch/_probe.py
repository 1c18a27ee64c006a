"""Finds a model's routers by watching one tiny forward pass."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import MoeLayout
from .._replay.attachment import UnsupportedModelError
from ._topk import TOP_K, first_argument

_LOOKUPS = (torch.gather, torch.Tensor.gather, torch.take_along_dim, torch.Tensor.__getitem__)


@dataclass
class Router:
    """One top-k that has the shape of a choice of experts."""

    name: str
    module: nn.Module
    ordinal: int  # how many other top-ks the module makes first: those choose groups of experts
    width: int
    indices: torch.Tensor
    has_token_rows: bool  # whether it has one row for each of input_ids
    is_translated: bool = False  # whether its indices only serve to look up other integers


def watch_routers(model: nn.Module, layout: MoeLayout) -> list[Router]:
    """Every such top-k in order. The model's modes, its parameters and the random generators are left as they were."""
    # Sparse attention takes a top-k over the tokens, so there must not be as many tokens as experts.
    shape = (2, 3 if layout.num_experts > 3 else 7)
    watcher = _Watcher(shape, layout)
    try:
        device = _input_device(model)
        devices = [] if device.type in ("cpu", "meta") else [device]
        with (
            _evaluating(model),
            watcher.following(model),
            torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"),
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            _precision_for_attention(model, device),
        ):
            input_ids = torch.arange(1, shape[1] + 1, device=device).repeat(shape[0], 1)
            with watcher:
                model(input_ids=input_ids, use_cache=False)
    except Exception as error:
        raise UnsupportedModelError(
            f"cannot find the routers of {type(model).__name__}: calling it with input_ids alone raised "
            f"{type(error).__name__}: {error}. Pass the language model, with its weights loaded and on their device, "
            "and attach before any wrapper that shards them"
        ) from error
    finally:
        _reshard(model)
    return watcher.routers


def _input_device(model: nn.Module) -> torch.device:
    first = next((module for module in model.modules() if isinstance(module, nn.Embedding)), model)
    # Weights that accelerate has offloaded are on the meta device until they run.
    runs_on = getattr(getattr(first, "_hf_hook", None), "execution_device", None)
    return next(first.parameters()).device if runs_on is None else torch.device(runs_on)


def _precision_for_attention(model: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """Flash attention and its like take no fp32, so a trainer runs fp32 weights under autocast."""
    takes_fp32 = getattr(model.config, "_attn_implementation", None) in (None, "eager", "sdpa")
    if takes_fp32 or next(model.parameters()).dtype != torch.float32:
        return nullcontext()
    autocast: AbstractContextManager[Any] = torch.autocast(device.type, cache_enabled=False)
    return autocast


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def _reshard(model: nn.Module) -> None:
    """FSDP2 keeps some parameters gathered until backward. An optimizer that was built on those would train nothing."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


@dataclass
class _Running:
    name: str
    module: nn.Module
    top_ks: int = 0
    router: Router | None = None


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, shape: tuple[int, int], layout: MoeLayout) -> None:
        super().__init__()
        self.routers: list[Router] = []
        self._stack: list[_Running] = []
        self._rows = (shape, (shape[0] * shape[1],))
        self._top_k = layout.top_k
        # Zaya's router has one more output, which skips the experts.
        self._widths = (layout.num_experts, layout.num_experts + 1)

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        names = {module: name for name, module in model.named_modules()}

        def enter(module: nn.Module, *_: object) -> None:
            self._stack.append(_Running(names[module], module))

        def leave(*_: object) -> None:
            self._stack.pop()

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in TOP_K:
            self._saw_top_k(first_argument(args, kwargs), result[1])
        elif func in _LOOKUPS and self._stack and (router := self._stack[-1].router):
            # A router looks up scores by expert. If it looks up integers, its top-k gave something other than experts.
            uses_choice = any(value is router.indices for value in (*args[1:], *(kwargs or {}).values()))
            router.is_translated |= uses_choice and not result.is_floating_point()
        return result

    def _saw_top_k(self, scores: torch.Tensor, indices: torch.Tensor) -> None:
        caller = self._stack[-1]
        if indices.shape[-1] == self._top_k and scores.shape[-1] in self._widths:
            if caller.router:
                self.routers = [router for router in self.routers if router is not caller.router]
            has_token_rows = indices.shape[:-1] in self._rows
            caller.router = Router(caller.name, caller.module, caller.top_ks, scores.shape[-1], indices, has_token_rows)
            self.routers.append(caller.router)
        for running in self._stack:
            running.top_ks += 1
