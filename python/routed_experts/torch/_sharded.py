"""What the probe must know about FSDP1, FSDP2 and DeepSpeed, to run a sharded model and leave it fit to train."""

from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel


def modules_above(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules that hold the named one, beginning with `model`."""
    path = name.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


def root_of(wrapped: nn.Module, model: nn.Module) -> nn.Module:
    """The module to call: the outermost wrapper that gathers the model's weights, or else the model itself.

    Other wrappers are skipped. DDP would wait for the other ranks, and a user's own may take other arguments.
    """
    around = modules_above(wrapped, next(name for name, module in wrapped.named_modules() if module is model))
    sharding = (each for each in around if isinstance(each, FSDPModule | FullyShardedDataParallel) or _is_engine(each))
    return next(sharding, model)


def lacks_fsdp1_root(root: nn.Module) -> bool:
    """Whether FSDP1 holds the weights from further out. A pass that skips its root leaves it unable to run."""
    is_flat = any(hasattr(each, "_is_flat_param") or hasattr(each, "_fsdp_flattened") for each in root.parameters())
    return is_flat and not isinstance(root, FullyShardedDataParallel)


def input_device(root: Any) -> torch.device:
    """Where the model computes. With offloading, that is not where its weights are stored."""
    if isinstance(root, FullyShardedDataParallel):
        return cast(torch.device, root.compute_device)
    if _is_engine(root):
        return torch.device(root.device)
    first = next((module for module in root.modules() if isinstance(module, nn.Embedding)), root)
    weight = next(first.parameters())
    if hasattr(weight, "device_mesh") and not weight.is_meta:
        return torch.device(weight.device_mesh.device_type)
    offloaded_from = getattr(getattr(first, "_hf_hook", None), "execution_device", None)  # by accelerate
    return torch.device(weight.device if offloaded_from is None else offloaded_from)


def forget_pass(root: Any) -> None:
    """Undoes what a forward pass without a backward leaves behind."""
    # FSDP keeps some weights gathered until backward. An optimizer that was built on those would train nothing.
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    if isinstance(root, FullyShardedDataParallel) and root._handle and root._handle.uses_sharded_strategy:
        root._handle.reshard(True)
    # ZeRO-3 prefetches weights in the order of its first pass, and breaks if training uses them in another.
    if _is_engine(root) and root.zero_optimization_partition_weights():
        coordinator = getattr(root.optimizer, "parameter_offload", root.optimizer).get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()


def _is_engine(module: nn.Module) -> bool:
    """Whether it is DeepSpeed's engine, without importing DeepSpeed."""
    return hasattr(type(module), "zero_optimization_partition_weights")
