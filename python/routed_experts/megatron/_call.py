"""What a call of Megatron's decoder tells about this rank's part of the micro-batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .._replay.call import Call
from ._chunks import Chunk


@dataclass(frozen=True, eq=False, kw_only=True)
class DecoderCall(Call):
    """`shape` is that of the routers' input, after the cuts for context and sequence parallelism (CP and SP)."""

    tokens: torch.Tensor | None  # as the trainer gave them: cut for CP or not, and perhaps jagged
    is_first_stage: bool
    cu_seqlens: torch.Tensor | None  # the bounds of the padded samples before any cut; None if they are not packed
    cp: tuple[int, int]
    sp: tuple[int, int]
    is_contiguous: bool  # whether the model declares a contiguous CP cut. If not, the tokens may still show one


def read_call(chunk: Chunk, tokens: torch.Tensor | None, hidden_states: Any, packing: Any) -> DecoderCall:
    """This runs for every call, forced or not, so it checks nothing and reads nothing from the device."""
    model = chunk.model
    if not model.decoder.pre_process:
        hidden_states = model.decoder.input_tensor
    cu_seqlens = getattr(packing, "cu_seqlens_q_padded", None)
    splits = getattr(packing, "cp_partition_mode", None), getattr(model.decoder, "boundary_layout", None)
    return DecoderCall(
        tuple(chunk.routers),
        _router_shape(hidden_states, packing),
        tokens.values() if tokens is not None and tokens.is_nested else tokens,
        is_sequence_major=True,
        tokens=tokens,
        is_first_stage=model.decoder.pre_process,
        cu_seqlens=getattr(packing, "cu_seqlens_q", None) if cu_seqlens is None else cu_seqlens,
        cp=_context_rank(model, packing),
        sp=_rank_and_size(model.pg_collection.tp if model.config.sequence_parallel else None),
        is_contiguous="contiguous" in splits,
    )


def _router_shape(hidden_states: Any, packing: Any) -> tuple[int, int] | None:
    if not isinstance(hidden_states, torch.Tensor):  # Megatron's own generation wraps them
        return None
    length, batch_rows = hidden_states.shape[:2]
    # Megatron folds a packed batch row into rows of this many tokens, just for its MoE layers.
    folded = getattr(packing, "tokens_per_sample", None)
    return (length // folded, folded) if folded and length // folded > 1 else (batch_rows, length)


def _context_rank(model: Any, packing: Any) -> tuple[int, int]:
    """Dynamic CP chooses a group for each micro-batch."""
    group = getattr(packing, "cp_group", None)
    if group is None and getattr(packing, "local_cp_size", None) != 1:
        group = model.pg_collection.cp
    return _rank_and_size(group)


def _rank_and_size(group: Any) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())
