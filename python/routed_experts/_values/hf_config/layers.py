"""What a Hugging Face config says about experts. Every model family spells it differently."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import FormatError
from .settings import Settings

_EXPERT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k", "top_k_experts")
_FIRST_MOE_KEYS = (
    "first_k_dense_replace",
    "num_dense_layers",
    "num_dense_blocks",
    "dense_mlp_idx",
    "moe_layer_start_index",
)
_NESTING_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
_MAX_NESTING = 3
_MAX_LAYERS = 1 << 16


def read_config(source: Any) -> tuple[int, int, int, list[int], list[int]]:
    """Returns the arguments of `MoeLayout`: layers, top_k, num_experts, dense_layers and hash_layers."""
    config = _text_decoder_config(
        Settings(_read_file(Path(source)) if isinstance(source, (str, os.PathLike)) else source)
    )
    blocks = _hybrid_blocks(config)
    layers = len(blocks) or _count_layers(config)
    is_moe = blocks or _moe_flags(config, layers)
    dense = [layer for layer in range(layers) if not is_moe[layer]]
    # LongCat's routers can also pick "zero experts", which pass a token through. Their ids follow the others.
    experts = config.required(*_EXPERT_KEYS) + config.number("zero_expert_num")
    return layers, config.required(*_TOP_K_KEYS), experts, dense, _hash_layers(config, is_moe[:layers])


def _read_file(path: Path) -> Any:
    file = path / "config.json" if path.is_dir() else path
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file}: the config is cut off or is not valid JSON: {error}") from None


def _text_decoder_config(outer: Settings) -> Settings:
    """The part of the config that describes the text decoder."""
    config = next((config for config in _innermost_first(outer) if config.number(*_EXPERT_KEYS)), None)
    if config is None:
        raise FormatError(
            f"the config has no experts: expected {', '.join(_EXPERT_KEYS[:3])} above 0. Is the model dense?"
        )
    for switch in ("enable_moe_block", "is_moe"):
        if config.get(switch) is False:
            raise FormatError(f"the config has no experts: {switch} is false")
    if config.family == "jamba" and config.number(*_EXPERT_KEYS) == 1:
        raise FormatError("the config has no experts: with num_experts 1, Jamba builds no router")
    if config.get("is_encoder_decoder") or config.get("encoder_sparse_step") is not None:
        raise FormatError("the config is an encoder-decoder's, which routes two sequences. A layout describes one")
    return config


def _innermost_first(config: Settings, depth: int = 0) -> Iterator[Settings]:
    for key in _NESTING_KEYS:
        if depth < _MAX_NESTING and config.get(key) is not None:
            yield from _innermost_first(config.nested(key), depth + 1)
    yield config


def _count_layers(config: Settings) -> int:
    """How many times a token meets a layer, which is the number of columns that a server records."""
    # LongCat's num_hidden_layers counts attention blocks, of which each layer has two.
    keys = ("num_hidden_layers", "n_layers", "num_layers")
    layers = config.required(*(reversed(keys) if config.family.startswith("longcat") else keys))
    if passes := config.nested("loop_config").number("num_passes") or config.number("loop_num_passes"):
        start, end = (_loop_bound(config, bound) for bound in ("start", "end"))
        if not (passes > 0 and 0 <= start <= end <= layers):
            raise FormatError(f"config: cannot loop {passes} times over layers {start} to {end} of {layers}")
        layers += (passes - 1) * (end - start)
    if layers > _MAX_LAYERS:
        raise FormatError(f"config: num_hidden_layers must be at most {_MAX_LAYERS}, got {layers}")
    return layers


def _loop_bound(config: Settings, bound: str) -> int:
    loop, key = config.nested("loop_config"), f"core_{bound}"
    return config.number(f"loop_layer_index_{bound}") if loop.get(key) is None else loop.number(key)


def _hybrid_blocks(config: Settings) -> list[bool]:
    """Nemotron-H: experts are a kind of layer, and the list of kinds overrides `num_hidden_layers`."""
    for key in ("layers_block_type", "layer_types"):
        kinds = config.listed(key)
        if "moe" in kinds or (kinds and config.family == "nemotron_h"):
            return [kind == "moe" for kind in kinds]
    pattern = config.get("hybrid_override_pattern")
    return [kind == "E" for kind in pattern] if isinstance(pattern, str) else []


def _moe_flags(config: Settings, layers: int) -> list[bool]:
    """Whether each layer has a router. An explicit list of layers overrides settings such as "every nth"."""
    if config.get("mlp_layer_types") is not None:
        return _listed_flags(config, "mlp_layer_types", layers)
    for key in ("moe_layers", "moe_layers_enum"):
        if config.get(key) is not None:
            numbers = config.layer_numbers(key)
            return [layer in numbers for layer in range(layers)]
    first = config.number(*_FIRST_MOE_KEYS)
    if isinstance(config.get("moe_layer_freq"), (list, tuple)):
        flags = _listed_flags(config, "moe_layer_freq", layers)
        first = first if config.family == "dots3_note" else 0  # the one family that applies both
        return [flag and layer >= first for layer, flag in enumerate(flags)]

    first = first if any(config.get(key) is not None for key in _FIRST_MOE_KEYS) else config.usual_dense_layers
    last = -1 if config.get("moe_layer_end_index") is None else config.number("moe_layer_end_index")
    dense = config.layer_numbers("mlp_only_layers")
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    period, offset = config.number("expert_layer_period", "moe_layer_freq") or 1, config.number("expert_layer_offset")
    return [
        first <= layer <= (layers if last < 0 else last)
        and layer not in dense
        and (layer + 1) % step == 0
        and layer % period == offset
        for layer in range(layers)
    ]


def _hash_layers(config: Settings, has_experts: list[bool]) -> list[int]:
    """DeepSeek-V4's config either lists its hash layers, or says how many of the first layers they are."""
    if kinds := config.listed("mlp_layer_types"):
        return [layer for layer, kind in enumerate(kinds[: len(has_experts)]) if kind == "hash_moe"]
    count = config.number("num_hash_layers")
    return [layer for layer, flag in enumerate(has_experts) if flag and layer < count]


def _listed_flags(config: Settings, key: str, layers: int) -> list[bool]:
    kinds = config.listed(key)
    if len(kinds) < layers:
        raise FormatError(f"config: {key} must cover all {layers} layers, got {len(kinds)}")
    return [kind not in ("dense", "mlp", 0) for kind in kinds]
