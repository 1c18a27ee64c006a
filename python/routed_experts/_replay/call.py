"""What an adapter tells about one call of its model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a model. An adapter may subclass it, to carry what it needs to arrange routing.

    Attributes:
        layers: The model's number of each layer whose router this call runs, in order.
        shape: `(lines, tokens)`. Each router gets one row for each cell. None if the input does not show it.
        input_ids: The call's tokens, if it has any. A capture compares them, and need not understand their layout.
        attention_mask: In `shape`, and zero at padding. None if the call has no such mask.
        is_sequence_major: Whether a router's rows go position by position, and not line by line.
    """

    layers: tuple[int, ...]
    shape: tuple[int, int] | None
    input_ids: torch.Tensor | None = None
    attention_mask: torch.Tensor | None = None
    is_sequence_major: bool = False

    def attended(self) -> NDArray[np.bool_]:
        """In `shape`, and false where the mask shows padding."""
        if self.attention_mask is None:
            return np.ones(self.shape or (0, 0), np.bool_)
        return np.asarray(self.attention_mask.bool().cpu())

    def in_router_order(self, cells: NDArray[Any]) -> NDArray[Any]:
        return (cells.T if self.is_sequence_major else cells).ravel()
