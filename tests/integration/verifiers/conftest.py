from functools import partial

import pytest
from conversation import Conversation, intercepting, train_config
from engine import Engine, serving
from qwen3_tokenizer import save_tokenizer

import routed_experts.verifiers
import verifiers

collect_ignore = [] if verifiers.__version__ == "0.3.1" else ["test_legacy_clients.py"]


@pytest.fixture(autouse=True)
def drop_in():
    routed_experts.verifiers.install()
    yield
    routed_experts.verifiers.uninstall()


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return save_tokenizer(tokenizer_folder)


@pytest.fixture
def engine(tokenizer):
    with serving(Engine(completion=tokenizer.encode("It is a fine day.<|im_end|>"))) as running:
        yield running


@pytest.fixture
def config(engine, tokenizer_folder):
    return train_config(engine.url, tokenizer_folder)


@pytest.fixture
async def new_conversation(config):
    async with intercepting() as (server, http):
        yield partial(Conversation, server, http, config)
