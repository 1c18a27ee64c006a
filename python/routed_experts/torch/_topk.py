"""Answers a router's top-k with other experts.

Nearly every router ends in a top-k over the experts and computes its weights from that call's results. Changing only
those results leaves the family's own code to compute the weights, and lets gradients reach the router.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode

TOP_K = (torch.topk, torch.Tensor.topk)
_MASKED_FILL = (torch.masked_fill, torch.Tensor.masked_fill)


class _TopK(NamedTuple):
    values: torch.Tensor
    indices: torch.Tensor


class AnswerTopK(TorchFunctionMode):  # type: ignore[misc]
    """While a router runs, passes the experts of its top-k number `ordinal` through `choose`."""

    def __init__(self, ordinal: int, choose: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._to_skip = ordinal
        self._choose = choose
        self._masked: torch.Tensor | None = None
        self._before_mask: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _MASKED_FILL:
            self._masked, self._before_mask = result, first_argument(args, kwargs)
        elif func in TOP_K:
            self._to_skip -= 1
            if self._to_skip == -1:
                return self._answer(first_argument(args, kwargs), _TopK(result[0], result[1]))
        return result

    def _answer(self, scores: torch.Tensor, own: _TopK) -> _TopK:
        experts = self._choose(own.indices)
        if scores is not self._masked or self._before_mask is None:
            return _TopK(scores.gather(-1, experts), experts)
        # DeepSeek-V2 zeroes the scores outside its chosen groups of experts, and reads its weights from the rest. A
        # forced expert may lie in another group, and must weigh what it did on the server, where its group was chosen.
        is_own = (experts == own.indices).all(-1, keepdim=True)
        return _TopK(torch.where(is_own, own.values, self._before_mask.gather(-1, experts)), experts)


def stop_answering() -> None:
    """Leaves the `AnswerTopK` that this thread is in, if any."""
    if isinstance(mode := _get_current_function_mode(), AnswerTopK):
        mode.__exit__(None, None, None)


def first_argument(args: Any, kwargs: Any) -> torch.Tensor:
    return args[0] if args else kwargs["input"]
