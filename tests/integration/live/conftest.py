import os
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import routed_experts as rx

pytest.register_assert_rewrite("ground_truth")

from ground_truth import GroundTruth, TrainerSpy  # noqa: E402
from server import serve  # noqa: E402
from tiny_model import save_tiny_model  # noqa: E402

SCRATCH = Path(os.environ["LIVE_SCRATCH"])
# So that pytest stops the server when it is itself told to stop.
signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session")
def model():
    """The model's folder, which is also its name on the server."""
    save_tiny_model(SCRATCH / "model")
    return str(SCRATCH / "model")


@pytest.fixture(scope="session")
def url(model):
    with serve(model, SCRATCH / "server.log") as address:
        yield address


@pytest.fixture(scope="session")
def layout(model):
    return rx.MoeLayout.from_config(model)


@pytest.fixture(scope="session")
def encode(model):
    """From a question to the token ids of a chat prompt."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def token_ids(question):
        messages = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    return token_ids


@pytest.fixture
def truth():
    return GroundTruth(Path(os.environ["GROUND_TRUTH"]))


@pytest.fixture
def spy():
    spy = TrainerSpy()
    with torch.nn.modules.module.register_module_forward_hook(spy):
        yield spy
