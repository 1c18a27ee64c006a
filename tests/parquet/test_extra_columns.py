"""No value of `extra` is dropped or changed on its way through a file."""

import io
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import IntEnum

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_samples import BARE_SAMPLES, FIXTURE, SAMPLES, VERSION_1, described

from routed_experts import RoutingError, Sample, load, save

SMALL = Sample([1, 2], None)
FILLS_A_ROW_GROUP = Sample(np.zeros(2_200_000, np.int32), None)


def saved_and_loaded(samples):
    save(file := io.BytesIO(), samples)
    return list(load(file))


def with_values(values):
    return [SMALL, *(SMALL.with_extra(key=value) for value in values)]


@pytest.mark.parametrize(
    "values",
    [
        [0, -(2**63), 2**53 + 1],
        [1, 2**64 - 1],
        [1.0, float("nan"), float("-inf"), -0.0, 0.1],
        [True, False],
        ["", "007", "NaN", "回\0"],
        [b"", b"\xff\0"],
        [[], [1, None], [2**60]],
        [{"a": [0.5], "b": None}, {"a": [], "b": "x"}],
        [np.array([0.1, np.nan], np.float32), np.zeros(0, np.float32)],
        [np.array([True, False])],
        [date(2026, 1, 2)],
        [datetime(2026, 1, 2, 3, 4, 5, 6)],
        [Decimal("1.25")],
    ],
    ids=repr,
)
@pytest.mark.parametrize("given_as", [list, iter])
def test_values_come_back_with_their_types(values, given_as):
    samples = with_values(values)
    assert described(saved_and_loaded(given_as(samples))) == described(samples)


def test_a_scalar_of_numpy_comes_back_as_pythons():
    saved = [
        SMALL.with_extra(a=np.float32(0.5), b=np.array(3, np.uint8), c=np.True_),
        SMALL.with_extra(a=0.1, b=-1, c=False),
    ]
    wanted = [SMALL.with_extra(a=0.5, b=3, c=True), saved[1]]
    assert described(saved_and_loaded(saved)) == described(wanted)


@pytest.mark.parametrize(
    "values",
    [
        *([None], [1.0, None], [1, 0.5], [0.5, 1], [True, 1], [1.0, True], ["a", b"a"], ["a", ["a"]], [[1, 0.5]]),
        *([2**64], [-1, 2**63], ["\ud800"], [(1, 2)], [{1}], [object()], [1j], [IntEnum("Kind", "A").A]),
        *([{}], [{1: 2}], [{"a": 1}, {"b": 1}], [np.zeros((2, 2))], [np.zeros(2), [0.0]], [[0.0], np.zeros(2)]),
        [np.zeros(1, np.float32), np.zeros(1)],
        [datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)],
    ],
    ids=lambda values: re.sub(r" at 0x\w+", "", ascii(values)),
)
def test_what_would_not_come_back_is_refused_by_its_key(tmp_path, values):
    with pytest.raises(RoutingError, match=r"extra\['key'\]") as caught:
        save(tmp_path / "out", with_values(values))
    assert (caught.value.field, list(tmp_path.iterdir())) == ("key", [])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.fixed_dictionaries({"a": inner}), max_leaves=3
)


@settings(max_examples=150)
@given(st.lists(VALUES, min_size=1, max_size=2))
def test_any_value_is_kept_or_refused(values):
    samples = with_values(values)
    try:
        outcome = described(saved_and_loaded(samples))
    except RoutingError as error:
        outcome = error.field
    assert outcome in ("key", described(samples))


@pytest.mark.parametrize("key", ["token_ids", "logprobs", "generated", "checksum", "__index_level_0__"])
def test_a_key_that_is_one_of_our_columns_is_refused(key):
    with pytest.raises(RoutingError, match=f"'{key}'.* another key"):
        saved_and_loaded([SMALL.with_extra(**{key: 1})])


def test_a_key_may_have_any_other_name():
    samples = [SMALL.with_extra(**dict.fromkeys(["", "a", "a.b", "routing.x", "Index", "self", "报酬 1"], 1))]
    assert described(saved_and_loaded(samples)) == described(samples)


def test_a_list_keeps_a_late_key_and_a_late_type():
    samples = [FILLS_A_ROW_GROUP.with_extra(tags=[]), SMALL.with_extra(tags=["a"], late=1)]
    assert described(saved_and_loaded(samples)) == described(samples)


@pytest.mark.parametrize("late", [{"other": 1}, {"reward": 1}, {"reward": None}, {"group": 1.0}, {"group": "1"}])
def test_an_iterator_refuses_what_comes_too_late_for_its_columns(late):
    first = FILLS_A_ROW_GROUP.with_extra(reward=0.5, group=1)
    with pytest.raises(RoutingError, match=f"'{next(iter(late))}'"):
        saved_and_loaded(iter([first, SMALL.with_extra(**late)]))


@pytest.mark.parametrize("index", [None, "name"])
def test_what_pandas_added_is_kept_through_load_and_save_but_not_its_index(tmp_path, index):
    path, kept = tmp_path / "samples.parquet", [0, 1, 4]
    frame = pd.read_parquet(FIXTURE).iloc[kept].assign(score=[1.5, None, 0], kind=pd.Categorical(["a", "b", "a"]))
    (frame.assign(name=["x", "y", "z"]).set_index(index) if index else frame).to_parquet(path)
    save(path, load(path))
    added = [{"score": 1.5, "kind": "a"}, {"kind": "b"}, {"score": 0.0, "kind": "a"}]
    assert described(load(path)) == described(SAMPLES[n].with_extra(**new) for n, new in zip(kept, added, strict=True))


@pytest.mark.parametrize("name", ["logprobs", "generated", "extra_nan_keys", "routing.x"])
@pytest.mark.parametrize("value", ["text", [0.5]])
def test_in_version_1_a_column_of_any_name_is_the_users(name, value):
    table = pq.read_table(VERSION_1).append_column(name, [[value] * len(BARE_SAMPLES)])
    pq.write_table(table, file := io.BytesIO())
    wanted = described(sample.with_extra(**{name: value}) for sample in BARE_SAMPLES)
    assert described(load(file)) == described(map(Sample.from_row, table.to_pylist())) == wanted


def test_a_column_that_python_cannot_hold_does_not_keep_a_file_shut():
    far_future = pa.array([2**31 - 1] * len(BARE_SAMPLES), pa.date32())
    pq.write_table(pq.read_table(VERSION_1).append_column("day", far_future), file := io.BytesIO())
    assert [sample.extra["day"] for sample in load(file)] == list(far_future)


def test_files_of_both_versions_can_be_joined():
    pd.concat([pd.read_parquet(VERSION_1), pd.read_parquet(FIXTURE)]).drop(columns="group").to_parquet(
        file := io.BytesIO()
    )
    loaded = list(load(file))
    assert described(loaded[:10]) == described(BARE_SAMPLES)
    assert described(each.with_extra(group=n // 2) for n, each in enumerate(loaded[10:])) == described(SAMPLES)
