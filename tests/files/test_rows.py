import pandas as pd
import pyarrow.parquet as pq
import pytest
from saved_samples import FIXTURE, SAMPLES

from routed_experts import AlignmentError, FormatError, InvalidRoutingError, RoutingError, Sample, load


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda table: table.to_pylist(),
        lambda table: table.to_struct_array(),
        lambda table: [table.slice(index, 1) for index in range(len(table))],
    ],
    ids=["dicts", "scalars", "slices"],
)
def test_rows_from_pyarrow(rows_of):
    assert [Sample.from_row(row) for row in rows_of(pq.read_table(FIXTURE))] == SAMPLES


@pytest.mark.parametrize("backend", [None, "numpy_nullable", "pyarrow"])
@pytest.mark.parametrize(
    "rows_of",
    [
        lambda frame: [row for _, row in frame.iterrows()],
        lambda frame: [frame.iloc[index] for index in range(len(frame))],
        lambda frame: frame.itertuples(),
        lambda frame: frame.to_dict("records"),
    ],
    ids=["iterrows", "iloc", "itertuples", "records"],
)
def test_rows_from_pandas(rows_of, backend):
    frame = pd.read_parquet(FIXTURE, **({"dtype_backend": backend} if backend else {}))
    assert [Sample.from_row(row) for row in rows_of(frame)] == SAMPLES


def test_a_file_that_pandas_extended_and_filtered_loads(tmp_path):
    frame = pd.read_parquet(FIXTURE).assign(reward=range(len(SAMPLES)))
    frame[frame.reward % 2 == 0].to_parquet(tmp_path / "kept.parquet")
    assert list(load(tmp_path / "kept.parquet")) == SAMPLES[::2]


@pytest.fixture
def row():
    """int8 [2, 1, 2], for three tokens."""
    return pq.read_table(FIXTURE).to_pylist()[4]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"token_ids": [1]}, AlignmentError, "tokens"),
        ({"token_ids": [1, None, 3]}, FormatError, "token_ids"),
        ({"token_ids": None}, FormatError, "token_ids"),
        ({"routing_start": 2}, AlignmentError, "tokens"),
        ({"routing_start": 0.5}, FormatError, "routing_start"),
        ({"routing_start": None}, FormatError, "routing_start"),
        ({"routing_padding": 1}, AlignmentError, "filler"),
        ({"routing": b"\xfe\x00\x01\x02"}, InvalidRoutingError, "-2"),
        ({"routing": b"\x00"}, FormatError, "expected 4 bytes"),
        ({"routing": "AAAA"}, FormatError, "expected bytes"),
        ({"routing": None}, FormatError, "expected bytes"),
        ({"routing_dtype": "uint8"}, InvalidRoutingError, "-1"),
        ({"routing_dtype": None}, FormatError, "routing_dtype"),
        ({"routing_dtype": "float32"}, FormatError, "float32"),
        ({"routing_stored_as": "object"}, FormatError, "routing_stored_as"),
        ({"routing_shape": [4, 1]}, FormatError, "routing_shape"),
        ({"routing_shape": [-2, -1, 2]}, FormatError, "routing_shape"),
        ({"routing_shape": [0, 2**62, 2**62], "routing": b""}, RoutingError, "too large"),
        ({"format_version": 2}, FormatError, "upgrade"),
    ],
)
def test_a_row_is_checked_like_any_other_input(row, change, error, message):
    with pytest.raises(error, match=message):
        Sample.from_row(row | change)


@pytest.mark.parametrize(
    "change", [{"token_ids": [1, 2, 3]}, {"routing": b"\1\2\3\4"}, {"routing_start": 1}, {"routing_shape": [2, 2, 1]}]
)
def test_an_edit_that_counts_cannot_show_needs_the_checksum_dropped(row, change):
    with pytest.raises(FormatError, match="checksum"):
        Sample.from_row(row | change)
    del row["checksum"]
    assert Sample.from_row(row | change) != SAMPLES[4]


def test_what_is_not_a_row(row):
    with pytest.raises(FormatError, match="without token_ids"):
        Sample.from_row({name: value for name, value in row.items() if name != "token_ids"})
    with pytest.raises(TypeError, match="list"):
        Sample.from_row([row])
    table = pq.read_table(FIXTURE)
    for several in (table, table.to_pydict(), table.to_pandas()):
        with pytest.raises(FormatError, match=r"one row|format_version"):
            Sample.from_row(several)
