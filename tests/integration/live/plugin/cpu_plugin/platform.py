"""What vLLM asks of a device before it starts a worker."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


class CpuPlatform(Platform):
    _enum = PlatformEnum.OOT  # "out of tree"
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "cpu_plugin.worker.Worker"
        # The worker finishes each step before it returns.
        vllm_config.scheduler_config.async_scheduling = False

    @property
    def supported_dtypes(self):
        return [torch.float32]

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 2**30

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def import_kernels(cls):
        """There are none to import."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """Any block size will do."""
