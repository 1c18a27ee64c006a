import datasets
import pytest
from saved_samples import FIXTURE, SAMPLES

from routed_experts import Sample, load, save


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    assert datasets.config.HF_HUB_OFFLINE, "run these tests with run.sh"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def dataset(*paths, **options):
    return datasets.load_dataset("parquet", data_files=list(map(str, paths)), split="train", **options)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("form", [None, "numpy", "arrow"])
def test_rows_become_samples(form, streaming):
    assert [Sample.from_row(row) for row in dataset(FIXTURE, streaming=streaming).with_format(form)] == SAMPLES


def test_files_of_different_content_join(tmp_path):
    without_routing = [sample for sample in SAMPLES if sample.routing is None]
    save(tmp_path / "a.parquet", without_routing)
    save(tmp_path / "b.parquet", SAMPLES)
    rows = dataset(tmp_path / "a.parquet", tmp_path / "b.parquet")
    assert [Sample.from_row(row) for row in rows] == without_routing + SAMPLES


def test_a_file_that_datasets_rewrote_loads(tmp_path):
    rows = dataset(FIXTURE).map(lambda row: {"length": len(row["token_ids"])}).filter(lambda row: row["length"] > 2)
    rows.to_parquet(tmp_path / "long.parquet")
    assert list(load(tmp_path / "long.parquet")) == [sample for sample in SAMPLES if len(sample) > 2]
