"""Routing, checked against a model's layout and arranged for its routers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .. import (
    AlignmentError,
    InvalidRoutingError,
    MoeLayout,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

OWN_CHOICE = -1
# Where rows are forced, as `[rows, 1]`, and each router's ids, as `[rows, top_k]`.
_Rows = tuple[torch.Tensor, Sequence[torch.Tensor]]


class Forced:
    """A private copy of the ids, so the caller may reuse the batch's memory before backward has run.

    `ids` is `[routers, samples, tokens, top_k]` and `real` is `[samples, tokens]`. `verify` checks the model's
    `input_ids`. With `may_end_early`, the model may get one token fewer than there are rows.
    """

    def __init__(
        self,
        ids: NDArray[Any],
        real: NDArray[np.bool_],
        layout: MoeLayout,
        verify: Callable[[NDArray[Any]], None] | None = None,
        may_end_early: bool = False,
    ) -> None:
        self._ids = _checked_copy(ids, real, layout)
        self._on_device: dict[tuple[torch.device, int], _Rows] = {}
        self._verify = verify
        samples, tokens = real.shape
        self._shapes = [(samples, tokens - 1)] * may_end_early + [(samples, tokens)]

    def admit(self, shape: tuple[int, ...], device: torch.device) -> None:
        """Check the shape of the model's input, and send the ids ahead to its device."""
        if shape not in self._shapes:
            expected = " or ".join(str(list(allowed)) for allowed in self._shapes)
            raise AlignmentError(
                f"the routing is for input of shape {expected}, got {list(shape)}",
                field="input_ids",
                expected=self._shapes[-1],
                got=shape,
            )
        self._rows_on(device, shape[0] * shape[1])

    def verify(self, input_ids: torch.Tensor) -> None:
        if self._verify is not None:
            self._verify(input_ids.cpu().numpy())

    def choose(self, own: torch.Tensor, router: int) -> torch.Tensor:
        """The forced experts of each real row, and `own` elsewhere. Nothing here waits for the device."""
        if own.ndim != 2:
            return self.choose(own.flatten(0, -2), router).view(own.shape)
        is_forced, ids = self._rows_on(own.device, own.shape[0])
        return torch.where(is_forced, ids[router], own)

    def _rows_on(self, device: torch.device, rows: int) -> _Rows:
        """Made once, so that each router needs just one operation."""
        if (device, rows) not in self._on_device:
            tokens = next((tokens for samples, tokens in self._shapes if samples * tokens == rows), None)
            if tokens is None:
                expected = math.prod(self._shapes[-1])
                problem = f"the routing has {expected} rows, but a router got {rows}"
                raise AlignmentError(problem, expected=expected, got=rows)
            ids = torch.from_numpy(self._ids[:, :, :tokens].reshape(len(self._ids), rows, -1)).to(device).long()
            self._on_device[device, rows] = ids[0, :, :1] != OWN_CHOICE, ids.unbind()
        return self._on_device[device, rows]


def _checked_copy(ids: NDArray[Any], real: NDArray[np.bool_], layout: MoeLayout) -> NDArray[np.int16]:
    def refuse(is_bad: NDArray[np.bool_], fault: str) -> None:
        if (is_bad := is_bad & real).any():
            router, sample, position = (int(index) for index in np.argwhere(is_bad)[0])
            raise InvalidRoutingError(
                f"input row {sample}, position {position}, layer {layout.moe_layers[router]}: "
                f"the experts {ids[router, sample, position].tolist()} {fault}",
                position=position,
            )

    if ids.size and not 0 <= ids.min() <= ids.max() < layout.num_experts:
        outside = np.asarray(((ids < 0) | (ids >= layout.num_experts)).any(axis=-1))
        refuse(outside, f"are not all among the model's {layout.num_experts}")
    copy = ids.astype(np.int16, order="C")
    # With each of the top_k slots contiguous, comparing every pair of slots is far quicker than sorting each row.
    slots = copy.transpose(3, 0, 1, 2).copy()
    repeats = np.zeros(slots.shape[1:], np.bool_)
    for slot in range(1, layout.top_k):
        repeats |= (slots[:slot] == slots[slot]).any(axis=0)
    refuse(repeats, "repeat an id, which no router does")
    copy[:, ~real] = OWN_CHOICE
    return copy
