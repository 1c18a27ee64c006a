"""What a Hugging Face config says about experts. Every model family spells it differently."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import FormatError

_EXPERT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")
_NESTING_KEYS = ("text_config", "llm_config", "language_config")
_MOST_LAYERS = 1 << 16


def read_config(source: Any) -> tuple[int, int, int, list[int]]:
    """The arguments of `MoeLayout`."""
    outer = _Config(_read_file(Path(source)) if isinstance(source, (str, os.PathLike)) else source)
    candidates = [*(_Config(outer.get(key)) for key in _NESTING_KEYS), outer]
    config = next((config for config in candidates if config.number(*_EXPERT_KEYS)), None)
    if config is None:
        raise FormatError(
            f"the config has no experts: expected {', '.join(_EXPERT_KEYS[:3])} above 0. Is the model dense?"
        )
    blocks = _hybrid_blocks(config)
    layers = len(blocks) or config.required("num_hidden_layers")
    if layers > _MOST_LAYERS:
        raise FormatError(f"config: num_hidden_layers must be at most {_MOST_LAYERS}, got {layers}")
    is_moe = blocks or _moe_flags(config, layers)
    dense = [layer for layer in range(layers) if not is_moe[layer]]
    return layers, config.required(*_TOP_K_KEYS), config.required(*_EXPERT_KEYS), dense


def _read_file(path: Path) -> Any:
    file = path / "config.json" if path.is_dir() else path
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file}: the config is cut off or is not valid JSON: {error}") from None


class _Config:
    def __init__(self, source: Any) -> None:
        self._source = source

    def get(self, key: str) -> Any:
        return self._source.get(key) if isinstance(self._source, Mapping) else getattr(self._source, key, None)

    def number(self, *keys: str) -> int:
        """The first of these settings that is neither absent nor 0, or else 0."""
        for key in keys:
            value = self.get(key)
            if value is not None and type(value) is not int:
                raise FormatError(f"config: {key} must be an integer, got {type(value).__name__}")
            if value:
                return value
        return 0

    def required(self, *keys: str) -> int:
        value = self.number(*keys)
        if value < 1:
            raise FormatError(f"config: expected {keys[0]} above 0, got {self.get(keys[0])}")
        return value

    def listed(self, key: str) -> list[Any]:
        value = self.get(key)
        if value is not None and not isinstance(value, (list, tuple)):
            raise FormatError(f"config: {key} must be a list, got {type(value).__name__}")
        return list(value or ())


def _hybrid_blocks(config: _Config) -> list[bool]:
    """Nemotron-H: experts are a kind of layer, and the list of kinds overrides `num_hidden_layers`."""
    for key in ("layers_block_type", "layer_types"):
        if "moe" in (kinds := config.listed(key)):
            return [kind == "moe" for kind in kinds]
    pattern = config.get("hybrid_override_pattern")
    return [kind == "E" for kind in pattern] if isinstance(pattern, str) else []


def _moe_flags(config: _Config, layers: int) -> list[bool]:
    for key in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(kinds := config.get(key), (list, tuple)):
            if len(kinds) < layers:
                raise FormatError(f"config: {key} must cover all {layers} layers, got {len(kinds)}")
            return [kind not in ("dense", "mlp", 0) for kind in kinds]
    if moe_layers := config.listed("moe_layers"):
        return [layer in moe_layers for layer in range(layers)]

    first = config.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    last = config.number("moe_layer_end_index")
    dense = config.listed("mlp_only_layers")
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    period, offset = config.number("expert_layer_period", "moe_layer_freq") or 1, config.number("expert_layer_offset")
    return [
        first <= layer <= (last if last > 0 else layers)
        and layer not in dense
        and (layer + 1) % step == 0
        and layer % period == offset
        for layer in range(layers)
    ]
