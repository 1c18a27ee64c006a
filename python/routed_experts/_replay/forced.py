"""The routing to force in one call of the model, in the order in which its routers see the tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from .. import AlignmentError, MoeLayout, Shard
from .call import Call

# Checks a call against the routing that `force` was given, and lays the routing out for it.
# The call is None if a router runs by itself, outside any call of the model.
Arrange: TypeAlias = Callable[[Call | None], "ForcedRouting"]


def narrow_type(layout: MoeLayout) -> str:
    """The narrowest type for the model's expert ids, by the name that numpy and torch share."""
    return "uint8" if layout.num_experts <= 256 else "int16"


class _OnDevice(NamedTuple):
    ids: tuple[torch.Tensor, ...]
    source: torch.Tensor | None
    lacks_row: torch.Tensor


@dataclass(eq=False)
class ForcedRouting:
    """Checked expert ids that nobody else writes to. The other arrays have an item for each token, padding included.

    Attributes:
        ids: `[the call's layers, any number of rows, top_k]`, of the `narrow_type`.
        has_row: False where nothing was recorded, so that the router makes its own choice.
        sample: The index of the token's sample, or -1 at padding, which no metric counts.
        needs_row: False at padding and at a sample's last token, for which servers send no row.
        source: Which row of `ids` is the token's, or any valid index if it has none. None if `ids` is in that order.
    """

    ids: NDArray[Any] | torch.Tensor
    has_row: NDArray[np.bool_]
    sample: NDArray[Any]
    needs_row: NDArray[np.bool_]
    source: NDArray[Any] | None = None
    _on_device: dict[torch.device, _OnDevice] = field(default_factory=dict, init=False)

    @classmethod
    def from_shard(cls, shard: Shard) -> Self:
        """For a shard whose tokens and layers are those of the call. It takes over the shard's memory."""
        last_positions = np.append(shard.lengths - 1, -1)[shard.sample]  # padding has sample -1 and position -1
        return cls(shard.ids, shard.mask, shard.sample, shard.position < last_positions)

    def reordered(self, order: NDArray[Any]) -> ForcedRouting:
        """The routing whose token i is this one's token `order[i]`, or padding where that is -1. No id is copied."""
        has_row, needs_row = np.append(self.has_row, False)[order], np.append(self.needs_row, False)[order]
        return ForcedRouting(self.ids, has_row, np.append(self.sample, -1)[order], needs_row, np.maximum(order, 0))

    def recorded(self, router: int, own: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One router's ids, on the device of its `own` choice; and as `[tokens, 1]`, where they are only filler."""
        if len(own) != len(self.has_row):
            expected, got = len(self.has_row), len(own)
            raise AlignmentError(f"the routing has {expected} rows, but a router got {got}", expected=expected, got=got)
        if own.device not in self._on_device:  # everything is sent once for each device
            self._on_device[own.device] = _OnDevice(
                to_device(self.ids, own.device).unbind(),
                None if self.source is None else to_device(self.source, own.device),
                to_device(~self.has_row[:, None], own.device),
            )
        ids, source, lacks_row = self._on_device[own.device]
        if not self.ids.shape[1]:
            return own, lacks_row
        return ids[router] if source is None else ids[router].index_select(0, source), lacks_row


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
    # A copy to the host must be waited for, or it could be read before it has arrived.
    return tensor.to(device, non_blocking=device.type != "cpu")
