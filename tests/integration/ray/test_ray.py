"""Runs on a real local Ray, which `make test-data-tools` confines to a network that has only loopback."""

import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from routed_experts import RoutedExperts, Sample, save, share_prefixes

ROOT = Path(__file__).parents[3]
REPLIES = ROOT / "tests" / "data" / "replies"
NAMES = ["vllm_granite_chat", "vllm_granite_completions", "sglang_granite_chat_token_ids"]


@pytest.fixture(scope="module")
def example():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, f"run this in a network namespace without routes; found {socket.if_nameindex()}"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        patch.setenv("PYTHONPATH", str(ROOT / "examples"))
        # Ray Data would start eight processes to read one file's footer.
        patch.setenv("RAY_DATA_PARQUET_FOOTER_NUM_ACTORS", "1")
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


def test_a_group_is_one_object_that_holds_its_prompt_once(example):
    ray, random = example.ray, np.random.default_rng(0)
    prompt, generated = random.integers(0, 32, (8_192, 48, 8), np.int16), np.arange(8_704) >= 8_192
    group = share_prefixes(
        Sample(
            np.where(generated, index, 99),
            np.concatenate([prompt, random.integers(0, 32, (512, 48, 8), np.int16)]),
            generated=generated,
            logprobs=np.where(generated, -random.random(8_704), 0),
            extra={"reward": index},
        )
        for index in range(16)
    )
    reference = ray.put(group)
    passed_on = ray.remote(lambda samples: [sample.with_extra(step=1) for sample in samples]).remote(reference)
    for got, sent in zip(ray.get(passed_on), group, strict=True):
        assert (got, got.extra) == (sent, {**sent.extra, "step": 1})
        assert np.array_equal(got.generated, sent.generated)
        assert np.array_equal(got.logprobs, sent.logprobs)
    for location in ray.experimental.get_object_locations([reference, passed_on]).values():
        ratio = location["object_size"] / (2 * prompt.nbytes)
        print(f"one Ray object: {ratio:.3f}x the rows that differ")
        assert 1 < ratio < 1.1
    first, second = (ray.get(reference)[index].routing_parts[0] for index in (0, 15))
    assert np.shares_memory(np.asarray(first), np.asarray(second))


def test_the_ranks_together_hold_every_row_of_the_replies_once(example):
    expected = [np.load(REPLIES / f"{name}.0.npy") for name in NAMES]
    found = [np.zeros(ids.shape, np.int64) for ids in expected]
    parts = example.build_shards([(REPLIES / f"{name}.json").read_bytes() for name in NAMES])
    assert len(parts) == 4
    for part in parts:
        for row in np.flatnonzero(part.mask):
            found[part.sample[row]][part.position[row], list(part.layers)] += part.ids[:, row] + 1
    for ids, counted in zip(expected, found, strict=True):
        assert np.array_equal(counted - 1, ids)


def test_a_rank_cuts_its_shard_without_copying_the_batch(example):
    def private_bytes(_rank):
        """Memory of this process alone. The object store is shared memory, and does not count."""
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def cut_and_measure(rank, *samples):
        part = rank.cut(*samples)
        return private_bytes(rank), part

    ray, tokens = example.ray, 32_768
    ids = (np.arange(tokens - 1)[:, None, None] + np.arange(24)[:, None] + np.arange(8)) % 32
    sample = Sample(np.arange(tokens), RoutedExperts.from_numpy(ids))
    references = [ray.put(sample) for _ in range(8)]
    rank = example.TrainerRank.remote(1, [3, 4])
    ray.get(rank.cut.remote(sample[:8]))

    before = ray.get(rank.__ray_call__.remote(private_bytes))
    after, part = ray.get(rank.__ray_call__.remote(cut_and_measure, *references))
    assert part.ids.nbytes / 2 < after - before < len(references) * sample.routing.nbytes / 4
    assert np.array_equal(part.ids[0], np.tile(ids[tokens // 4 : 3 * tokens // 4, 3], (8, 1)))


def test_the_rows_that_ray_data_reads_become_samples(example, routing, tmp_path):
    samples = [
        Sample(range(4_005), routing),
        Sample([7, 8, 9], None),
        Sample([1, 2], RoutedExperts.from_numpy([[[3, 0]]], dtype="uint8")),
        Sample([4], RoutedExperts.from_numpy(np.zeros((0, 2, 2), np.int16))),
    ]
    save(tmp_path / "samples.parquet", samples)
    rows = example.ray.data.read_parquet(str(tmp_path / "samples.parquet")).materialize()
    assert Counter(map(Sample.from_row, rows.iter_rows())) == Counter(samples)
    lengths = rows.map(lambda row: {"tokens": len(Sample.from_row(row))})
    assert sorted(row["tokens"] for row in lengths.iter_rows()) == [1, 2, 3, 4_005]


def test_the_example_runs_as_a_script(example):
    command = [sys.executable, example.__file__, REPLIES / "vllm_granite_chat.json"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "context rank 0, layers 0 to 11: ids (12, 16, 8), 14 real rows" in lines
    assert "context rank 1, layers 12 to 23: ids (12, 16, 8), 16 real rows" in lines
