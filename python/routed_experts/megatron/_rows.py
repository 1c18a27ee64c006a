"""Cuts this rank's routing out of a micro-batch's samples."""

from __future__ import annotations

from functools import partial

import numpy as np

from .. import AlignmentError, MoeLayout, RoutingError, Sample, Sharding, shard
from .._replay.call import Call
from .._replay.rows import Rows, narrow_type
from ._call import DecoderCall
from ._tokens import TokenCheck


def arrange(samples: list[Sample], layout: MoeLayout, call: Call | None) -> Rows:
    if not isinstance(call, DecoderCall) or call.shape is None:
        raise RoutingError(
            "force(samples) reads their places from a training call of the model, but the layers were run in another "
            "way: by themselves, by Megatron's generation, or by a plan from build_schedule_plan"
        )
    (lines, length), ranks = call.shape, call.cp[1] * call.sp[1]
    if call.cu_seqlens is None:
        offsets, width = None, length * ranks
        if len(samples) != lines:
            problem = (
                f"the model got {lines} lines that are not packed, so it needs as many samples, got {len(samples)}"
            )
            raise AlignmentError(problem, field="input_ids", expected=len(samples), got=lines)
        # A row depends only on earlier tokens, so a line may be the beginning of its sample.
        samples = [sample[:width] if len(sample) > width else sample for sample in samples]
    else:
        offsets, width = _offsets(call.cu_seqlens.flatten().tolist(), lines * length * ranks), None
    cut = partial(shard, layout=layout, offsets=offsets, on_missing="fill", pad="zeros", dtype=narrow_type(layout))
    cut_shape = (lines, length * call.sp[1]) if offsets is None else (1, lines * length * call.sp[1])
    split = TokenCheck(samples, call, cut, width).verified_split(cut_shape)
    rows = Rows.from_shard(cut(samples, sharding=Sharding(call.cp, call.sp, split, width=width), layers=call.layers))
    if offsets is None or lines == 1:
        return rows
    # The packed line is folded for the routers.
    order = call.in_router_order(np.arange(lines * length).reshape(lines, length))
    return Rows(rows.ids, rows.is_forced[order], rows.sample[order], rows.needs_row[order], source=order)


def _offsets(cu_seqlens: list[int], tokens: int) -> list[int]:
    """Ends the bounds at the micro-batch's last token, since a trainer may pad beyond its last sequence."""
    if cu_seqlens[-1] > tokens:
        problem = f"packed_seq_params: cu_seqlens ends at {cu_seqlens[-1]}, but the ranks hold {tokens} tokens together"
        raise AlignmentError(problem, field="packed_seq_params", expected=tokens, got=cu_seqlens[-1])
    return cu_seqlens if cu_seqlens[-1] == tokens else [*cu_seqlens, tokens]
