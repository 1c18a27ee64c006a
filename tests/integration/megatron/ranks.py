"""Runs a function on several gloo ranks, or in this process as any one rank."""

import pickle
import tempfile
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextmanager
def _groups(tp=1, cp=1, pp=1, ep=1):
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=3,
        create_gloo_process_groups=False,
    )
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def as_rank(rank=0, tp=1, cp=1, pp=1):
    """torch's fake backend has no other ranks, so whatever they would send is wrong."""
    torch.distributed.init_process_group("fake", rank=rank, world_size=tp * cp * pp, store=FakeStore())
    return _groups(tp, cp, pp)


def on_ranks(function, tp=1, cp=1, pp=1, ep=1):
    """Each rank's result."""
    count = tp * cp * pp

    def run(rank, folder):
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=3), count, rank)
        with _groups(tp, cp, pp, ep):
            Path(folder, str(rank)).write_bytes(pickle.dumps(function()))
            torch.distributed.barrier()

    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "run this in a network namespace without routes, as run.sh does"
    with tempfile.TemporaryDirectory() as folder:
        # Forking spares each rank the import of torch and Megatron.
        torch.multiprocessing.start_processes(run, args=(folder,), nprocs=count, start_method="fork")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
