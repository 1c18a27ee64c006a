"""What a model's routers chose, and forcing it again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from .. import AlignmentError, MoeLayout, RoutingError
from .._values.token_ids import token_mismatch
from .call import Call
from .forced import Arrange, ForcedRouting


@dataclass(frozen=True, eq=False)
class CapturedPass:
    """`choices` is `[the call's layers, tokens in the routers' order, top_k]`, of the `narrow_type`."""

    layout: MoeLayout
    call: Call
    choices: torch.Tensor

    @classmethod
    def of(cls, layout: MoeLayout, call: Call, choices: list[torch.Tensor]) -> CapturedPass:
        """Copies the tokens too, because a trainer may fill the same tensors with its next batch."""
        batch_rows, tokens = call.shape or (1, len(choices[0]) if choices else 0)
        input_ids, mask = (None if t is None else t.detach().clone() for t in (call.input_ids, call.attention_mask))
        copy = Call(call.layers, (batch_rows, tokens), input_ids, mask, call.is_sequence_major)
        if not choices:
            return cls(layout, copy, torch.empty(0, batch_rows * tokens, layout.top_k, dtype=torch.uint8, device="cpu"))
        return cls(layout, copy, torch.stack([own.to(choices[0].device) for own in choices]))

    def by_token(self) -> torch.Tensor:
        (batch_rows, tokens), layout = self.call.shape or (0, 0), self.layout
        ids = self.choices.new_zeros((batch_rows, tokens, layout.layers, layout.top_k), dtype=torch.long)
        in_router_order = ids.transpose(0, 1) if self.call.is_sequence_major else ids
        for layer, own in zip(self.call.layers, self.choices, strict=True):
            in_router_order[:, :, layer] = own.view(*in_router_order.shape[:2], layout.top_k)
        return ids

    def arrange(self, call: Call | None) -> ForcedRouting:
        if call is not None:
            self._check_same_input(call)
        attended = self.call.attended()
        sample = self.call.in_router_order(np.where(attended, np.arange(len(attended))[:, None], -1))
        return ForcedRouting(self.choices, np.ones(len(sample), np.bool_), sample, sample >= 0)

    def _check_same_input(self, call: Call) -> None:
        captured_call = self.call
        for name in ("layers", "shape"):
            expected, got = getattr(captured_call, name), getattr(call, name)
            if got is not None and got != expected:
                problem = f"the capture is of a call with {name} {expected}, got {got}"
                field = "input_ids" if name == "shape" else name
                raise AlignmentError(problem, field=field, expected=expected, got=got)
        if captured_call.input_ids is None or call.input_ids is None:
            return
        captured, given = (np.asarray(tokens.cpu()) for tokens in (captured_call.input_ids, call.input_ids))
        if captured.shape != given.shape:
            problem = f"input_ids: the capture has shape {captured.shape}, got {given.shape}"
            raise AlignmentError(problem, field="input_ids", expected=captured.shape, got=given.shape)
        differs = captured != given
        if captured.shape == captured_call.shape:
            attended = captured_call.attended()
            if (attended != call.attended()).any():
                raise AlignmentError("attention_mask: the capture has other padding", field="attention_mask")
            differs &= attended
        if differs.any():
            place = np.argwhere(differs)[0].tolist()
            tokens = {"expected": captured[*place], "got": given[*place], "position": place[-1]}
            raise token_mismatch("input_ids", **tokens, place=f"at {place}", cause="The capture is of other tokens")


class Capture:
    """The routers' own choices inside a `RouterReplay.capture` block. `force` takes it, to repeat them."""

    def __init__(self) -> None:
        self._passes: list[CapturedPass] = []

    @property
    def ids(self) -> torch.Tensor:
        """The block's latest forward pass, as a new int64 tensor `[samples, tokens, layers, top_k]`.

        It lies on the device of the first router. Layers whose router did not run hold zeros.

        Raises:
            RoutingError: The model has not run inside the block.
        """
        return self._latest().by_token()

    @property
    def passes(self) -> tuple[torch.Tensor, ...]:
        """`ids` for each forward pass of the block, in order. `generate` makes one pass for each new token."""
        return tuple(captured.by_token() for captured in self._passes)

    def _latest(self) -> CapturedPass:
        if not self._passes:
            raise RoutingError("nothing was captured: the model did not run inside the capture() block")
        return self._passes[-1]

    def _prepare(self, layout: MoeLayout) -> Arrange:
        captured = self._latest()
        if len(self._passes) > 1:
            raise RoutingError(
                f"the capture holds {len(self._passes)} forward passes, and force takes one. "
                "Give each pass a capture() block of its own"
            )
        if captured.layout != layout:
            problem = f"the capture is of a model with {captured.layout}, and this one has {layout}"
            raise AlignmentError(problem, field="layout", expected=layout, got=captured.layout)
        return captured.arrange
