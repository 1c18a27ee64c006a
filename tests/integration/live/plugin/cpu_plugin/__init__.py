"""A platform plugin that runs PyPI's vLLM, which has only GPU kernels, on a CPU.

It replaces the worker: transformers runs the forward pass. The API server, the scheduler, the prefix cache, and
the code that captures, stores and encodes routing are vLLM's own.
"""


def register():
    return "cpu_plugin.platform.CpuPlatform"
