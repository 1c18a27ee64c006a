"""The few changes with which accelerate and DeepSpeed shard a model on a CPU. Make them in a forked process."""

from importlib import import_module

import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState


def let_accelerate_shard():
    """On a CPU it ignores FSDP, and would look for a GPU for DeepSpeed."""
    start = AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = start_with_fsdp
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))


def zero_config(stage):
    """Also keeps DeepSpeed from compiling its all-reduce for shared memory."""
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    # By default, small weights stay whole, and the buckets take gigabytes.
    sizes = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 10_000)
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **sizes},
    }
