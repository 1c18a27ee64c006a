"""The few changes with which verl's FSDP engine runs on a CPU, without Ray. Import it before the rest of verl."""

# ruff: noqa: E402
import os
import sys
from types import SimpleNamespace

# verl registers its FSDP engine for "cuda", and would load any plugin that is installed.
os.environ.update(VERL_ENGINE_DEVICE="cuda", VERL_USE_EXTERNAL_PLUGINS="none", VERL_LOGGING_LEVEL="ERROR")
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
# The torch environment's `kernels` is too new for the transformers that verl pins.
sys.modules["kernels"] = None

import ray
import torch
from transformers import AttentionInterface
from transformers.integrations.flash_attention import flash_attention_forward
from verl.plugin.platform import platform_cuda, platform_manager


def refuse_to_start_ray(*_, **__):
    raise AssertionError("these tests never start Ray")


def nothing(*_):
    return 0


class Cpu(platform_cuda.PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        **{f"{peak}memory_{kind}": nothing for peak in ("", "max_") for kind in ("allocated", "reserved")},
        is_available=nothing,
        synchronize=nothing,
        empty_cache=nothing,
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
    )

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def empty_cache(self):
        pass


def packed_attention(query, key, value, *_, position_ids, **__):
    """Stands for flash attention, below verl's own Ulysses code. A sample begins where the position is 0."""
    if position_ids is None:  # in a vision model
        position_ids = torch.arange(query.shape[1])[None]
    sample = (position_ids == 0).cumsum(-1)
    is_visible = (sample[:, None, :, None] == sample[:, None, None, :]).tril()
    by_head = (states.transpose(1, 2) for states in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, attn_mask=is_visible).transpose(1, 2)


def patch_verl():
    torch.Tensor.pin_memory = lambda tensor, *_: tensor  # the reference's weights are offloaded
    ray.init = refuse_to_start_ray
    platform_manager.set_platform(Cpu())  # the modules below read it as they load

    from verl.models.transformers import monkey_patch
    from verl.workers import engine_workers

    engine_workers.set_numa_affinity = lambda: None
    monkey_patch._flash_attention_forward = packed_attention
    AttentionInterface.register("packed", flash_attention_forward)
    torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states = lambda _: None  # wants a GPU


patch_verl()
