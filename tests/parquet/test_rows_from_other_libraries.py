import zlib

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from saved_samples import FIXTURE, SAMPLES, SAMPLES_OF_VERSION_2, VERSION_2, described

from routed_experts import AlignmentError, FormatError, InvalidRoutingError, RoutingError, Sample
from samples import assert_same_samples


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
    assert described(map(Sample.from_row, rows_of(pq.read_table(FIXTURE)))) == described(SAMPLES)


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
    assert_same_samples(map(Sample.from_row, rows_of(frame)), SAMPLES)
    frame = pd.read_parquet(VERSION_2, **({"dtype_backend": backend} if backend else {}))
    assert described(map(Sample.from_row, rows_of(frame))) == described(SAMPLES_OF_VERSION_2)


def test_the_mask_the_logprobs_and_the_checksum_are_as_the_docs_say():
    row, saved = pd.read_parquet(FIXTURE).iloc[0], SAMPLES[0]
    np.testing.assert_array_equal(row["generated"], saved.generated, strict=True)
    np.testing.assert_array_equal(row["logprobs"], saved.logprobs, strict=True)
    parts = [saved.token_ids, np.array([12, 24, 8, 0, 1], "<i8"), row["routing"], saved.generated, saved.logprobs]
    assert row["checksum"] == zlib.crc32(b"".join(parts))


@pytest.mark.parametrize("wrap", [bytes, np.bytes_])
def test_zeros_that_numpy_stripped_are_put_back_if_the_checksum_agrees(wrap):
    row = pq.read_table(FIXTURE).to_pylist()[0]
    stripped = row["routing"].rstrip(b"\0")
    assert Sample.from_row(row | {"routing": wrap(stripped)}) == SAMPLES[0]
    for change in ({"routing": wrap(stripped[:-1])}, {"routing": wrap(stripped), "checksum": None}):
        with pytest.raises(FormatError, match="expected 2304 bytes"):
            Sample.from_row(row | change)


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
        ({"format_version": 4}, FormatError, "upgrade"),
        ({"generated": [True]}, AlignmentError, "generated"),
        ({"logprobs": "-1"}, FormatError, "logprobs"),
        ({"format_version": 2, "extra_nan_keys": 1}, FormatError, "extra_nan_keys"),
        *(({"extra_hints": text}, FormatError, "extra_hints") for text in (1, "", "[]")),
        *(({"extra_json": text}, FormatError, "extra_json") for text in ("{", "[" * 9999, '{"$dict": [[1, 2]]}')),
        ({"extra_json": '{"a": {"$array": ["O", [1], "AAAAAAAAAAA="]}}'}, FormatError, "numbers"),
        ({"extra_json": '{"a": {"$array": ["u1", [1099511627776], ""]}}'}, FormatError, "extra_json"),
        ({"extra_json": '{"a": {"$decimal": "x"}}'}, FormatError, "extra_json"),
    ],
)
def test_a_row_is_checked_like_any_other_input(row, change, error, message):
    with pytest.raises(error, match=message):
        Sample.from_row(row | change)


@pytest.mark.parametrize(
    "change",
    [
        *({"token_ids": [1, 2, 3]}, {"routing": b"\1\2\3\4"}, {"routing_start": 1}, {"routing_shape": [2, 2, 1]}),
        *({"generated": [True] * 3}, {"generated": None}, {"logprobs": [0, -1, -1]}, {"logprobs": None}),
    ],
)
def test_an_edit_that_counts_cannot_show_needs_the_checksum_dropped(row, change):
    with pytest.raises(FormatError, match="checksum"):
        Sample.from_row(row | change)
    del row["checksum"]
    assert described([Sample.from_row(row | change)]) != described([SAMPLES[4]])


def test_what_is_not_a_row(row):
    with pytest.raises(FormatError, match="without token_ids"):
        Sample.from_row({name: value for name, value in row.items() if name != "token_ids"})
    with pytest.raises(TypeError, match="list"):
        Sample.from_row([row])
    table = pq.read_table(FIXTURE)
    for several in (table, table.to_pydict(), table.to_pandas()):
        with pytest.raises(FormatError, match=r"one row|format_version"):
            Sample.from_row(several)
