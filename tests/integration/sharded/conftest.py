"""Imports what every forked rank needs, once."""

from importlib import import_module
from importlib.util import find_spec

import mock_vllm  # noqa: F401  # isort: skip  (it must come before TRL)

import pytest
from tiny import tiny_model

if find_spec("deepspeed"):
    import_module("deepspeed")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    return folder
