"""Runs on a real local Ray, which `make test-integration` confines to a network that has only loopback."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from routed_experts import RoutedExperts

ROOT = Path(__file__).parents[3]
REPLIES = ROOT / "tests" / "data" / "replies"
NAMES = ["vllm_granite_chat", "vllm_granite_generate", "sglang_granite_generate"]


@pytest.fixture(scope="module")
def example():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, f"run this in a network namespace without routes; found {socket.if_nameindex()}"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        patch.setenv("PYTHONPATH", str(ROOT / "examples"))
        import ray_pipeline

        with ray_pipeline.local_ray():
            yield ray_pipeline


@pytest.fixture
def routing():
    ids = np.random.default_rng(0).integers(0, 300, (4_000, 48, 8))
    return RoutedExperts.from_numpy(ids, start=5, padding=1)


def test_get_reads_the_object_store_in_place(example, routing):
    reference = example.ray.put(routing)
    first, second = example.ray.get(reference), example.ray.get(reference)
    assert first == routing
    assert np.shares_memory(np.asarray(first), np.asarray(second))
    assert not np.shares_memory(np.asarray(first), np.asarray(routing))


def test_a_task_reads_its_argument_in_place_and_returns_a_view(example, routing):
    ray = example.ray

    @ray.remote
    def tail(argument, references):
        return argument[10:], np.shares_memory(np.asarray(argument), np.asarray(ray.get(references[0])))

    reference = ray.put(routing)
    rows, is_shared = ray.get(tail.remote(reference, [reference]))
    assert rows == routing[10:]
    assert is_shared


def test_rollout_actors_decode_and_the_trainer_packs(example):
    batch = example.build_batch([(REPLIES / f"{name}.json").read_bytes() for name in NAMES])
    assert batch.offsets.tolist() == [0, 31, 85, 116]
    assert batch.ids.shape == (128, 24, 8)
    assert np.array_equal(batch.ids[batch.mask], np.concatenate([np.load(REPLIES / f"{name}.0.npy") for name in NAMES]))


def test_the_example_runs_as_a_script(example):
    command = [sys.executable, example.__file__, REPLIES / "vllm_granite_chat.json"]
    assert "30 real rows" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
