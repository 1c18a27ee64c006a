"""Counts how forced experts compare with the routers' own choices. The counts stay on the device until asked for."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch
from torch import distributed

from .. import MoeLayout
from .foreign import Overlaps, warn_of_foreign_routing
from .rows import Rows, to_device


class _DeviceCounts:
    """For the layers of one pass that lie on one device."""

    def __init__(self, is_counted: torch.Tensor, layout: MoeLayout) -> None:
        self.slot_weights = is_counted.long()[:, None].expand(-1, layout.top_k).flatten()
        self.loads = self.slot_weights.new_zeros(layout.layers, layout.num_experts)
        # For each row, summed over the routers: the forced experts that were also chosen, and the routers that differ.
        self.by_row = is_counted.new_zeros((2, len(is_counted)), dtype=torch.int32)
        self.shared, self.differing = self.by_row.unbind()


class PassCounts:
    def __init__(self, rows: Rows, layers: tuple[int, ...], layout: MoeLayout) -> None:
        self.rows, self.routers, self._layout = rows, len(layers), layout
        self.is_counted = rows.is_forced & (rows.sample >= 0)
        self.devices: dict[torch.device, _DeviceCounts] = {}

    def add(self, layer: int, own: torch.Tensor, experts: torch.Tensor) -> None:
        if (counts := self.devices.get(own.device)) is None:
            counts = self.devices[own.device] = _DeviceCounts(to_device(self.is_counted, own.device), self._layout)
        is_own = own.new_zeros((len(own), self._layout.num_experts), dtype=torch.uint8).scatter_(1, own.long(), 1)
        shared = is_own.gather(1, experts).sum(1, dtype=torch.int32)
        counts.shared += shared
        counts.differing += shared != self._layout.top_k
        # Not bincount, which reads its size back from the device.
        counts.loads[layer].scatter_add_(0, experts.view(-1), counts.slot_weights)


class Metrics:
    """The sums over the forced passes since they were last taken."""

    def __init__(self, layout: MoeLayout) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self._unjudged: list[Overlaps] = []
        self._reset()

    def _reset(self) -> None:
        # Passes, tokens that need a row, those of them that had one, forced tokens, and forced routers.
        self._on_host = np.zeros(5, np.int64)
        # Tokens that differ, routers that differ, shared experts, and then each layer's loads.
        self._on_device: dict[torch.device, torch.Tensor] = {}

    def add(self, counts: PassCounts) -> None:
        rows = counts.rows
        forced = int(counts.is_counted.sum()) if counts.routers else 0
        with self._lock:
            needed, had = rows.needs_row.sum(), (rows.needs_row & rows.is_forced).sum()
            self._on_host += (1, needed, had, forced, forced * counts.routers)
            if forced:
                self._add_on_device(counts)

    def _add_on_device(self, counts: PassCounts) -> None:
        device, parts = next(iter(counts.devices)), counts.devices.values()
        by_row = torch.stack([part.by_row.to(device) for part in parts]).sum(0) * to_device(counts.is_counted, device)
        loads = torch.stack([part.loads.to(device) for part in parts]).sum(0)
        shared, differing = by_row
        sums = torch.cat([torch.stack([(differing > 0).sum(), differing.sum(), shared.sum()]), loads.view(-1)])
        # Not in place: an earlier pass may have run in inference mode, whose tensors cannot be changed.
        self._on_device[device] = sums + self._on_device.get(device, 0)
        self._unjudged.append(Overlaps(shared, np.where(counts.is_counted, counts.rows.sample, -1), counts.routers))

    def judge(self, stacklevel: int) -> None:
        """Warns of foreign routing in the passes so far. It waits for the device."""
        with self._lock:
            passes, self._unjudged = self._unjudged, []
        for overlaps in passes:
            warn_of_foreign_routing(overlaps, self._layout, stacklevel + 1)

    def take(self, group: Any) -> dict[str, float]:
        layout = self._layout
        with self._lock:
            on_host, on_device = self._on_host, self._on_device
            self._reset()
        nothing = np.zeros(3 + layout.layers * layout.num_experts, np.int64)
        sums = np.concatenate([on_host, sum((part.cpu().numpy() for part in on_device.values()), nothing)])
        if group is not None:
            sums = _summed_over(group, sums)
        passes, needed, had, tokens, routers, tokens_differing, routers_differing, shared = sums[:8].tolist()
        metrics = {"routing/forced_fraction": had / needed if needed else 1.0} if passes else {}
        if routers:
            loads = sums[8:].reshape(layout.layers, layout.num_experts)
            loads = loads[loads.any(axis=1)]
            metrics |= {
                "routing/router_mismatch": routers_differing / routers,
                "routing/token_mismatch": tokens_differing / tokens,
                "routing/overlap": shared / (routers * layout.top_k),
                "routing/max_violation": float((loads.max(axis=1) / loads.mean(axis=1)).max() - 1),
            }
        return metrics


def _summed_over(group: Any, sums: Any) -> Any:
    # The configuration reads as "cpu:gloo,cuda:nccl". NCCL alone takes no tensor on the host.
    kinds = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    tensor = torch.from_numpy(sums).to("cpu" if "cpu" in kinds else kinds[0])
    distributed.all_reduce(tensor, group=group)
    return tensor.cpu().numpy()
