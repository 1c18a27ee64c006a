import datasets
import fsspec
import polars
import pytest
import torch
from saved_samples import FIXTURE, SAMPLES, described

from routed_experts import Sample, load, save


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
    assert described(map(Sample.from_row, rows)) == described(SAMPLES)


def test_files_of_different_content_join(tmp_path):
    without_routing = [sample for sample in SAMPLES if sample.routing is None]
    save(tmp_path / "a.parquet", without_routing)
    save(tmp_path / "b.parquet", SAMPLES)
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
