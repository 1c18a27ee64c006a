"""Gives each router that a model runs its layer, and refuses a model that replay would get wrong."""

import re
import warnings
from dataclasses import dataclass

from torch import nn

from .. import MoeLayout, RoutingError
from .._replay.attachment import UnsupportedModelError
from ._probe import Router, watch_routers


@dataclass(frozen=True)
class Survey:
    layout: MoeLayout
    routers: list[tuple[int, nn.Module, int]]  # each with its layer, and the `ordinal` of its top-k
    stack: nn.Module  # the list of layers
    entries: list[nn.Module]  # the modules through which a call can reach the layers, outermost first


def survey(model: nn.Module) -> Survey:
    try:
        declared = MoeLayout.from_config(model.config)
    except RoutingError as error:
        raise _refusal(model, str(error)) from None
    if _is_under_fsdp1(model):
        # A pass that does not come through FSDP1's root leaves it unable to run.
        raise _refusal(model, "it is inside FullyShardedDataParallel (FSDP1). Attach before wrapping it")
    found = watch_routers(model, declared)
    if not found:
        raise _refusal(model, f"no module picks the top {declared.top_k} of {declared.num_experts} experts by a top-k")
    if translated := [router.name for router in found if router.is_translated]:
        raise _refusal(model, f"the top-k in {translated[0]} picks something other than expert ids")
    if other := [router.name for router in found if not router.has_token_rows]:
        raise _refusal(
            model, f"{other[0]} routes other rows than input_ids. Pass the part of the model that reads those"
        )
    if len({router.name for router in found}) < len(found):
        raise _refusal(model, "a router runs several times in one forward pass")

    places = [_place(model, router.name, declared.layers) for router in found]
    if len(stacks := sorted({stack for stack, _ in places})) > 1:
        raise _refusal(model, f"it has routers in both {stacks[0]} and {stacks[1]}. Pass the module that holds one")
    routers = {layer: router for (_, layer), router in zip(places, found, strict=True)}
    if unpicked := [layer for layer in declared.moe_layers if layer not in routers]:
        raise _refusal(model, f"layer {unpicked[0]} has experts, but no top-k picks them")
    if left_out := [router.name for router in found if all(router is not last for last in routers.values())]:
        warnings.warn(
            f"{type(model).__name__} has several routers in a layer, and routing has room for one. Only the last is "
            f"replayed: {left_out[0]} and its like make their own choice",
            stacklevel=3,
        )

    dense, hashed = (set(others) - routers.keys() for others in (declared.dense_layers, declared.hash_layers))
    layout = MoeLayout(declared.layers, declared.top_k, max(router.width for router in found), dense, hashed)
    path = stacks[0].split(".")
    entries = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    modules = [(layer, each, router.ordinal) for layer, router in routers.items() for each in _stand_ins(model, router)]
    return Survey(layout, modules, model.get_submodule(stacks[0]), entries)


def unwrap(wrapped: nn.Module) -> nn.Module:
    """The transformers model inside wrappers such as DistributedDataParallel, PEFT and torch.compile."""
    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(wrapped).__name__}")
    for module in wrapped.modules():
        # A DeepSpeed engine has a config too, which is a dict or a path.
        if hasattr(vars(module).get("config"), "model_type"):
            return module
    raise _refusal(wrapped, "it has no config, so it is not a transformers model")


def _is_under_fsdp1(model: nn.Module) -> bool:
    return any(hasattr(weight, "_is_flat_param") or hasattr(weight, "_fsdp_flattened") for weight in model.parameters())


def _stand_ins(model: nn.Module, router: Router) -> list[nn.Module]:
    """PEFT's `modules_to_save` keeps a copy for each adapter beside the original, and any of them may run."""
    if not (found := re.fullmatch(r"(.*)\.(?:modules_to_save\.[^.]+|original_module)(?:\.(.*))?", router.name)):
        return [router.module]
    wrapper = model.get_submodule(found[1])
    return [copy.get_submodule(found[2] or "") for copy in (wrapper.original_module, *wrapper.modules_to_save.values())]


def _place(model: nn.Module, name: str, layers: int) -> tuple[str, int]:
    """The list of layers that holds a module, and its layer: "model.layers.3.mlp.gate" gives ("model.layers", 3)."""
    path = name.split(".")
    for depth, step in enumerate(path):
        stack = model.get_submodule(".".join(path[:depth]))
        if isinstance(stack, nn.ModuleList) and len(stack) == layers:
            return ".".join(path[:depth]), int(step)
    raise _refusal(model, f"the router {name} is not in a list of {layers} layers, the number in its config")


def _refusal(model: nn.Module, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"cannot replay routing in {type(model).__name__}: {reason}")
