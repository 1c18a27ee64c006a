"""Finds the routers of one pipeline stage, and the server's number for the layer of each.

Megatron is not imported. Trainers patch and subclass it, so its parts are known by their attributes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import nn

from .. import AlignmentError, MoeLayout
from .._replay.attachment import UnsupportedModelError
from ._settings import refuse_bypass


@dataclass(frozen=True, eq=False)
class Chunk:
    """One pipeline stage, or one of a rank's virtual stages."""

    path: list[nn.Module]  # from the outermost wrapper to the language model
    routers: dict[int, Any]  # those to replay, by layer

    @property
    def model(self) -> Any:
        return self.path[-1]

    def refuse_bypass(self) -> None:
        # A hybrid model's layers have configs of their own.
        configs = {id(module.config): module.config for module in (self.model, *self.routers.values())}
        for config in configs.values():
            refuse_bypass(config, self.model.decoder)


def find_language_model(wrapped: Any) -> list[nn.Module]:
    """The modules from `wrapped` to the `GPTModel` or `HybridModel` in it, past DDP, float16 or a vision model."""
    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"model_or_chunks must be a torch.nn.Module or a list of them, got {type(wrapped).__name__}")
    for name, module in wrapped.named_modules():
        decoder = dict(module.named_children()).get("decoder")
        # A vision encoder has a decoder too, but no experts.
        if hasattr(decoder, "input_tensor") and (module.config.num_moe_experts or any(_hybrid_moe_flags(module))):
            steps = name.split(".") if name else []
            return [wrapped.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    raise UnsupportedModelError(
        f"cannot replay routing in {type(wrapped).__name__}: it holds no Megatron GPTModel or HybridModel with experts"
    )


def read_chunk(path: list[nn.Module], layout: MoeLayout) -> Chunk:
    model: Any = path[-1]
    layer_of, routers = _layers_by_number(model, layout), {}
    # The routers of multi-token prediction lie outside the decoder.
    for router in (module for module in model.decoder.modules() if "routing_type" in vars(module)):
        if not hasattr(router, "router_replay"):
            raise UnsupportedModelError("cannot replay routing: it needs the routers of megatron-core 0.16 or later")
        if getattr(router, "is_hash_layer", False):
            continue
        _check_same("experts", layout.num_experts, router.num_experts)
        _check_same("experts for each token", layout.top_k, router.topk)
        layer = layer_of.get(router.layer_number)
        if layer not in layout.moe_layers or layer in routers:
            problem = f"the layout has no place for the router of Megatron's layer number {router.layer_number}"
            raise AlignmentError(problem, field="layout", got=router.layer_number)
        routers[layer] = router
    chunk = Chunk(path, routers)
    chunk.refuse_bypass()
    return chunk


def _layers_by_number(model: Any, layout: MoeLayout) -> dict[int, int]:
    """The server's layer for each `layer_number` that has experts, on whichever stage it lies."""
    layers = sorted(layout.moe_layers + layout.hash_layers)
    if flags := _hybrid_moe_flags(model):
        # A hybrid model numbers attention and MLP apart, where a server may not. They agree on the order.
        numbers = [number for number, has_experts in enumerate(flags, start=1) if has_experts]
        _check_same("layers with experts", len(layers), len(numbers))
        return dict(zip(numbers, layers, strict=True))
    _check_same("layers", layout.layers, model.config.num_layers)
    return {layer + 1: layer for layer in layers}


def _hybrid_moe_flags(model: Any) -> Sequence[bool]:
    """Whether each layer of a hybrid model has experts. Empty for a `GPTModel`."""
    if entries := getattr(model, "hybrid_layer_config_list", None):
        # The list holds a config for each layer, and bare classes as markers.
        decoder = takewhile(lambda entry: getattr(entry, "__name__", None) != "MTPSplit", entries)
        return [type(entry).__name__ == "MoELayerConfig" for entry in decoder if not isinstance(entry, type)]
    pattern = getattr(model, "hybrid_layer_pattern", None) or ""
    # "|" separates the stages, and multi-token prediction follows "/".
    return [symbol == "E" for symbol in pattern.partition("/")[0].replace("|", "")]


def _check_same(what: str, expected: int, got: int) -> None:
    if expected != got:
        problem = f"the layout has {expected} {what}, but the model has {got}"
        raise AlignmentError(problem, field="layout", expected=expected, got=got)
