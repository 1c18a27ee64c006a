"""Saved samples: their size, the time to write and read them, and the memory that takes."""

import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bench_memory import resident_bytes
from routed_experts import RoutedExperts, Sample, load, save

DATA = Path(__file__).parents[1] / "tests" / "data" / "routing"
IDS, TOKEN_IDS = np.load(DATA / "granite.npy").astype(np.int16), np.load(DATA / "granite_token_ids.npy")
COUNT = 16


def granite_samples(count, tokens):
    """Granite's routing with its experts renumbered for each stretch, so that zstd finds no repeats to remove."""
    random = np.random.default_rng(0)
    for _ in range(count):
        stretches = [random.permutation(32).astype(np.int16)[IDS] for _ in range(-(-tokens // len(IDS)))]
        yield Sample(np.resize(TOKEN_IDS, tokens), RoutedExperts.from_numpy(np.concatenate(stretches)[:tokens]))


def save_npz(path, samples):
    arrays = {f"ids{index}": np.asarray(sample.routing).astype(np.uint8) for index, sample in enumerate(samples)}
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays, **{f"tokens{i}": sample.token_ids for i, sample in enumerate(samples)})


def load_npz(path):
    with np.load(path) as file:
        return [(file[f"tokens{i}"], file[f"ids{i}"].astype(np.int16)) for i in range(len(file) // 2)]


def save_lists(path, samples):
    """Parquet as one would write it by hand: a list of uint8 for each sample."""
    ids = [np.asarray(sample.routing).astype(np.uint8).reshape(-1) for sample in samples]
    pq.write_table(pa.table({"tokens": [sample.token_ids for sample in samples], "ids": ids}), path, compression="zstd")


def load_lists(path):
    table = pq.read_table(path)
    return [
        (tokens.values.to_numpy(), ids.values.to_numpy().astype(np.int16).reshape(-1, 24, 8))
        for tokens, ids in zip(table["tokens"], table["ids"], strict=True)
    ]


def save_pickle(path, samples):
    with path.open("wb") as file:
        pickle.dump([(sample.token_ids, np.asarray(sample.routing)) for sample in samples], file, protocol=5)


FORMATS = {
    "ours": (save, lambda path: [(sample.token_ids, sample.routing) for sample in load(path)]),
    "Parquet lists": (save_lists, load_lists),
    "npz": (save_npz, load_npz),
    "int16 pickle": (save_pickle, lambda path: pickle.loads(path.read_bytes())),
}


def holds(pairs, samples):
    return all(
        np.array_equal(tokens, sample.token_ids) and np.array_equal(ids, sample.routing)
        for (tokens, ids), sample in zip(pairs, samples, strict=True)
    )


def test_file_bytes_per_token(report, tmp_path):
    samples = [Sample(TOKEN_IDS, RoutedExperts.from_numpy(IDS))]
    for name, (write, read) in FORMATS.items():
        write(tmp_path / name, samples)
        assert holds(read(tmp_path / name), samples)
    report("  ".join(f"{name} {(tmp_path / name).stat().st_size / len(IDS):.1f}" for name in FORMATS))


@pytest.mark.parametrize("direction", ["save", "load"])
def test_file_speed(race, tmp_path, direction):
    samples = list(granite_samples(COUNT, len(IDS)))

    def contender(name):
        (write, read), path = FORMATS[name], tmp_path / name
        write(path, samples)
        return (lambda: read(path)) if direction == "load" else (lambda: write(path, samples) or path)

    def is_right(result):
        return holds(result if direction == "load" else FORMATS[result.name][1](result), samples)

    contenders = {name: contender(name) for name in FORMATS}
    race(contenders.pop("ours"), contenders, is_right=is_right, nbytes=COUNT * IDS.nbytes, rounds=5)


def peak_bytes(direction, path, count):
    if direction == "save":
        [first] = granite_samples(1, 8192)
        save(path, (Sample(first.token_ids, first.routing.copy()) for _ in range(count)))
    else:
        assert sum(len(sample.routing) for sample in load(path)) == count * 8192
    return resident_bytes("VmHWM")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("count", [100, 1000])
def test_file_peak_memory(report, tmp_path, count):
    peaks = {}
    for direction in ("save", "load"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            peaks[direction] = process.submit(peak_bytes, direction, tmp_path / "file", count).result()
    (tmp_path / "file").unlink()
    shown = "  ".join(f"{direction} {peak / 1e6:.0f} MB" for direction, peak in peaks.items())
    report(f"whole process: {shown}, for {count * 8192 * 384 / 1e6:.0f} MB of routing")
