"""Reads the arguments of one call of a torch model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .._replay.call import Call


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelCall(Call):
    """A call, with the arguments that say where its tokens stand in their samples."""

    position_ids: Any = None
    cache: Any = None  # transformers' KV cache
    cached_mask: torch.Tensor | None = None  # the columns of a 2-D attention mask that belong to the cached tokens
    has_pairwise_mask: bool = False  # whether the mask says which token attends to which, as a 4-D one does


def read_call(inputs: dict[str, Any], tokens_argument: str, layers: tuple[int, ...]) -> ModelCall:
    """This runs for every call, forced or not, so it checks nothing and reads nothing from the device."""
    input_ids, mask = inputs.get(tokens_argument), inputs.get("attention_mask")
    given = inputs.get("inputs_embeds") if input_ids is None else input_ids
    if not isinstance(given, torch.Tensor) or given.ndim < 2:
        return ModelCall(layers, None)
    batch_rows, width = given.shape[:2]
    is_2d = isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == batch_rows and mask.shape[1] >= width
    cached_mask, own_mask = (
        mask.split([mask.shape[1] - width, width], dim=1) if mask is not None and is_2d else (None, None)
    )
    # transformers is renaming `past_key_values` to `cache`.
    caches = (inputs.get(name) for name in ("past_key_values", "cache"))
    return ModelCall(
        layers,
        (batch_rows, width),
        input_ids,
        own_mask,
        position_ids=inputs.get("position_ids"),
        cache=next((cache for cache in caches if hasattr(cache, "get_seq_length")), None),
        cached_mask=cached_mask,
        has_pairwise_mask=mask is not None and not is_2d,
    )
