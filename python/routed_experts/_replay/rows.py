"""The routing of one call, in the order of its routers' rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from .. import AlignmentError, MoeLayout, Shard
from .call import Call

# Checks a call against the routing of a `force` block, and gives its rows. None stands for a router called by itself.
Arrange: TypeAlias = Callable[[Call | None], "Rows"]


def narrow_type(layout: MoeLayout) -> str:
    """The narrowest type for the model's ids, by the name that numpy and torch share."""
    return "uint8" if layout.num_experts <= 256 else "int16"


class _OnDevice(NamedTuple):
    ids: tuple[torch.Tensor, ...]
    source: torch.Tensor | None
    is_forced: torch.Tensor
    unforced: torch.Tensor


@dataclass(eq=False)
class Rows:
    """Checked ids that nobody else writes to. The other arrays have an item for each row that a router gets.

    Attributes:
        ids: `[the call's layers, any number of rows, top_k]`, of the `narrow_type`.
        is_forced: False where the router makes its own choice.
        sample: The index of the row's sample, or -1 at padding, which no metric counts.
        needs_row: False at padding and at a sample's last token, for which servers send no row.
        source: Which row of `ids` it takes, or any valid index if it is not forced. None if `ids` is in that order.
    """

    ids: NDArray[Any] | torch.Tensor
    is_forced: NDArray[np.bool_]
    sample: NDArray[Any]
    needs_row: NDArray[np.bool_]
    source: NDArray[Any] | None = None
    _devices: dict[torch.device, _OnDevice] = field(default_factory=dict, init=False)

    @classmethod
    def from_shard(cls, shard: Shard) -> Self:
        """For a shard whose rows and layers are those of the call. It takes over the shard's memory."""
        last_positions = np.append(shard.lengths - 1, -1)[shard.sample]  # padding has sample -1 and position -1
        return cls(shard.ids, shard.mask, shard.sample, shard.position < last_positions)

    def on(self, device: torch.device) -> _OnDevice:
        """Sends the ids to a device, once. They stay narrow there."""
        if device not in self._devices:
            self._devices[device] = _OnDevice(
                to_device(self.ids, device).unbind(),
                None if self.source is None else to_device(self.source, device),
                to_device(self.is_forced[:, None], device),
                to_device(np.flatnonzero(~self.is_forced), device),
            )
        return self._devices[device]

    def experts(self, router: int, own: torch.Tensor) -> torch.Tensor:
        """One router's experts, as int64: the forced ones, and `own` in the other rows."""
        if len(own) != len(self.is_forced):
            expected, got = len(self.is_forced), len(own)
            raise AlignmentError(f"the routing has {expected} rows, but a router got {got}", expected=expected, got=got)
        ids, source, is_forced, unforced = self.on(own.device)
        if len(unforced) == len(own):  # `ids` may then have no row at all
            return own.to(torch.long, memory_format=torch.contiguous_format, copy=True)
        return torch.where(
            is_forced, ids[router] if source is None else ids[router].index_select(0, source), own.long()
        )


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
    # A copy to the host that is not waited for could be read before it has arrived.
    return tensor.to(device, non_blocking=device.type != "cpu")
