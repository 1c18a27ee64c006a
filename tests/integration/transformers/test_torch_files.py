"""Routing through `torch.save` and `torch.load`, whose default `weights_only` opens only the classes that it knows."""

import io
import pickle

import numpy as np
import pytest
import torch

import routed_experts as rx

ROUTING = rx.RoutedExperts.from_numpy(np.arange(24).reshape(4, 3, 2), start=2, padding=1)
SAMPLE = rx.Sample(range(6), ROUTING)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("value", [ROUTING, SAMPLE])
def test_the_objects_need_weights_only_off(value):
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        through_a_file(value)
    assert through_a_file(value, weights_only=False) == value


@pytest.mark.parametrize("routing", [ROUTING, ROUTING[:0]])
def test_a_dump_opens_by_default(routing):
    loaded = through_a_file({"token_ids": torch.tensor(SAMPLE.token_ids), "routing": routing.model_dump(mode="json")})
    assert rx.RoutedExperts(**loaded["routing"]) == routing
    assert rx.Sample(loaded["token_ids"], ROUTING) == SAMPLE


def test_a_dump_of_bytes_opens_by_default():
    assert rx.RoutedExperts(**through_a_file(ROUTING.model_dump())) == ROUTING


def test_a_tensor_shares_the_ids():
    tensor = torch.from_dlpack(ROUTING)
    assert tensor.data_ptr() == np.asarray(ROUTING).ctypes.data
    assert through_a_file(tensor).tolist() == np.asarray(ROUTING).tolist()
