"""What an adapter reports about one call of its model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import AlignmentError


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a model. An adapter may subclass it, to carry what it needs to arrange routing.

    Attributes:
        layers: The model's number of each layer whose router this call runs, in order.
        shape: `(batch rows, tokens in each)`, as the routers get them. None if the input does not show it.
        input_ids: The call's tokens, if it has any. A capture compares them, and need not understand their layout.
        attention_mask: In `shape`, and zero at padding. None if the call has no such mask.
        is_sequence_major: Whether a router sees the first token of every batch row, then the second, and so on.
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

    def in_router_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Flattens an array that has `shape`."""
        return (values.T if self.is_sequence_major else values).ravel()


def is_padding(tokens: NDArray[Any]) -> bool:
    """Trainers pad with 0, with the tokenizer's padding token, or with both."""
    others = tokens[tokens != 0]
    return bool((others == others[:1]).all())


def check_padding(uncovered: NDArray[Any]) -> None:
    """Raises if the unmasked tokens that no sample covers are text, which would be trained on without replay."""
    if not is_padding(uncovered):
        raise AlignmentError(
            f"input_ids: {len(uncovered)} tokens belong to no sample, and are not padding, which is masked out or "
            "holds only 0 and one other id. A sample is absent, or cut short",
            field="input_ids",
        )
