"""Finds a model's routers by watching one tiny forward pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import MoeLayout
from .._replay.attachment import UnsupportedModelError
from ._sharded import forget_pass, input_device
from ._topk import TOP_K, first_argument

_LOOKUPS = (torch.gather, torch.Tensor.gather, torch.take_along_dim, torch.Tensor.__getitem__)


@dataclass
class Router:
    """A module that calls `topk` with the shapes of a choice of experts."""

    name: str
    module: nn.Module
    ordinal: int  # how many other top-ks the module makes first: those choose groups of experts
    width: int  # how many scores it chooses from
    indices: torch.Tensor
    has_token_rows: bool  # whether it has one row for each input token
    is_translated: bool = False  # whether its indices only serve to look up other integers


def watch_routers(model: nn.Module, root: nn.Module, layout: MoeLayout, is_transformers: bool) -> list[Router]:
    """Calls `root` once, and returns the routers of `model` in the order in which they ran.

    The model's train or eval mode, its parameters and the random generators are left as they were.
    """
    # Sparse attention takes a top-k over the tokens, so there must not be as many tokens as experts.
    shape = (2, 3 if layout.num_experts > 3 else 7)
    watcher = _Watcher(shape, layout)
    try:
        device = input_device(root)
        devices = [] if device.type in ("cpu", "meta") else [device]
        with (
            _evaluating(root),
            watcher.following(model),
            torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"),
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            _precision_for_attention(model, device),
        ):
            tokens = torch.arange(1, shape[1] + 1, device=device).repeat(shape[0], 1)
            with watcher:
                if is_transformers:
                    root(input_ids=tokens, use_cache=False, return_dict=True)  # verl's fused forward needs the last
                else:
                    root(tokens)
    except Exception as error:
        raise UnsupportedModelError(
            f"cannot find the routers of {type(model).__name__}: calling it with token ids alone raised "
            f"{type(error).__name__}: {error}. Pass the language model, with its weights loaded and on their device. "
            "If it is sharded, pass its outermost wrapper, on every rank"
        ) from error
    finally:
        forget_pass(root)
    return watcher.routers


def _precision_for_attention(model: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """Flash attention and its like take no fp32, so a trainer runs fp32 weights under autocast. So must the probe."""
    config: Any = getattr(model, "config", None)
    takes_fp32 = getattr(config, "_attn_implementation", None) in (None, "eager", "sdpa")
    if takes_fp32 or next(model.parameters()).dtype != torch.float32:
        return nullcontext()
    # CUDA's default is fp16, in which a model that was trained in bf16 can overflow.
    dtype = torch.float16 if getattr(config, "dtype", None) == torch.float16 else torch.bfloat16
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    return torch.autocast(device.type, dtype, cache_enabled=False)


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


@dataclass
class _Running:
    """A module that has been called and has not yet returned."""

    name: str
    module: nn.Module
    is_in_forward: bool = False  # and not in a hook, such as one that logs a top-k of the scores
    top_ks: int = 0
    router: Router | None = None


class _Watcher(TorchFunctionMode):
    """Sees every torch call, and notes which module makes each top-k."""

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

        def begin_or_end_forward(*_: object) -> None:
            running = self._stack[-1]
            running.is_in_forward, running.top_ks = not running.is_in_forward, 0

        def leave(*_: object) -> None:
            self._stack.pop()

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_pre_hook(begin_or_end_forward))
                hooks.enter_context(module.register_forward_hook(begin_or_end_forward, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in TOP_K and self._stack:
            self._saw_top_k(first_argument(args, kwargs), result[1])
        elif func in _LOOKUPS and self._stack and (router := self._stack[-1].router):
            # A router looks up scores by expert. If it looks up integers, its top-k gave something other than experts.
            uses_choice = any(value is router.indices for value in (*args[1:], *(kwargs or {}).values()))
            router.is_translated |= uses_choice and not result.is_floating_point()
        return result

    def _saw_top_k(self, scores: torch.Tensor, indices: torch.Tensor) -> None:
        caller = self._stack[-1]
        if caller.is_in_forward and indices.shape[-1] == self._top_k and scores.shape[-1] in self._widths:
            if caller.router:  # only a module's last such top-k chooses the experts
                self.routers = [router for router in self.routers if router is not caller.router]
            has_token_rows = indices.shape[:-1] in self._rows
            caller.router = Router(caller.name, caller.module, caller.top_ks, scores.shape[-1], indices, has_token_rows)
            self.routers.append(caller.router)
        for running in self._stack:
            running.top_ks += 1
