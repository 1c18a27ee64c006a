import random

import datasets
import duckdb
import fsspec
import numpy as np
import pandas
import polars
import pytest
import torch
from random_json import assert_equal, random_extras
from saved_samples import FIXTURE, SAMPLES, SAMPLES_OF_VERSION_2, described

from routed_experts import Sample, load, save
from samples import assert_same_samples


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    assert datasets.config.HF_HUB_OFFLINE, "run these tests with run.sh"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def dataset(*paths, **options):
    return datasets.load_dataset("parquet", data_files=list(map(str, paths)), split="train", **options)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("form", [None, "numpy", "torch", "arrow"])
def test_rows_become_samples(form, streaming):
    rows = dataset(FIXTURE, streaming=streaming).with_format(form)
    assert_same_samples(map(Sample.from_row, rows), SAMPLES)


def database():
    # DuckDB would otherwise download an extension that a query needs.
    return duckdb.connect(config={"autoinstall_known_extensions": False})


def duckdb_rows(path):
    result = database().execute("select * from read_parquet(?)", [str(path)])
    return [dict(zip([column[0] for column in result.description], row, strict=True)) for row in result.fetchall()]


ROWS_OF = {
    "pandas": lambda path: pandas.read_parquet(path).to_dict("records"),
    "polars": lambda path: polars.read_parquet(path).iter_rows(named=True),
    "duckdb": duckdb_rows,
    "datasets": dataset,
}


@pytest.mark.parametrize("library", ROWS_OF)
def test_a_group_and_a_reward_that_turns_float_late(tmp_path, library):
    ids = np.random.default_rng(0).integers(0, 128, (17, 4096, 24, 8), np.uint8)
    group = [Sample(np.arange(4608), np.concatenate([ids[16], ids[n, :512]]), extra={"reward": 1}) for n in range(16)]
    small = Sample([1], None, extra={"reward": 0})
    samples = [*[small] * 1000, *group, group[0][:0], SAMPLES[0].with_extra(reward=0.5)]
    save(tmp_path / "out.parquet", iter(samples))
    rows = list(ROWS_OF[library](tmp_path / "out.parquet"))
    assert ({type(row["reward"]) for row in rows}, sum(row["reward"] for row in rows)) == ({float}, 17.5)
    assert_same_samples(map(Sample.from_row, rows), samples)


@pytest.mark.parametrize("library", ROWS_OF)
@pytest.mark.parametrize("seed", range(20))
def test_from_row_gives_random_json_back(tmp_path, library, seed):
    extras = random_extras(random.Random(seed))
    save(tmp_path / "out.parquet", (Sample([1], None, extra=extra) for extra in extras))
    assert_equal([dict(Sample.from_row(row).extra) for row in ROWS_OF[library](tmp_path / "out.parquet")], extras)


@pytest.mark.parametrize("library", ROWS_OF)
def test_the_deepest_columns_can_be_read(tmp_path, library):
    lists = dicts = 1
    for _ in range(16):
        lists, dicts = [lists], {"a": dicts}
    extra = {"lists": lists, "dicts": dicts, "half": np.array([0.1], np.float16)}
    save(tmp_path / "out.parquet", [sample := Sample([1], None, extra=extra)])
    [row] = ROWS_OF[library](tmp_path / "out.parquet")
    assert (row.keys() >= extra.keys(), described([Sample.from_row(row)])) == (True, described([sample]))


def test_duckdb_queries_the_json_and_shuffles_a_file(tmp_path):
    rows = database().read_parquet(str(FIXTURE))
    assert rows.select("extra_json->>'$.messages[0].content'").fetchall()[0] == ("é?",)
    rows.order("id desc nulls last").write_parquet(str(tmp_path / "out.parquet"))
    wanted = sorted(SAMPLES, key=lambda sample: sample.extra.get("id", ""), reverse=True)
    assert described(load(tmp_path / "out.parquet")) == described(wanted)


def test_files_of_different_content_join(tmp_path):
    without_routing = [sample for sample in SAMPLES_OF_VERSION_2 if sample.routing is None]
    save(tmp_path / "a.parquet", without_routing)
    save(tmp_path / "b.parquet", SAMPLES_OF_VERSION_2)
    rows = dataset(tmp_path / "a.parquet", tmp_path / "b.parquet")
    assert [Sample.from_row(row) for row in rows] == without_routing + SAMPLES


def test_a_file_that_datasets_rewrote_loads(tmp_path):
    rows = dataset(FIXTURE).map(lambda row: {"length": len(row["token_ids"])}).filter(lambda row: row["length"] > 2)
    rows.to_parquet(tmp_path / "long.parquet")
    wanted = [sample.with_extra(length=len(sample)) for sample in SAMPLES if len(sample) > 2]
    assert described(load(tmp_path / "long.parquet")) == described(wanted)


def test_a_reward_that_is_a_tensor_goes_through_fsspec(tmp_path):
    with fsspec.open(tmp_path / "out", "wb") as file:
        save(file, [SAMPLES[0].with_extra(reward=torch.tensor([0.5, 1.0])[0])])
    with fsspec.open(tmp_path / "out", "rb") as file:
        assert described(load(file)) == described([SAMPLES[0].with_extra(reward=0.5)])


def test_polars_reads_and_rewrites_a_file(tmp_path):
    frame = polars.read_parquet(FIXTURE)
    assert frame["logprobs"].dtype == polars.List(polars.Float32)
    assert frame["generated"].list.sum()[0] == SAMPLES[0].generated.sum()
    assert described(map(Sample.from_row, frame.iter_rows(named=True))) == described(SAMPLES)
    frame.with_columns(step=7).write_parquet(tmp_path / "stepped.parquet")
    wanted = [sample.with_extra(step=7) for sample in SAMPLES]
    assert described(load(tmp_path / "stepped.parquet")) == described(wanted)
