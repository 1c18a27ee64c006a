"""Notices rows that belong to other tokens, by how little they share with what the routers choose themselves."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .. import MoeLayout

if TYPE_CHECKING:
    from numpy.typing import NDArray

# On a scale where chance is 0 and full agreement is 1. `make replay` measures both sides of it on a trained model.
_LOWEST_AGREEMENT = 0.55
_FEWEST_TOKENS = 16
_SAMPLES_IN_A_MESSAGE = 8


class ForeignRoutingWarning(UserWarning):
    """A sample's forced experts are so far from the routers' own choice that they are probably other tokens' rows."""


class Overlaps(NamedTuple):
    """For each sample of one pass, the forced experts that the routers chose too, and the forced tokens."""

    shared: torch.Tensor
    tokens: NDArray[Any]
    routers: int


def warn_of_foreign_routing(overlaps: Overlaps, layout: MoeLayout, stacklevel: int) -> None:
    chance = layout.top_k / layout.num_experts
    overlap = overlaps.shared.cpu().numpy() / np.maximum(overlaps.tokens * overlaps.routers * layout.top_k, 1)
    is_low = overlap < chance + _LOWEST_AGREEMENT * (1 - chance)
    if foreign := np.flatnonzero(is_low & (overlaps.tokens >= _FEWEST_TOKENS)).tolist():
        named = [f"sample {index} ({overlap[index]:.0%})" for index in foreign[:_SAMPLES_IN_A_MESSAGE]]
        more = f" and {len(foreign) - len(named)} more" if len(foreign) > len(named) else ""
        warnings.warn(
            f"the routers would have chosen few of the forced experts in {', '.join(named)}{more}, where chance is "
            f"{chance:.0%}. The rows may be shifted, stale, or from another text, layer or model",
            ForeignRoutingWarning,
            stacklevel=stacklevel + 1,
        )
