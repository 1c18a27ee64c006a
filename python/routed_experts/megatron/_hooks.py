"""Reports the calls of a Megatron model, and its routers' choices, to the attachment."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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
    """A pass is a call of a chunk's decoder, whose input has its final shape. The tokens come from an outer call."""

    def __init__(self, layout: MoeLayout, chunks: list[Chunk]) -> None:
        super().__init__(layout, [chunk.model for chunk in chunks])
        self._outer_call = _Thread()
        for chunk in chunks:
            for module in chunk.path:
                self._hook(module, self._note_tokens, self._forget_tokens)
            self._hook(chunk.model.decoder, partial(self._enter_decoder, chunk), self._leave_decoder)
            for layer, router in chunk.routers.items():
                self._hook(router, partial(self._enter_router, layer), _leave_router)
                self.on_remove.append(partial(_leave_router, router))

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

    def _enter_router(self, layer: int, router: Any, *_: object) -> None:
        """A router asks the object in its `router_replay` for its top-k, and uses its fastest kernels if that is None.

        So we put ours there only while the router runs in a watched pass, or in the recompute of one.
        """
        _leave_router(router)  # in case an interrupt kept that hook from running
        if self.is_watching():
            router.router_replay = _Answer(partial(self.choose, layer), router.router_replay)


@dataclass
class _Answer:
    """Stands in for Megatron's own replay object, which is `original` if the router had one."""

    choose: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    original: Any

    def get_replay_topk(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        own_top_k = _own_top_k if self.original is None else self.original.get_replay_topk
        experts = self.choose(scores, own_top_k(scores, *args, **kwargs)[1])
        return scores.gather(1, experts), experts


def _leave_router(router: Any, *_: object) -> None:
    if isinstance(router.router_replay, _Answer):
        router.router_replay = router.router_replay.original


def _own_top_k(
    scores: torch.Tensor, topk: int, num_groups: int | None, group_topk: int | None, default_compute_topk: _TopK
) -> tuple[torch.Tensor, torch.Tensor]:
    return default_compute_topk(scores, topk, num_groups, group_topk)
