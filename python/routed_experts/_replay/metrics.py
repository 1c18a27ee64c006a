"""Counts how forced experts compare with the routers' own choices."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from .. import MoeLayout
from .foreign import foreign_routing_in
from .rows import Rows, to_device

_COUNTS = 8
# Routers are counted together, until they have this many ids. Each operation has a fixed cost, which small passes feel.
_IDS_AT_ONCE = 1 << 17


class PassCounts:
    """The counts of one pass. They are made on the routers' devices, and nothing waits for those until `fetch`."""

    def __init__(self, rows: Rows, layout: MoeLayout) -> None:
        self.sample = np.where(rows.is_forced, rows.sample, -1)  # -1 in the rows that do not count
        self.rows_needed = np.count_nonzero(rows.needs_row)
        self.rows_had = np.count_nonzero(rows.needs_row & rows.is_forced)
        self.routers = 0
        self._layout = layout
        self._waiting: dict[int, torch.Tensor] = {}
        self._is_counted: dict[torch.device, torch.Tensor] = {}
        self._by_row: dict[torch.device, torch.Tensor] = {}
        self._loads: list[tuple[list[int], torch.Tensor]] = []

    def add(self, layer: int, own: torch.Tensor, experts: torch.Tensor) -> None:
        if any(other.device != own.device for other in self._waiting.values()):
            self.count_waiting()
        self.routers += 1
        self._waiting[layer] = torch.stack([own, experts])  # a copy, since a compiled graph reuses their memory
        if len(self._waiting) * own.numel() >= _IDS_AT_ONCE:
            self.count_waiting()

    def count_waiting(self) -> None:
        if not self._waiting:
            return
        layers, num_experts = list(self._waiting), self._layout.num_experts
        own, experts = torch.stack(list(self._waiting.values()), dim=1).unbind()  # [routers, rows, top_k]
        self._waiting, device = {}, own.device
        is_own = own.new_zeros((*own.shape[:2], num_experts), dtype=torch.uint8).scatter_(2, own, 1)
        shared = is_own.gather(2, experts).sum(2, dtype=torch.int32)
        by_row = torch.stack([shared, shared != self._layout.top_k]).sum(1, dtype=torch.int32)
        self._by_row[device] = by_row + self._by_row[device] if device in self._by_row else by_row

        if device not in self._is_counted:
            self._is_counted[device] = to_device(self.sample >= 0, device)
        weights = self._is_counted[device][:, None].expand_as(experts).long().flatten(1)
        # Not bincount, which reads its size back from the device.
        loads = experts.new_zeros(len(layers), num_experts).scatter_add_(1, experts.flatten(1), weights)
        self._loads.append((layers, loads))

    def fetch(self, loads: NDArray[np.int64]) -> NDArray[np.int64]:
        """Adds to `loads`. Gives each row's forced experts that were also chosen, and its routers that differ."""
        for layers, part in self._loads:
            loads[layers] += part.cpu().numpy()
        by_row = sum((part.cpu().numpy() for part in self._by_row.values()), np.zeros((2, len(self.sample)), np.int64))
        return np.asarray(by_row * (self.sample >= 0))


class Metrics:
    """The sums over the forced passes since they were last taken."""

    def __init__(self, layout: MoeLayout) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self._unfetched: deque[PassCounts] = deque()
        # The counts that `take` names, and then each layer's loads. One array, for one reduction over the ranks.
        self._sums = np.zeros(_COUNTS + layout.layers * layout.num_experts, np.int64)

    def add(self, counts: PassCounts) -> None:
        counts.count_waiting()
        self._unfetched.append(counts)

    def fetch(self) -> list[Warning]:
        """Waits for the devices, and sums the passes so far. Gives a warning for each that had foreign routing."""
        found = []
        with self._lock:
            while self._unfetched:
                counts = self._unfetched.popleft()
                shared, differing = counts.fetch(self._sums[_COUNTS:].reshape(self._layout.layers, -1))
                tokens = np.count_nonzero(counts.sample >= 0) if counts.routers else 0
                forced = (1, counts.rows_needed, counts.rows_had, tokens, tokens * counts.routers)
                self._sums[:_COUNTS] += np.array([*forced, np.count_nonzero(differing), differing.sum(), shared.sum()])
                if tokens:
                    overlap = shared / (counts.routers * self._layout.top_k)
                    found += foreign_routing_in(overlap, counts.sample, self._layout)
        return found

    def take(self, group: Any) -> dict[str, float]:
        """The metrics of the passes that were fetched."""
        with self._lock:
            sums, self._sums = self._sums, np.zeros_like(self._sums)
        if group is not None:
            sums = _summed_over(group, sums)
        passes, needed, had, tokens, routers, tokens_differing, routers_differing, shared = sums[:_COUNTS].tolist()
        metrics = {"routing/forced_fraction": had / needed if needed else 1.0} if passes else {}
        if routers:
            loads = sums[_COUNTS:].reshape(self._layout.layers, -1)
            busiest_share = (loads.max(axis=1) / np.maximum(loads.sum(axis=1), 1)).max()
            metrics |= {
                "routing/router_mismatch": routers_differing / routers,
                "routing/token_mismatch": tokens_differing / tokens,
                "routing/overlap": shared / (routers * self._layout.top_k),
                "routing/max_violation": float(busiest_share) * self._layout.num_experts - 1,
            }
        return metrics


def _summed_over(group: Any, sums: Any) -> Any:
    # The configuration reads as "cpu:gloo,cuda:nccl". NCCL alone takes no tensor on the host.
    kinds = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    tensor = torch.from_numpy(sums).to("cpu" if "cpu" in kinds else kinds[0])
    distributed.all_reduce(tensor, group=group)
    return tensor.cpu().numpy()
