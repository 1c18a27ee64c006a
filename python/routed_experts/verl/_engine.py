"""Runs one of verl's batches with its routing forced."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from .. import MissingRoutingError, MoeLayout, RoutingError, Sample, Shard, Sharding, shard
from ..torch import RouterReplay, UnsupportedModelError
from ..torch._survey import unwrap

_NO_ROUTING = "the policy's batch has no routing: set actor_rollout_ref.rollout.enable_rollout_routing_replay=True"


def is_policy(engine: Any) -> bool:
    """Whether this call is the actor's, in FSDP. The critic's engine and VeOmni's inherit from the same class."""
    if engine.engine_config.strategy not in ("fsdp", "fsdp2") or engine.model_config.model_type != "language_model":
        return False
    # The reference is an engine that never trains or, under LoRA, the actor's own with its adapters off.
    adapters_are_off = any(getattr(module, "disable_adapters", None) is True for module in engine.module.modules())
    return not engine.engine_config.forward_only and not adapters_are_off


def run_with_replay(engine: Any, data: Any, run: Callable[[], Any], *, guard: bool) -> Any:
    """Calls `run`, which makes every pass over `data`. Forces each micro-batch, and adds the metrics to the result."""
    if data.get("routed_experts", None) is None:
        raise MissingRoutingError(_NO_ROUTING)
    if engine.use_ulysses_sp and hasattr(unwrap(engine.module).config, "vision_config"):
        raise UnsupportedModelError(
            "verl splits a vision model's input only after embedding it, where replay cannot check its tokens: "
            "set ulysses_sequence_parallel_size=1"
        )
    # Only now is the model sharded, loaded and on its device. Later batches join the first one's hooks.
    replay = RouterReplay(engine.module, guard=guard)
    forward_step = engine.forward_step

    def forced_step(micro_batch: Any, *args: Any, **kwargs: Any) -> Any:
        samples = _samples_of(micro_batch)
        routing = _ulysses_shard(engine, samples, replay.layout) if engine.use_ulysses_sp else samples
        with replay.force(routing, on_missing="fill"):
            return forward_step(micro_batch, *args, **kwargs)

    with patch.object(engine, "forward_step", forced_step):
        output = run()
    # These cover all ranks, so all raise together, and before the optimizer's step.
    metrics = replay.metrics(torch.distributed.group.WORLD)
    if not metrics:
        raise RoutingError("routing would be ignored: this engine's forward_backward_batch does not call forward_step")
    # verl fills up a batch with dummy samples, which have no routing and no token to train.
    if metrics["routing/forced_fraction"] == 0 and data["batch_num_tokens"]:
        raise MissingRoutingError(f"{_NO_ROUTING}. If it is set, the server's MoE kernel captured only zeros")
    output["metrics"].update({name: [value] for name, value in metrics.items()})
    return output


def _samples_of(micro_batch: Any) -> list[Sample]:
    samples = []
    for tokens, rows in zip(micro_batch["input_ids"].unbind(), micro_batch["routed_experts"].unbind(), strict=True):
        # verl writes zeros where the server sent no row. In a top-1 model those would pass for expert 0.
        rows = rows.cpu().to(torch.int16)
        is_filler = ~rows.flatten(1).any(1)
        samples.append(Sample(tokens.cpu(), rows.masked_fill(is_filler[:, None, None], -1)))
    return samples


def _ulysses_shard(engine: Any, samples: list[Sample], layout: MoeLayout) -> Shard:
    """verl packs the samples, pads them to its bucket and to a multiple of the group, and gives each rank a block."""
    group, tokens = engine.ulysses_parallel_group, sum(map(len, samples))
    tokens += engine._get_packed_pad_size(tokens)
    sharding = Sharding(cp=(group.rank(), group.size()), split="contiguous")
    return shard(samples, layout=layout, sharding=sharding, pad_to=tokens + -tokens % group.size(), on_missing="fill")
