"""Works out which layer each of a model's routers belongs to, and refuses a model that replay would get wrong."""

import inspect
import re
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from .. import MoeLayout, RoutingError
from .._replay.attachment import UnsupportedModelError
from ._probe import Router, watch_routers
from ._sharded import lacks_fsdp1_root, modules_above, root_of


@dataclass(frozen=True)
class Survey:
    layout: MoeLayout
    routers: list[tuple[int, nn.Module, int]]  # each with its layer, and the `ordinal` of its top-k
    stack: nn.Module  # the list of layers
    entries: list[nn.Module]  # the modules through which a call can reach the layers, outermost first
    tokens_argument: str  # the argument of their `forward` that holds the token ids


def survey(wrapped: nn.Module, layout: MoeLayout | None = None) -> Survey:
    """Runs the model once to find its routers. Without `layout`, its transformers config says what to look for."""
    model = unwrap(wrapped, layout)
    try:
        declared = layout or MoeLayout.from_config(model.config)
    except RoutingError as error:
        raise _refusal(model, str(error)) from None
    root = root_of(wrapped, model)
    if lacks_fsdp1_root(root):
        raise _refusal(model, "it is inside FullyShardedDataParallel (FSDP1). Pass the wrapper, and not what it holds")
    is_transformers = layout is None or hasattr(type(model), "base_model_prefix")
    found = watch_routers(model, root, declared, is_transformers)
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
    actual = MoeLayout(declared.layers, declared.top_k, max(router.width for router in found), dense, hashed)
    modules = [(layer, each, router.ordinal) for layer, router in routers.items() for each in _copies_of(model, router)]
    stack = model.get_submodule(stacks[0])
    if not is_transformers:
        return Survey(actual, modules, stack, [model], _first_argument(model))
    return Survey(actual, modules, stack, modules_above(model, stacks[0]), "input_ids")


def unwrap(wrapped: nn.Module, layout: MoeLayout | None = None) -> nn.Module:
    """The model inside wrappers such as DistributedDataParallel, PEFT and torch.compile."""
    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(wrapped).__name__}")
    if not isinstance(layout, MoeLayout | None):
        raise TypeError(f"layout must be a MoeLayout, got {type(layout).__name__}")
    for module in wrapped.modules():
        # Not getattr, which wrappers forward. A DeepSpeed engine has a config of its own, which is a dict or a path.
        if layout is None and hasattr(vars(module).get("config"), "model_type"):
            return module
        # Wrappers take `*args`, apart from PEFT's.
        if layout is not None and _first_argument(module) and not hasattr(type(module), "get_base_model"):
            return module
    remedy = "pass layout=, and take the token ids as the first named argument of forward"
    raise _refusal(wrapped, f"it has no config, so it is not a transformers model. For any other model, {remedy}")


def _first_argument(module: nn.Module) -> str:
    """The name of the first argument of its `forward`. Empty if that is `*args`."""
    arguments = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return arguments[0].name if arguments and arguments[0].kind != inspect.Parameter.VAR_POSITIONAL else ""


def _copies_of(model: nn.Module, router: Router) -> list[nn.Module]:
    """PEFT's `modules_to_save` keeps a copy for each adapter beside the original, and any of them may run."""
    name = router.name.replace("._fsdp_wrapped_module", "")  # FSDP1 wraps only the copies that are trained
    if not (found := re.fullmatch(r"(.*)\.(?:modules_to_save\.[^.]+|original_module)(?:\.(.*))?", name)):
        return [router.module]
    wrapper: Any = model.get_submodule(found[1])
    return [copy.get_submodule(found[2] or "") for copy in (wrapper.original_module, *wrapper.modules_to_save.values())]


def _place(model: nn.Module, name: str, layers: int) -> tuple[str, int]:
    """The list of layers that holds a module, and its layer: "model.layers.3.mlp.gate" gives ("model.layers", 3)."""
    path = name.split(".")
    for depth, stack in enumerate(modules_above(model, name)):
        is_list = isinstance(stack, nn.ModuleList | nn.Sequential | nn.ModuleDict) and path[depth].isdigit()
        if is_list and len(stack._modules) == layers:
            return ".".join(path[:depth]), int(path[depth])
    raise _refusal(model, f"the router {name} is not in a list of {layers} layers, the number in its config or layout")


def _refusal(model: nn.Module, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"cannot replay routing in {type(model).__name__}: {reason}")
