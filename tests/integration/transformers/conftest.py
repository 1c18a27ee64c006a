import pytest
import torch
from families import tiny_model

from routed_experts.torch import RouterReplay

# The models are tiny, and with one thread every sum has one order, so results can be compared bit for bit.
torch.set_num_threads(1)


@pytest.fixture
def model():
    """A Qwen3-MoE whose first layer is dense."""
    return tiny_model("qwen3_moe", mlp_only_layers=[0])


@pytest.fixture
def replay(model):
    return RouterReplay(model)
