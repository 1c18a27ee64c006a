"""The trainer's side of router replay on megatron-core (0.16.1). Copy it into your trainer.

Build the model with `moe_enable_routing_replay=True`, and wrap each forward pass:

    def forward_step(micro_batches, model):
        samples, input_ids = next(micro_batches)      # input_ids: already cut for this context-parallel rank
        with replay(model, samples, input_ids, layout=layout, sharding=sharding):
            output = model(input_ids, ...)
        ...

    with training_step():
        forward_backward_func(forward_step_func=forward_step, ...)

`sharding` is `this_rank(...)` with your trainer's row of the table in docs/shards.md.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from megatron.core.utils import unwrap_model

from routed_experts import Sample, Sharding, shard


def this_rank(config: TransformerConfig, **geometry: Any) -> Sharding:
    """This process's place among the ranks. `geometry` is `align`, `split`, `tail` or `width`."""
    cp = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()
    tp = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_tensor_model_parallel_world_size()
    # Without sequence parallelism, every tensor-parallel rank routes all the tokens.
    return Sharding(cp=cp, sp=tp if config.sequence_parallel else (0, 1), **geometry)


@contextmanager
def replay(
    model: torch.nn.Module, samples: Sequence[Sample], input_ids: torch.Tensor, **options: Any
) -> Iterator[None]:
    """Make the routers of one model chunk use the samples' routing, in this forward pass and in its recompute.

    `input_ids` is the `[batch, tokens]` tensor that the model gets. `options` are those of `shard`.
    """
    routers = routers_by_layer(unwrap_model(model))
    part = shard(samples, layers=list(routers), **options)
    part.verify(input_ids)

    for router, ids in zip(routers.values(), part.ids, strict=True):
        # This also queues the ids for the recompute.
        router.set_target_indices(torch.from_numpy(ids))
        router.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    yield
    # Other micro-batches may run forward before this one is recomputed. Forward mode would give the recompute the
    # newest ids, without an error. Backward mode takes the oldest from the queue.
    for router in routers.values():
        router.set_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)


@contextmanager
def training_step() -> Iterator[None]:
    """Empty the queues after each run of the pipeline schedule. Ids that were never recomputed stay in them."""
    try:
        yield
    finally:
        RouterReplay.clear_global_indices()
        RouterReplay.clear_global_router_replay_action()


def routers_by_layer(model: torch.nn.Module) -> dict[int, RouterReplay]:
    """The chunk's routers, if any. Those of multi-token prediction lie outside the decoder, and have no routing."""
    layers = [layer for layer in model.decoder.layers if isinstance(layer.mlp, MoELayer)]
    return {layer.layer_number - 1: layer.mlp.router.router_replay for layer in layers}
