import os

import pytest
import torch
from families import DEVICE, tiny_model
from training import unguarded

# The models are tiny. With one thread, or deterministic kernels, every sum has one order, so results can be compared
# bit for bit.
torch.set_num_threads(1)
if DEVICE.type == "cuda":
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The models ran on: {DEVICE}")


@pytest.fixture
def model():
    """A Qwen3-MoE whose first layer is dense."""
    return tiny_model("qwen3_moe", mlp_only_layers=[0])


@pytest.fixture
def replay(model):
    return unguarded(model)
