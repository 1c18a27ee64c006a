"""Cuts this rank's routing out of a micro-batch's samples."""

from __future__ import annotations

from functools import partial

import numpy as np

from .. import AlignmentError, MoeLayout, RoutingError, Sample, Sharding, shard
from .._replay.call import Call
from .._replay.forced import ForcedRouting, narrow_type
from ._call import DecoderCall
from ._tokens import TokenCheck


def arrange(samples: list[Sample], layout: MoeLayout, call: Call | None) -> ForcedRouting:
    if not isinstance(call, DecoderCall) or call.shape is None:
        raise RoutingError(
            "force(samples) finds them in a training call of the model, but the layers were run in another "
            "way: by themselves, by Megatron's generation, or by a plan from build_schedule_plan"
        )
    (batch_rows, length), ranks = call.shape, call.cp[1] * call.sp[1]
    if call.cu_seqlens is None:
        offsets, width = None, length * ranks
        if len(samples) != batch_rows:
            problem = f"the model got {batch_rows} unpacked batch rows, so it needs as many samples, got {len(samples)}"
            raise AlignmentError(problem, field="input_ids", expected=len(samples), got=batch_rows)
        # Routing depends only on earlier tokens, so a batch row may hold just the beginning of its sample.
        samples = [sample[:width] if len(sample) > width else sample for sample in samples]
    else:
        offsets, width = _offsets(call.cu_seqlens.flatten().tolist(), batch_rows * length * ranks), None
    cut = partial(shard, layout=layout, offsets=offsets, on_missing="fill", pad="zeros", dtype=narrow_type(layout))
    cut_shape = (batch_rows, length * call.sp[1]) if offsets is None else (1, batch_rows * length * call.sp[1])
    split = TokenCheck(samples, call, cut, width).verified_split(cut_shape)
    sharding = Sharding(call.cp, call.sp, split, width=width)
    routing = ForcedRouting.from_shard(cut(samples, sharding=sharding, layers=call.layers))
    if offsets is None or batch_rows == 1:
        return routing
    # Megatron has folded the packed row into several, and its routers see those sequence-major.
    return routing.reordered(call.in_router_order(np.arange(batch_rows * length).reshape(batch_rows, length)))


def _offsets(cu_seqlens: list[int], tokens: int) -> list[int]:
    """Ends the bounds at the micro-batch's last token, since a trainer may pad beyond its last sequence."""
    if cu_seqlens[-1] > tokens:
        problem = f"packed_seq_params: cu_seqlens ends at {cu_seqlens[-1]}, but the ranks hold {tokens} tokens together"
        raise AlignmentError(problem, field="packed_seq_params", expected=tokens, got=cu_seqlens[-1])
    return cu_seqlens if cu_seqlens[-1] == tokens else [*cu_seqlens, tokens]
