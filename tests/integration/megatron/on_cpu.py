"""Stand-ins for the CUDA calls in megatron-core. None of them moves a token or picks an expert."""

from contextlib import nullcontext
from functools import wraps
from unittest.mock import Mock

import torch


def without_cuda_device(factory):
    @wraps(factory)
    def make(*args, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*args, **options)

    return make


def with_integer_splits(all_to_all):
    def exchange(output, source, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = [None if split is None else list(map(int, split)) for split in (output_split_sizes, input_split_sizes)]
        return all_to_all(output, source, *sizes, **options)

    return exchange


def stand_in_for_cuda():
    """Call this before anything imports Megatron."""
    # Megatron is older than the pinned torch. It reads this removed name on import, and then uses torch.compile.
    torch.jit.script = None
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_token_prediction
    from megatron.core.transformer.moe import moe_utils

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.synchronize = Mock()
    torch.cuda.stream = nullcontext
    random._get_cuda_rng_state = random._set_cuda_rng_state = Mock()
    random.CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    for name in ("zeros", "tensor", "empty", "ones"):
        setattr(torch, name, without_cuda_device(getattr(torch, name)))
    torch.distributed.all_to_all_single = with_integer_splits(torch.distributed.all_to_all_single)
    # Undefined without Transformer Engine, and read all the same.
    moe_utils.te_general_gemm = None
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
