"""Counts how the recorded experts compare with the routers' own choices, without waiting for the device."""

from __future__ import annotations

import threading
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from .. import MoeLayout
from .blocks import Forcing
from .forced import ForcedRouting, to_device
from .guard import ForeignRoutingWarning, warning_for

_TOTALS = 9  # the number of totals that `PassCounts.add_to` writes and `Metrics.take` reads
# Routers are counted together, until they have this many ids. Each operation has a fixed cost, which small passes feel.
_IDS_AT_ONCE = 1 << 17
# Beyond this many passes, the oldest are summed up unasked, so that a loop that never takes the metrics does not leak.
_MAX_UNREAD_PASSES = 32


class PassCounts:
    """The counts of one pass. They are made on the routers' device, and stay there until somebody asks."""

    def __init__(self, routing: ForcedRouting, forcing: Forcing, layout: MoeLayout) -> None:
        self._is_counted = routing.has_row & (routing.sample >= 0)
        self._sample = routing.sample
        self._rows_needed = np.count_nonzero(routing.needs_row)
        self._rows_had = np.count_nonzero(routing.needs_row & routing.has_row)
        self._layout, self._samples, self._is_guarded = layout, forcing.samples, forcing.is_guarded
        self._layers: list[int] = []
        self._uncounted: list[torch.Tensor] = []
        self._loads: list[torch.Tensor] = []
        self._by_token: torch.Tensor | None = None
        self._result: torch.Tensor | None = None  # all the counts in one tensor. None if no router ran
        self._copied: torch.Event | None = None

    def add(self, layer: int, choices: torch.Tensor) -> None:
        """`choices` is `[2, tokens, top_k]`: a router's own experts, and the recorded ones."""
        if self._uncounted and self._uncounted[0].device != choices.device:
            self._count()
        self._layers.append(layer)
        self._uncounted.append(choices)
        if len(self._uncounted) * choices.numel() >= 2 * _IDS_AT_ONCE:
            self._count()

    def _count(self) -> None:
        own, recorded = torch.stack(self._uncounted, dim=1)  # each is [routers, tokens, top_k]
        self._uncounted, num_experts = [], self._layout.num_experts
        is_own = own.new_zeros((*own.shape[:2], num_experts), dtype=torch.uint8).scatter_(2, own, 1)
        shared = is_own.gather(2, recorded).sum(2, dtype=torch.int32)
        by_token = torch.stack([shared, shared != self._layout.top_k]).sum(1, dtype=torch.int32)
        self._by_token = by_token if self._by_token is None else by_token + to_device(self._by_token, own.device)

        weights = to_device(self._is_counted, own.device)[:, None].expand_as(recorded).int().flatten(1)
        # Not bincount, which reads its size back from the device.
        self._loads.append(weights.new_zeros(len(own), num_experts).scatter_add_(1, recorded.flatten(1), weights))

    def finish(self, is_rejected: torch.Tensor | None) -> None:
        if self._uncounted:
            self._count()
        if (by_token := self._by_token) is not None:
            parts = [by_token, torch.zeros_like(by_token[0]) if is_rejected is None else is_rejected, *self._loads]
            self._result = torch.cat([to_device(part, by_token.device).flatten() for part in parts])
        self._by_token, self._loads = None, []

    def start_copy(self) -> None:
        """Asks for the counts to be copied to the host, and does not wait for them."""
        if self._result is not None and not self._result.is_cpu:
            device, self._result = self._result.device, self._result.to("cpu", non_blocking=True)
            self._copied = torch.accelerator.current_stream(device).record_event()

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def add_to(self, totals: NDArray[np.int64], loads: NDArray[np.int64]) -> ForeignRoutingWarning | None:
        """Waits for the device, and adds this pass to the sums. Gives the warning that it has earned, if any."""
        totals[:3] += np.array([1, self._rows_needed, self._rows_had])
        if self._result is None:
            return None
        if self._copied is not None:
            self._copied.synchronize()
        by_token, by_expert = np.split(self._result.cpu().numpy(), [3 * len(self._sample)])
        loads[self._layers] += by_expert.reshape(len(self._layers), -1)
        shared, differing, is_rejected = by_token.reshape(3, -1).compress(self._is_counted, axis=1)
        tokens, rejected = len(shared), np.count_nonzero(is_rejected)
        routers = tokens * len(self._layers)
        totals[3:] += np.array([tokens, rejected, np.count_nonzero(differing), routers, differing.sum(), shared.sum()])
        if not rejected:
            return None
        return warning_for(is_rejected != 0, self._sample[self._is_counted], self._samples, self._is_guarded)


class Metrics:
    """The sums over the forced passes since they were last taken."""

    def __init__(self, layout: MoeLayout) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self._unread: deque[PassCounts] = deque()
        self._warnings: list[Warning] = []
        # The totals, and then each layer's load on each expert. One array takes one reduction over the ranks.
        self._sums = np.zeros(_TOTALS + layout.layers * layout.num_experts, np.int64)

    def add(self, counts: PassCounts) -> None:
        with self._lock:
            self._unread.append(counts)
            if len(self._unread) > _MAX_UNREAD_PASSES:
                self._unread[-1 - _MAX_UNREAD_PASSES].start_copy()
            while len(self._unread) > _MAX_UNREAD_PASSES and self._unread[0].has_arrived():
                self._read_oldest()

    def _read_oldest(self) -> None:
        totals, loads = self._sums[:_TOTALS], self._sums[_TOTALS:].reshape(self._layout.layers, -1)
        if warning := self._unread.popleft().add_to(totals, loads):
            self._warnings.append(warning)

    def take_warnings(self) -> list[Warning]:
        """The warnings of the passes that have been read so far."""
        with self._lock:
            found, self._warnings = self._warnings, []
        return found

    def take(self, group: distributed.ProcessGroup | None) -> dict[str, float]:
        """Waits for the device, and gives the metrics of all passes since the last call."""
        with self._lock:
            while self._unread:
                self._read_oldest()
            sums, self._sums = self._sums, np.zeros_like(self._sums)
        if group is not None:
            sums = _summed_over(group, sums)
        passes, needed, had, tokens, rejected, tokens_differing, routers, routers_differing, shared = sums[
            :_TOTALS
        ].tolist()
        metrics = {"routing/forced_fraction": had / needed if needed else 1.0} if passes else {}
        if routers:
            loads = sums[_TOTALS:].reshape(self._layout.layers, -1)
            busiest_share = (loads.max(axis=1) / np.maximum(loads.sum(axis=1), 1)).max()
            metrics |= {
                "routing/rejected_fraction": rejected / tokens,
                "routing/router_mismatch": routers_differing / routers,
                "routing/token_mismatch": tokens_differing / tokens,
                "routing/overlap": shared / (routers * self._layout.top_k),
                "routing/max_violation": float(busiest_share) * self._layout.num_experts - 1,
            }
        return metrics


def _summed_over(group: distributed.ProcessGroup, sums: NDArray[np.int64]) -> NDArray[np.int64]:
    # The configuration reads as "cpu:gloo,cuda:nccl". NCCL alone takes no tensor on the host.
    kinds = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    tensor = torch.from_numpy(sums).to("cpu" if "cpu" in kinds else kinds[0])
    distributed.all_reduce(tensor, group=group)
    return tensor.cpu().numpy()
