"""From a branch of a trace to a `Sample`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from routed_experts import RoutedExperts, Sample


def sample(branch: Any, *, dtype: DTypeLike = "int16") -> Sample:
    """A branch's token ids, routing, loss mask and logprobs, ready for `pack`, `stack`, `shard` or `save`.

    The last token never went through the model, so verifiers repeats the row before it. In `branch.routed_experts`
    that row looks real. Here it is marked as filler, and a trainer leaves it out.

    The process that calls this needs no `install`. Before verifiers 0.4, the process that made the trace does need it.
    Otherwise every earlier turn also ends in a filler row, and nothing marks those.

    Args:
        branch: One of `trace.branches`.
        dtype: The type in which the ids are kept: "int16", or "uint8" for half the memory.

    Returns:
        A `Sample` that shares no memory with the trace. Its `routing` has `padding == 1`, or is None if any turn of
        the branch came without routing. A turn without logprobs gets NaN, and if no turn has any, they are None.

    Raises:
        TypeError: `branch` is not a branch.
        AlignmentError: The branch does not have one row for each token.
        InvalidRoutingError: An id does not fit `dtype`.

    Example:
        samples = [sample(branch).with_extra(reward=trace.reward) for branch in trace.branches]
        batch = routed_experts.pack(samples, layout=layout)
    """
    try:
        token_ids, rows = branch.token_ids, branch.routed_experts
    except AttributeError as error:
        raise TypeError(f"branch must be one of trace.branches, got {type(branch).__name__}") from error
    routing = None if rows is None else RoutedExperts.from_numpy(rows, dtype=dtype, padding=1)
    return Sample(token_ids, routing, generated=getattr(branch, "sampled_mask", None), logprobs=_logprobs(branch))


def _logprobs(branch: Any) -> Any:
    """`branch.logprobs` has 0 for an absent logprob, which a trainer would take for a probability of 1."""
    pieces, has_any = [], False
    for node in getattr(branch, "nodes", ()):
        is_sampled = np.asarray(node.mask, bool)
        piece = np.where(is_sampled, np.nan, 0)
        if node.logprobs is not None and 0 < len(node.logprobs) == is_sampled.sum():
            piece[is_sampled], has_any = node.logprobs, True
        pieces.append(piece)
    return np.concatenate(pieces) if has_any else None
