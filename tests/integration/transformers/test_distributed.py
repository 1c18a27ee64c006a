"""Replay on two ranks, each with routing of its own, against one process that trains on both batches."""

import subprocess
import sys

import torch
from families import tiny_model
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from routed_experts.torch import RouterReplay
from training import assert_close, foreign_batch, loss_of, run, take_gradients

RANKS = 2


def as_ddp(model):
    return DistributedDataParallel(model)


def as_fsdp2(model):
    mesh = distributed.init_device_mesh("cpu", (RANKS,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def accumulate(model, replay, seeds):
    for seed in seeds:
        tokens, batch = foreign_batch(seed, replay.layout)
        with replay.force(batch):
            loss = loss_of(run(model, tokens))
        (loss / len(seeds)).backward()
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in take_gradients(model).items()}


def check_rank(rank):
    model = tiny_model("qwen3_moe", num_hidden_layers=2)
    expected = accumulate(model, RouterReplay(model), range(2 * RANKS))
    for parallelise in (as_ddp, as_fsdp2):
        for reentrant, attach_first in ((None, False), (False, True), (True, False)):
            model = tiny_model("qwen3_moe", num_hidden_layers=2)
            if reentrant is not None:
                model.activation_checkpointing_enable({"use_reentrant": reentrant})
            replay = RouterReplay(model) if attach_first else None
            model = parallelise(model)
            parameters = [id(parameter) for parameter in model.parameters()]
            replay = replay or RouterReplay(model)
            assert [id(parameter) for parameter in model.parameters()] == parameters
            assert_close(accumulate(model, replay, (rank, rank + RANKS)), expected)


def test_ddp_and_fsdp2(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"]) for rank in range(RANKS)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=RANKS)
    check_rank(int(sys.argv[1]))
    distributed.destroy_process_group()
