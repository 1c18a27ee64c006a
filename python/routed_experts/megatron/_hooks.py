"""Reports the calls of a Megatron model, and its routers' choices, to the attachment."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .. import MoeLayout
from .._replay.attachment import Attachment
from ._call import read_call
from ._chunks import Chunk

_TopK = Callable[..., tuple[torch.Tensor, torch.Tensor]]


class _Thread(threading.local):
    input_ids: torch.Tensor | None = None


class HookedChunks(Attachment):
    """A pass is a call of a chunk's decoder, whose input has its final shape. Its tokens are an outer call's."""

    def __init__(self, layout: MoeLayout, chunks: list[Chunk]) -> None:
        super().__init__(layout, [chunk.model for chunk in chunks])
        self._outer_call = _Thread()
        for chunk in chunks:
            for module in chunk.path:
                self._hook(module, self._note_tokens, self._forget_tokens)
            self._hook(chunk.model.decoder, partial(self._enter_decoder, chunk), self._leave_decoder)
            for layer, router in chunk.routers.items():
                self._take_over(layer, router)

    def _hook(self, module: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> None:
        self.on_remove.append(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        self.on_remove.append(module.register_forward_hook(after, always_call=True).remove)

    def _note_tokens(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The innermost call that has tokens wins. A vision model takes them, and hands on only embeddings."""
        tokens = kwargs.get("input_ids", args[0] if args else None)
        if isinstance(tokens, torch.Tensor) and not tokens.is_floating_point():
            self._outer_call.input_ids = tokens

    def _forget_tokens(self, *_: object) -> None:
        self._outer_call.input_ids = None

    def _enter_decoder(self, chunk: Chunk, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.blocks.current():
            chunk.refuse_bypass()  # trainers change the config of a live model
        hidden_states = kwargs.get("hidden_states", args[0] if args else None)
        self.begin(read_call(chunk, self._outer_call.input_ids, hidden_states, kwargs.get("packed_seq_params")))

    def _leave_decoder(self, _: nn.Module, __: object, output: Any) -> None:
        self.end(output)

    def _take_over(self, layer: int, router: Any) -> None:
        """A router asks the object in its `router_replay` for its top-k. Megatron's own object is left in place."""
        if router.router_replay is None:
            router.router_replay = SimpleNamespace(router_replay_action=None, get_replay_topk=_own_top_k)
            self.on_remove.append(partial(setattr, router, "router_replay", None))
        asked = router.router_replay
        asked.get_replay_topk = partial(self._top_k, layer, asked.get_replay_topk)
        self.on_remove.append(partial(delattr, asked, "get_replay_topk"))

    def _top_k(
        self, layer: int, own_top_k: _TopK, scores: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values, own = own_top_k(scores, *args, **kwargs)
        if not self.is_watching():
            return values, own
        experts = self.choose(layer, own)
        return scores.gather(1, experts), experts


def _own_top_k(
    scores: torch.Tensor, topk: int, num_groups: int | None, group_topk: int | None, default_compute_topk: _TopK
) -> tuple[torch.Tensor, torch.Tensor]:
    return default_compute_topk(scores, topk, num_groups, group_topk)
