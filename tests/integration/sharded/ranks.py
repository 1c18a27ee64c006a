"""Runs a function in fresh processes, which are forked so that they need not import torch and the trainers again."""

import os
import pickle
import re
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

torch.set_num_threads(1)


def on_ranks(function, count=2):
    """Each rank's result. With a `count` of 1 there is no process group."""

    def run(rank, folder):
        torch.set_num_threads(1)  # a fork does not inherit the pool of threads
        if count > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
            # The ranks meet through a file. Libraries still want these two to be set.
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=3), count, rank)
        Path(folder, f"result-{rank}").write_bytes(pickle.dumps(function()))
        if count > 1:
            torch.distributed.barrier()

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, args=(folder,), nprocs=count, start_method="fork")
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(count)]


def trained_weights(model):
    """Every trainable weight, whole and under its plain name. All ranks must call this."""
    weights = {}
    with FullyShardedDataParallel.summon_full_params(model):
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                plain_name = re.sub(r"^module\.|_\w+_wrapped_module\.", "", name)
                weights[plain_name] = _whole(weight).detach().clone()
    return weights


def _whole(weight):
    if hasattr(weight, "ds_id"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(weight)
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight


def is_sharded(model):
    """Whether this rank holds less than the whole of the weights, or of the optimizer's copy of them in ZeRO-2."""
    marks = ("ds_id", "_hp_mapping", "to_local", "_is_flat_param", "_fsdp_flattened")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def distance(weights, others):
    assert weights.keys() == others.keys()
    return max((weights[name] - others[name]).abs().max().item() for name in weights)
