"""Answers a router's top-k with other experts.

Nearly every router ends in a top-k over the experts and computes its weights from that call's results. Changing only
those results leaves the family's own code to compute the weights, and lets gradients reach the router.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode

TOP_K = (torch.topk, torch.Tensor.topk)
_MASKED_FILLS = (torch.masked_fill, torch.Tensor.masked_fill, torch.Tensor.masked_fill_)
_RESHAPES = (torch.Tensor.view, torch.Tensor.view_as, torch.Tensor.reshape, torch.Tensor.flatten)


class _TopK(NamedTuple):
    values: torch.Tensor
    indices: torch.Tensor


class AnswerTopK(TorchFunctionMode):
    """While a router runs, replaces the experts of one of its top-k calls.

    Args:
        ordinal: How many top-k calls come before that one. Those choose groups of experts.
        choose: Takes the scores and the router's own experts, and gives the experts to use.
    """

    def __init__(self, ordinal: int, choose: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._to_skip = ordinal
        self._choose = choose
        # A router that chooses within groups masks the scores of the other groups. We need them as they were.
        self._masked: torch.Tensor | None = None
        self._unmasked: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MASKED_FILLS:
            scores = first_argument(args, kwargs)
            self._unmasked = scores.clone() if func is torch.Tensor.masked_fill_ else scores
        result = func(*args, **(kwargs or {}))
        if func in _MASKED_FILLS or (func in _RESHAPES and args[0] is self._masked):
            self._masked = result
        elif func in TOP_K:
            self._to_skip -= 1
            if self._to_skip == -1:
                return self._answer(first_argument(args, kwargs), _TopK(result[0], result[1]))
        return result

    def _answer(self, scores: torch.Tensor, own: _TopK) -> _TopK:
        if scores is not self._masked or self._unmasked is None:
            experts = self._choose(scores, own.indices)
            return _TopK(scores.gather(-1, experts), experts)
        unmasked = self._unmasked.reshape_as(scores)
        experts = self._choose(unmasked, own.indices)
        # DeepSeek-V2 reads its weights from the masked scores. A forced expert may lie in a masked group, and must
        # weigh what it did on the server, where its group was chosen.
        is_own = (experts == own.indices).all(-1, keepdim=True)
        return _TopK(torch.where(is_own, own.values, unmasked.gather(-1, experts)), experts)


def stop_answering() -> None:
    """Leaves the `AnswerTopK` that this thread is in, if any."""
    if isinstance(mode := _get_current_function_mode(), AnswerTopK):  # type: ignore[no-untyped-call]
        mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def first_argument(args: Any, kwargs: Any) -> torch.Tensor:
    tensor: torch.Tensor = args[0] if args else kwargs["input"]
    return tensor
