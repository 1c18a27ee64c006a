import ssl
from functools import cache, partial

import pytest
import renderers.base
from conversation import Conversation, intercepting, train_config
from engine import Engine, serving
from installed import BEFORE_0_3, BEFORE_0_4
from qwen3_tokenizer import save_tokenizer

import routed_experts.verifiers

collect_ignore = [] if BEFORE_0_4 else ["test_legacy_clients.py"]


@pytest.fixture(autouse=True)
def drop_in():
    """Also replaces whatever the last test installed."""
    routed_experts.verifiers.install()


@pytest.fixture(scope="session", autouse=True)
def quick_clients(tokenizer):  # which is downloaded first, while certificates still load
    """Every test makes new clients. Loading certificates, and before 0.3 a tokenizer, would take most of its time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)  # the servers speak plain HTTP
        if BEFORE_0_3:
            patch.setattr(renderers.base, "load_tokenizer", cache(renderers.base.load_tokenizer))
        yield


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
