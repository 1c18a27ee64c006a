"""With RENDEZVOUS set, this process is one of several ranks that run the same tests in step."""

import os
from datetime import timedelta

import mock_vllm  # noqa: F401  # isort: skip  (it must come before TRL)

import pytest
import torch.distributed
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from setups import RandomServer
from tiny import tiny_model

if "RENDEZVOUS" in os.environ:
    torch.distributed.init_process_group(
        "gloo",
        init_method=f"file://{os.environ['RENDEZVOUS']}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=120),
    )


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Rank 0's, because transformers writes on that rank only."""
    PartialState(cpu=True)
    return broadcast_object_list([tmp_path_factory.mktemp("shared")])[0]


@pytest.fixture(scope="session")
def model_folder(shared_folder):
    """TRL loads its reference model from the folder that the policy came from."""
    tiny_model().save_pretrained(shared_folder / "model")
    PartialState().wait_for_everyone()
    return shared_folder / "model"


@pytest.fixture
def server():
    with RandomServer() as running:
        yield running
