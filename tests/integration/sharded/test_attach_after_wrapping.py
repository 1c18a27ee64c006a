"""`RouterReplay` on a model that is already sharded over two ranks, against one process that is forced by hand."""

import numpy as np
import pytest
import torch
from on_cpu import zero_config
from oracle import force_by_hand, random_rows
from peft import LoraConfig, get_peft_model
from ranks import distance, is_sharded, on_ranks, trained_weights
from tiny import tiny_model
from torch import distributed
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import routed_experts as rx
from routed_experts.torch import RouterReplay, UnsupportedModelError

STEPS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 4, 9)))  # each has four rows of nine tokens


def make_model(lora):
    model = tiny_model().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["gate"], init_lora_weights=False)
    return get_peft_model(model, config) if lora else model


def is_layer(module):
    return hasattr(module, "self_attn")


def as_fsdp1(model):
    """As PEFT advises, each module with trainable weights is a unit of its own."""

    def is_unit(module):
        return is_layer(module) or any(weight.requires_grad for weight in module.parameters(recurse=False))

    def policy(**arguments):
        return lambda_auto_wrap_policy(**arguments, lambda_fn=is_unit)

    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


def as_fsdp2(model, **options):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for module in [*filter(is_layer, model.modules()), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def as_zero(model, stage):
    import deepspeed

    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=zero_config(stage))[0]


WRAPPERS = {
    "fsdp1": as_fsdp1,
    "fsdp2": as_fsdp2,
    "fsdp2 offloaded": lambda model: as_fsdp2(model, offload_policy=CPUOffloadPolicy(pin_memory=False)),
    "zero2": lambda model: as_zero(model, 2),
    "zero3": lambda model: as_zero(model, 3),
}


def train(model, batches, replay=None):
    is_engine = hasattr(type(model), "backward")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in batches:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids, "use_cache": False}
        if replay is None:
            loss = model(**inputs).loss
        else:
            with replay.force([rx.Sample(tokens, random_rows(tokens)) for tokens in ids.tolist()]):
                loss = model(**inputs).loss
        if is_engine:
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return trained_weights(model)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize(
    "sharding", [pytest.param(name, marks=[pytest.mark.gate] * (name in ("fsdp1", "fsdp2"))) for name in WRAPPERS]
)
def test_the_weights_are_those_of_one_process_forced_by_hand(sharding, lora):
    def on_two_ranks():
        model = WRAPPERS[sharding](make_model(lora))
        replay = RouterReplay(model, guard=False)
        assert is_sharded(model)
        return train(model, STEPS[:, distributed.get_rank() :: 2], replay)

    def in_one_process():
        force_by_hand(model := make_model(lora), random_rows)
        return train(model, STEPS), train(make_model(lora), STEPS)

    ((expected, without_replay),) = on_ranks(in_one_process, 1)
    assert distance(without_replay, expected) > 1e-3
    for weights in on_ranks(on_two_ranks):
        assert distance(weights, expected) < 1e-5


@pytest.mark.gate
def test_fsdp1_must_be_passed_from_outside_and_keeps_no_stale_weights():
    def check():
        model, ids = tiny_model(), STEPS[0]
        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        with pytest.raises(UnsupportedModelError, match=r"FSDP1.*Pass the wrapper"):
            RouterReplay(model)
        RouterReplay(wrapped)
        with torch.no_grad():
            for weight in wrapped.parameters():  # as when a checkpoint is loaded
                weight.zero_()
            assert not wrapped(input_ids=ids).logits.any()

    on_ranks(check)
