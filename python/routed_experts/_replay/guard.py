"""Tells recorded experts that belong to other tokens from right ones, by the router's own scores."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import Sample
from .._values.public_name import publish

# How much worse than its own the recorded experts may be, at the model's first router. `make replay` measures both
# sides of these limits on a trained model.
_MAX_SCORE_GAP = 0.25  # between the sums of their scores, in standard deviations of such a sum
_MAX_RANK_GAP = 0.1  # between their worst experts, where 1 is the gap that random experts have
# Server and trainer drift apart from layer to layer, while a wrong expert does most harm early. So the limits widen.
_WIDENING_PER_ROUTER, _MAX_WIDENING = 0.25, 3.0

# A sample is reported if this many of its tokens were rejected, and they make up this share of it ...
_MIN_REJECTED, _MIN_SHARE = 5, 0.05
# ... or if this many lie close together, since one stale turn is a small share of a long episode.
_CLUSTER, _CLUSTER_SPAN = 16, 32
_SAMPLES_IN_MESSAGE = 8


class ForeignRoutingWarning(UserWarning):
    """The routers found so many of a sample's rows implausible that they are probably other tokens' rows.

    Attributes:
        samples: The `Sample`s at fault. Empty if `force` was given something other than samples.
    """

    def __init__(self, *args: object, samples: Iterable[Sample] = ()) -> None:
        super().__init__(*args)
        self.samples = tuple(samples)


publish("routed_experts.torch", ForeignRoutingWarning)


def is_implausible(scores: torch.Tensor, choices: torch.Tensor, depth: int) -> torch.Tensor:
    """As `[tokens, 1]`, whether the recorded experts are far worse than the router's own, in score and in rank.

    Either measure alone would reject right rows. With few experts, one step in rank is large. With a peaked softmax,
    one step in score is. Both compare with the router's own choice, which under grouping is not the global top-k.

    Args:
        scores: `[tokens, experts]`, before any group of experts is masked out.
        choices: `[2, tokens, top_k]`: the router's own experts, and the recorded ones.
        depth: How many of the whole model's routers come before this one.
    """
    experts, top_k = scores.shape[1], choices.shape[2]
    widening = min(1 + _WIDENING_PER_ROUTER * depth, _MAX_WIDENING)
    scores = scores.detach().float()
    chosen = scores.expand(2, -1, -1).gather(2, choices)
    own_total, recorded_total = chosen.sum(2)
    # This is the standard deviation times the root of `experts`. On a CPU, `std` takes several times as long.
    spread = torch.linalg.vector_norm(scores - scores.mean(1, keepdim=True), dim=1)
    score_limit = spread * (widening * _MAX_SCORE_GAP * (top_k / experts) ** 0.5)

    # Ranks each choice's worst expert without a sort, by counting the experts above it less those below it. One step
    # down the order adds 2 to that count, so the limit is doubled.
    own_rank, recorded_rank = (scores - chosen.amin(2, keepdim=True)).sign_().sum(2)
    rank_limit = 2 * widening * _MAX_RANK_GAP * (experts - top_k) * top_k / (top_k + 1)
    # Written so that a limit of NaN, from scores that are masked with -inf, leaves the verdict to the rank.
    is_near: torch.Tensor = (own_total - recorded_total <= score_limit) | (recorded_rank - own_rank <= rank_limit)
    return ~is_near[:, None]


def warning_for(
    is_rejected: NDArray[np.bool_], sample: NDArray[Any], samples: Sequence[Sample], is_guarded: bool
) -> ForeignRoutingWarning | None:
    """Judges the samples of one pass. The arrays have an item for each token with a row, in order within a sample."""
    rejected, tokens = np.bincount(sample, is_rejected).astype(np.int64), np.bincount(sample)
    at_fault = [
        index
        for index in np.flatnonzero(rejected >= _MIN_REJECTED).tolist()
        if rejected[index] >= _MIN_SHARE * tokens[index] or _has_cluster(is_rejected[sample == index])
    ]
    if not at_fault:
        return None

    def describe(index: int) -> str:
        extra = f", extra={reprlib.repr(dict(samples[index].extra))}" if samples and samples[index].extra else ""
        return f"sample {index} ({rejected[index]} of {tokens[index]} tokens{extra})"

    named = ", ".join(map(describe, at_fault[:_SAMPLES_IN_MESSAGE]))
    more = f" and {len(at_fault) - _SAMPLES_IN_MESSAGE} more" if len(at_fault) > _SAMPLES_IN_MESSAGE else ""
    outcome = "The routers chose for those tokens" if is_guarded else "With guard=False, they were forced all the same"
    return ForeignRoutingWarning(
        f"the recorded experts are implausible in {named}{more}. The rows may be shifted, stale, or from another text, "
        f"layer or model. {outcome}",
        samples=[samples[index] for index in at_fault] if samples else (),
    )


def _has_cluster(is_rejected: NDArray[np.bool_]) -> bool:
    places = np.flatnonzero(is_rejected)
    return bool((places[_CLUSTER - 1 :] - places[: 1 - _CLUSTER] < _CLUSTER_SPAN).any())
