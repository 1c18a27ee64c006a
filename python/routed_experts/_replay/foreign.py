"""Notices rows that belong to other tokens, by how little they share with what the routers choose themselves."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import MoeLayout

# On a scale where chance is 0 and full agreement is 1. `make replay` measures both sides of it on a trained model.
_LOWEST_AGREEMENT = 0.5
_FEWEST_TOKENS = 16
# A long sample is judged in stretches of at least this many tokens, since only its prompt or one turn may be wrong.
_STRETCH = 64
_SAMPLES_IN_A_MESSAGE = 8


class ForeignRoutingWarning(UserWarning):
    """A sample's forced experts are so far from the routers' own choice that they are probably other tokens' rows."""


def foreign_routing_in(overlap: NDArray[Any], sample: NDArray[Any], layout: MoeLayout) -> list[Warning]:
    """No warning or one, from each row's overlap and its sample. That is -1 where the row was not forced."""
    chance = layout.top_k / layout.num_experts
    enough = chance + _LOWEST_AGREEMENT * (1 - chance)
    if not (overlap[sample >= 0] < enough).any():
        return []
    lowest = _lowest_overlaps(overlap, sample)
    if not (foreign := np.flatnonzero(lowest < enough).tolist()):
        return []
    named = [f"sample {index} ({lowest[index]:.0%})" for index in foreign[:_SAMPLES_IN_A_MESSAGE]]
    more = f" and {len(foreign) - len(named)} more" if len(foreign) > len(named) else ""
    return [
        ForeignRoutingWarning(
            f"in all or part of {', '.join(named)}{more}, the routers would have chosen few of the forced experts "
            f"(chance is {chance:.0%}). The rows may be shifted, stale, or from another text, layer or model"
        )
    ]


def _lowest_overlaps(overlap: NDArray[Any], sample: NDArray[Any]) -> NDArray[np.float64]:
    """For each sample, the overlap in its worst stretch. 1 if it is too short to judge."""
    by_sample = np.argsort(sample, kind="stable")
    totals = np.append(0, overlap[by_sample].cumsum())
    bounds = np.searchsorted(sample[by_sample], np.arange(sample.max() + 2))
    lowest = np.ones(len(bounds) - 1)
    for index in np.flatnonzero(np.diff(bounds) >= _FEWEST_TOKENS):
        first, tokens = bounds[index], bounds[index + 1] - bounds[index]
        stretches = max(tokens // _STRETCH, 1)
        edges = first + np.arange(stretches + 1) * tokens // stretches
        lowest[index] = (np.diff(totals[edges]) / np.diff(edges)).min()
    return lowest
