"""Turns a `Batch` into the keywords of a transformers model."""

from typing import Any

import numpy as np
import torch

from .. import Batch, RoutingError


def model_inputs(
    batch: Batch, *, pad_token_id: int = 0, device: torch.device | str | int | None = None
) -> dict[str, Any]:
    """The keywords with which a transformers model runs a `Batch` from `pack` or `stack`.

    Args:
        batch: A batch of `Sample`s.
        pad_token_id: The token to put at padding.
        device: Where to put the tensors. By default, on torch's default device.

    Returns:
        `input_ids` and `position_ids`, as `[1, tokens]` for a packed batch; `attention_mask` for a stacked batch with
        padding; and `use_cache=False`. Given a mask or a cache, transformers lets packed samples attend to each other.

    Raises:
        RoutingError: The batch has no token ids, or `pad_token_id` is no token id.

    Example:
        >>> batch = pack(samples, layout=replay.layout)
        >>> with replay.force(batch):
        ...     logits = model(**model_inputs(batch, device=model.device)).logits
    """
    if not isinstance(batch, Batch):
        raise TypeError(f"model_inputs takes a Batch from pack or stack, got {type(batch).__name__}")
    if batch.token_ids is None:
        raise RoutingError("the batch has no token ids: every sample must be a Sample", field="token_ids")
    if not isinstance(pad_token_id, (int, np.integer)) or pad_token_id < 0:
        raise RoutingError(f"pad_token_id must be a token id, got {pad_token_id!r}", field="pad_token_id")
    is_token = np.atleast_2d(batch.token_ids >= 0)
    arrays = {"input_ids": np.where(is_token, batch.token_ids, pad_token_id)}
    if batch.offsets is not None:
        # The padding that aligns a sample continues its positions. That at the batch's end is a sequence of its own.
        cells = np.arange(is_token.size)[None]
        arrays["position_ids"] = cells - batch.offsets[np.searchsorted(batch.offsets, cells, side="right") - 1]
    else:
        arrays["position_ids"] = np.maximum(is_token.cumsum(axis=1) - 1, 0)
        if not is_token.all():
            arrays["attention_mask"] = is_token
    tensors = {name: torch.as_tensor(array, dtype=torch.long, device=device) for name, array in arrays.items()}
    return {**tensors, "use_cache": False}
