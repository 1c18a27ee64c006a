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
from routed_experts import RoutedExperts, Sample, load, save, share_prefixes

DATA = Path(__file__).parents[1] / "tests" / "data" / "routing"
IDS, TOKEN_IDS = np.load(DATA / "granite.npy").astype(np.int16), np.load(DATA / "granite_token_ids.npy")
COUNT = 16
PROMPT, COMPLETION = 8192, 512


def granite_samples(count, tokens):
    """Granite's routing with its experts renumbered for each stretch, so that zstd finds no repeats to remove."""
    random = np.random.default_rng(0)
    for _ in range(count):
        stretches = [random.permutation(32).astype(np.int16)[IDS] for _ in range(-(-tokens // len(IDS)))]
        yield Sample(np.resize(TOKEN_IDS, tokens), RoutedExperts.from_numpy(np.concatenate(stretches)[:tokens]))


def granite_group(seed, copies_of_layers=1):
    """16 samples of one prompt, with masks and logprobs. Each stretch of rows has its experts renumbered, as above."""
    random = np.random.default_rng(seed)

    def rows(tokens):
        stretches = [
            np.hstack([random.permutation(32).astype(np.int16)[IDS] for _ in range(copies_of_layers)])
            for _ in range(-(-tokens // len(IDS)))
        ]
        return np.concatenate(stretches)[:tokens]

    prompt_ids, prompt_rows = random.choice(TOKEN_IDS, PROMPT), rows(PROMPT)
    generated = np.arange(PROMPT + COMPLETION) >= PROMPT
    for _ in range(COUNT):
        yield Sample(
            np.concatenate([prompt_ids, random.choice(TOKEN_IDS, COMPLETION)]),
            np.concatenate([prompt_rows, rows(COMPLETION)]),
            generated=generated,
            logprobs=-random.exponential(size=len(generated)) * generated,
            extra={"group": seed, "reward": random.random()},
        )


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


@pytest.mark.parametrize("layers", [24, 48])
def test_file_bytes_of_groups(report, tmp_path, layers):
    """The distinct rows are saved as the first sample of each group, and the completions of the others."""
    groups = [list(granite_group(seed, layers // 24)) for seed in range(2)]
    completions = [
        Sample(sample.token_ids[PROMPT:], np.asarray(sample.routing)[PROMPT:], logprobs=sample.logprobs[PROMPT:])
        for group in groups
        for sample in group[1:]
    ]
    ways = {
        "distinct rows": [group[0] for group in groups] + completions,
        "groups": [sample for group in groups for sample in group],
        "shared in memory": [sample for group in groups for sample in share_prefixes(group)],
        "interleaved": [sample for pair in zip(*groups, strict=True) for sample in pair],
    }
    sizes = {}
    for name, samples in ways.items():
        save(tmp_path / name, samples)
        assert list(load(tmp_path / name)) == samples
        sizes[name] = (tmp_path / name).stat().st_size
    distinct, tokens = sizes.pop("distinct rows"), len(groups) * COUNT * (PROMPT + COMPLETION)
    report(
        "  ".join(
            f"{name} {size / distinct:.2f}x distinct, {size / tokens:.1f} B/token" for name, size in sizes.items()
        )
    )


def test_file_speed_of_tiny_samples(race, tmp_path):
    samples = [Sample(TOKEN_IDS[n % 2000 :][:8], IDS[n % 2000 :][:7, :2, :2]) for n in range(10_000)]

    def contender(name):
        return lambda: FORMATS[name][0](tmp_path / name, samples) or tmp_path / name

    def is_right(path):
        count = pq.read_metadata(path).num_rows
        return count == len(samples) and (path.name != "ours" or list(load(path)) == samples)

    rivals = {"Parquet lists": contender("Parquet lists")}
    race(contender("ours"), rivals, is_right=is_right, nbytes=len(samples) * samples[0].routing.nbytes, rounds=5)


def test_file_speed_with_a_late_key(race, tmp_path):
    """An iterator whose last sample needs another column has its file written twice. A list does not."""
    *samples, last = granite_samples(4 * COUNT, len(IDS))
    samples.append(last.with_extra(reward=1.0))

    def contender(given_as):
        return lambda: save(tmp_path / "file", given_as(samples))

    def is_right(_):
        return list(load(tmp_path / "file")) == samples

    race(contender(list), {"iterator": contender(iter)}, is_right=is_right, nbytes=len(samples) * IDS.nbytes, rounds=5)


def memory_workload(kind, count):
    if kind == "groups":
        return (sample for seed in range(count // COUNT) for sample in granite_group(seed, 2))
    [first] = granite_samples(1, 8192)
    ids = np.asarray(first.routing)
    return (Sample(first.token_ids, np.roll(ids, shift, axis=0)) for shift in range(count))


def added_peak_bytes(direction, path, kind, count):
    """Above a process that has already used pyarrow, and that makes the same samples but drops them."""
    save(path.with_name("warm"), [Sample([1], None)])
    assert len(list(load(path.with_name("warm")))) == 1
    if direction == "save":
        assert sum(1 for _ in memory_workload(kind, COUNT)) == COUNT
    before = resident_bytes("VmHWM")
    if direction == "save":
        save(path, memory_workload(kind, count))
    else:
        assert sum(1 for _ in load(path)) == count
    return resident_bytes("VmHWM") - before, before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("kind", "count"), [("unrelated", 100), ("unrelated", 1000), ("groups", 32), ("groups", 320)])
def test_file_peak_memory(report, tmp_path, kind, count):
    shown = []
    for direction in ("save", "load"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            added, before = process.submit(added_peak_bytes, direction, tmp_path / "file", kind, count).result()
        shown.append(f"{direction} adds {added / 1e6:.0f} MB to {before / 1e6:.0f}")
    (tmp_path / "file").unlink()
    report("  ".join(shown))
