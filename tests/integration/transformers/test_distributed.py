"""Replay on two ranks, each with routing of its own, against one process that trains on both batches."""

import itertools
import subprocess
import sys

import pytest
import torch
from families import tiny_model
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from training import (
    CHECKPOINTING,
    assert_close,
    assert_identical,
    foreign_samples,
    loss_of,
    random_tokens,
    run,
    unguarded,
)

from routed_experts.torch import UnsupportedModelError

RANKS = 2


def as_ddp(model):
    return DistributedDataParallel(model)


def as_fsdp2(model):
    mesh = distributed.init_device_mesh("cpu", (RANKS,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def as_fsdp1(model):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


def excess_of(parallelise):
    """1, but 2 for FSDP2 in torch 2.8, which sums the ranks' gradients on gloo and does not average them."""
    if parallelise is not as_fsdp2:
        return 1
    layer = fully_shard(torch.nn.Linear(2, 2), mesh=distributed.init_device_mesh("cpu", (RANKS,)))
    layer(torch.ones(2)).sum().backward()
    return layer.bias.grad.full_tensor()[0].item()


def train(model, replay, ranks, excess=1):
    """Three optimizer steps of two micro-batches for each rank. Gives the logits that result."""
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-3)
    for step in range(3):
        for rank, micro_batch in itertools.product(ranks, range(2)):
            tokens, samples = foreign_samples(100 * step + 10 * micro_batch + rank, replay.layout)
            with replay.force(samples):
                loss = loss_of(run(model, tokens))
            (loss / len(ranks) / excess).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return {"logits": run(model, random_tokens(0))}


def check_training(rank):
    model = tiny_model("qwen3_moe", num_hidden_layers=2)
    expected, metrics = train(model, unguarded(model), range(RANKS)), unguarded(model).metrics()
    settings = [(None, False), ("not reentrant", True), ("reentrant", False)]
    for parallelise, (kind, attach_first) in [
        *itertools.product((as_ddp, as_fsdp2), settings),
        (as_fsdp1, settings[1]),
    ]:
        model = tiny_model("qwen3_moe", num_hidden_layers=2)
        if kind:
            CHECKPOINTING[kind](model)
        if attach_first:
            unguarded(model)
        model = parallelise(model)
        parameters = [id(parameter) for parameter in model.parameters()]
        replay = unguarded(model)
        assert [id(parameter) for parameter in model.parameters()] == parameters
        assert_close(train(model, replay, [rank], excess_of(parallelise)), expected)
        assert replay.metrics(distributed.group.WORLD) == pytest.approx(metrics)


def check_metrics_with_an_idle_rank(rank):
    model = tiny_model("qwen3_moe", num_hidden_layers=2)
    replay = unguarded(model)
    tokens, samples = foreign_samples(0, replay.layout)
    assert replay.metrics(group=distributed.group.WORLD) == {}
    with replay.force(samples):
        run(model, tokens)
    expected = replay.metrics()
    if rank == 0:
        with replay.force(samples):
            run(model, tokens)
    assert replay.metrics(group=distributed.group.WORLD) == expected


def check_attaching_inside_fsdp1():
    model = tiny_model("qwen3_moe", num_hidden_layers=2)
    expected = run(model, random_tokens(0))
    wrapped = as_fsdp1(model)
    with pytest.raises(UnsupportedModelError, match=r"FSDP1.*Pass the wrapper"):
        unguarded(model)
    assert_identical(run(wrapped, random_tokens(0)), expected)


def test_ddp_and_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the ranks talk through gloo
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"]) for rank in range(RANKS)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=RANKS)
    check_training(distributed.get_rank())
    check_metrics_with_an_idle_rank(distributed.get_rank())
    check_attaching_inside_fsdp1()
    distributed.destroy_process_group()
