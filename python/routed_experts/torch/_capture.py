"""What a model's routers chose."""

import torch

from .. import MoeLayout, RoutingError


class Capture:
    """The routers' own choices inside a `RouterReplay.capture` block."""

    def __init__(self) -> None:
        self._passes: list[torch.Tensor] = []

    @property
    def ids(self) -> torch.Tensor:
        """The block's latest forward pass, as an int64 tensor `[samples, tokens, layers, top_k]`.

        It lies on the device of the first router. Layers without a router hold zeros.

        Raises:
            RoutingError: The model has not run inside the block.
        """
        if not self._passes:
            raise RoutingError("nothing was captured: the model did not run inside the capture() block")
        return self._passes[-1]

    @property
    def passes(self) -> tuple[torch.Tensor, ...]:
        """`ids` for each forward pass of the block, in order. `generate` makes one pass for each new token."""
        return tuple(self._passes)


def as_rows(choices: dict[int, torch.Tensor], shape: tuple[int, ...], layout: MoeLayout) -> torch.Tensor:
    """Each router's choices, side by side."""
    ids = choices[0].new_zeros((*shape, layout.layers, layout.top_k))
    for router, layer in enumerate(layout.moe_layers):
        ids[:, :, layer] = choices[router].reshape(*shape, layout.top_k)
    return ids
