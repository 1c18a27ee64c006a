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
# A long sample is judged in stretches of at least this many tokens, since only its prompt or one turn may be wrong.
_STRETCH = 64
_SAMPLES_IN_A_MESSAGE = 8


class ForeignRoutingWarning(UserWarning):
    """A sample's forced experts are so far from the routers' own choice that they are probably other tokens' rows."""


class Overlaps(NamedTuple):
    """For each row of one pass: the forced experts that its routers chose too, and its sample, or -1 if not forced."""

    shared: torch.Tensor
    sample: NDArray[Any]
    routers: int


def warn_of_foreign_routing(overlaps: Overlaps, layout: MoeLayout, stacklevel: int) -> None:
    chance = layout.top_k / layout.num_experts
    lowest = _lowest_overlaps(overlaps, layout.top_k)
    if foreign := np.flatnonzero(lowest < chance + _LOWEST_AGREEMENT * (1 - chance)).tolist():
        named = [f"sample {index} ({lowest[index]:.0%})" for index in foreign[:_SAMPLES_IN_A_MESSAGE]]
        more = f" and {len(foreign) - len(named)} more" if len(foreign) > len(named) else ""
        warnings.warn(
            f"in all or part of {', '.join(named)}{more}, the routers would have chosen few of the forced experts "
            f"(chance is {chance:.0%}). The rows may be shifted, stale, or from another text, layer or model",
            ForeignRoutingWarning,
            stacklevel=stacklevel + 1,
        )


def _lowest_overlaps(overlaps: Overlaps, top_k: int) -> NDArray[np.float64]:
    """For each sample, the overlap in its worst stretch. 1 if it is too short to judge."""
    by_sample = np.argsort(overlaps.sample, kind="stable")
    totals = np.append(0, overlaps.shared.cpu().numpy()[by_sample].cumsum()) / (overlaps.routers * top_k)
    bounds = np.searchsorted(overlaps.sample[by_sample], np.arange(overlaps.sample.max() + 2))
    lowest = np.ones(len(bounds) - 1)
    for sample in np.flatnonzero(np.diff(bounds) >= _FEWEST_TOKENS):
        first, tokens = bounds[sample], bounds[sample + 1] - bounds[sample]
        stretches = max(tokens // _STRETCH, 1)
        edges = first + np.arange(stretches + 1) * tokens // stretches
        lowest[sample] = (np.diff(totals[edges]) / np.diff(edges)).min()
    return lowest
