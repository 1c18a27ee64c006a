"""No value of `extra` is dropped or changed on its way through a file."""

import io
import json
import random
from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import IntEnum, StrEnum
from types import MappingProxyType
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from random_json import assert_equal, random_extras
from saved_samples import (
    BARE_SAMPLES,
    FIXTURE,
    MESSAGES,
    SAMPLES,
    SAMPLES_OF_VERSION_2,
    VERSION_1,
    VERSION_2,
    described,
    saved_and_loaded,
)

from routed_experts import RoutingError, Sample, load, save
from routed_experts._parquet import draft
from samples import assert_same_samples

SMALL = Sample([1, 2], None)
FILLS_A_ROW_GROUP = Sample(np.zeros(1_000_000, np.int32), None)


@pytest.fixture(params=["list", "iterator", "iterator, a row group for each sample"])
def given_as(request, monkeypatch):
    if "row group" in request.param:
        monkeypatch.setattr(draft, "_ROW_GROUP_BYTES", 1)
    return list if request.param == "list" else iter


def with_values(values):
    return [SMALL, *(SMALL.with_extra(key=value) for value in values)]


def table_of(samples):
    save(file := io.BytesIO(), samples)
    return pq.read_table(file)


def tree(levels, wrap):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


PLAIN = [
    [0, -(2**63), 2**53 + 1, None],
    [1, 2**64 - 1],
    [1.0, float("nan"), float("-inf"), -0.0, None, 0.1],
    [None, True, False],
    ["", "007", "NaN", "回\0"],
    [b"", b"\xff\0"],
    [[], [1], [2**60]],
    [[], [None], ["a", None]],
    [{"a": [0.5], "b": None}, {"a": [], "b": "x"}],
    [np.array([0.1, np.nan], np.float32), np.zeros(0, np.float32), None],
    [np.array([True, False])],
    [np.array([1, 2**64 - 1], np.uint64)],
    [np.array([0.1], np.float16)],
    [date(2026, 1, 2)],
    [datetime(2026, 1, 2, 3, 4, 5, 6)],
    [time(1, 2, 3, 4)],
    [timedelta(-1, 2, 3)],
    [Decimal("1.25"), Decimal("100.50")],
]
FIT_NO_ONE_COLUMN = [
    *([None], [{}], [{}, {"a": 1}], [[{}]], [{"a": 1}, {"b": 1}], [MESSAGES[:1], MESSAGES], [[1, None], []]),
    *([True, 1], [1, True], [1.5, False], [1, "1"], ["a", b"a"], ["a", ["a"]], [[1, "a"]], [float("nan"), "NaN"]),
    *([2**53 + 1, 0.5], [0.5, 2**53 + 1], [2**64], [-1, 2**63], [{"id": 2**62 + 1}], [[2**62 + 1, 0.5]]),
    *(["a", "\ud800"], ["\ud83d\ude00", "\U0001f600"], [{"\udc00": 1}], [{"a\0b": 1}]),
    *([(1, 2), ()], [{1: 2, (1, "a"): None}], [{"$date": "today"}, 1], [{"$dict": [[1, 2]]}, 1], [{"$ref": 1}, 1]),
    *([np.ones((2, 0))], [np.eye(2).T], [np.zeros(2), [0.0]], [np.zeros(1, "f4"), np.zeros(1)], [np.ones(2, ">i2")]),
    *([{"a": np.arange(2)}], [UUID(int=5)], [Decimal("NaN")], [Decimal("1e90")], [timedelta.max]),
    *([datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)], [time(1, tzinfo=UTC)], [date.max, "never"]),
]


@pytest.mark.parametrize("values", PLAIN + FIT_NO_ONE_COLUMN, ids=ascii)
def test_values_come_back_with_their_types(values, given_as):
    samples = with_values(values)
    table = table_of(given_as(samples))
    assert ("key" in table.column_names) == any(values is each for each in PLAIN)
    assert described(saved_and_loaded(given_as(samples))) == described(samples)
    assert described(map(Sample.from_row, table.to_pylist())) == described(samples)
    for text in [*table["extra_json"].drop_null(), *table["extra_hints"].drop_null()]:
        json.loads(text.as_py(), parse_constant=pytest.fail)


@pytest.mark.parametrize("values", [[1, 0.5], [0.5, 1], [0, None, -(2**53), float("inf")], [[1, 0.5], [2]]], ids=str)
def test_whole_numbers_beside_floats_make_a_column_of_floats(values, given_as):
    column = table_of(given_as(with_values(values)))["key"]
    assert (column.type in (pa.float64(), pa.list_(pa.float64())), column.to_pylist()) == (True, [None, *values])


@pytest.mark.parametrize("seed", range(25))
def test_random_json_comes_back_equal_and_from_row_agrees(seed, given_as):
    extras = random_extras(random.Random(seed))
    save(file := io.BytesIO(), given_as([SMALL.with_extra(**extra) for extra in extras]))
    frames = pd.read_parquet(file), pd.read_parquet(file, dtype_backend="pyarrow")
    for samples in (load(file), *(map(Sample.from_row, frame.to_dict("records")) for frame in frames)):
        assert_equal([dict(sample.extra) for sample in samples], extras)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"child": inner}], ids=["lists", "dicts"])
@pytest.mark.parametrize("levels", [16, 17, 33, 100, 600])
def test_a_deep_tree_loads(levels, wrap):
    value = tree(levels, wrap)
    assert saved_and_loaded([SMALL.with_extra(tree=value)])[0].extra["tree"] == value


@pytest.mark.parametrize("zones", [["Asia/Tokyo"], ["Asia/Tokyo", "UTC"]], ids=str)
def test_a_moment_keeps_its_offset(zones):
    moments = [datetime(2026, 1, 2, tzinfo=ZoneInfo(zone)) for zone in zones]
    loaded = saved_and_loaded(with_values(moments))[1:]
    assert [sample.extra["key"].isoformat() for sample in loaded] == [moment.isoformat() for moment in moments]


def test_an_integer_too_long_to_print_loads():
    assert saved_and_loaded([SMALL.with_extra(key=-(10**5000))])[0].extra["key"] == -(10**5000)


def test_a_value_is_taken_when_save_reaches_its_sample():
    def reusing():
        array, messages = np.zeros(2), [{"turn": 0}]
        for step in range(3):
            array[:], messages[0]["turn"] = step, step
            yield SMALL.with_extra(array=array, messages=messages, both=[array, messages])
        array[:], messages[0]["turn"] = 9, 9

    for step, sample in enumerate(saved_and_loaded(reusing())):
        array, messages = [step, step], [{"turn": step}]
        np.testing.assert_equal(dict(sample.extra), {"array": array, "messages": messages, "both": [array, messages]})
    assert step == 2


def test_a_scalar_of_numpy_comes_back_as_pythons():
    saved = [
        SMALL.with_extra(a=np.float32(0.5), b=np.array(3, np.uint8), c=np.True_),
        SMALL.with_extra(a=0.1, b=-1, c=False),
    ]
    wanted = [SMALL.with_extra(a=0.5, b=3, c=True), saved[1]]
    assert described(saved_and_loaded(saved)) == described(wanted)


def test_a_subclass_comes_back_as_pythons_own_type():
    moment, span = datetime(2026, 1, 2, 3), timedelta(seconds=90)
    saved = [IntEnum("Kind", "A").A, StrEnum("Reason", "stop").stop, pd.Timestamp(moment), pd.Timedelta(span)]
    saved += [OrderedDict(a=1), MappingProxyType({"a": 1}), namedtuple("Pair", "a b")(1, 2), np.str_("a")]
    wanted = [1, "stop", moment, span, {"a": 1}, {"a": 1}, (1, 2), "a"]
    assert described(saved_and_loaded(with_values(saved))) == described(with_values(wanted))


def circular():
    value = {"children": []}
    value["children"] += [value, value]
    return value


UNSTORABLE = {
    "object": object(),
    "set": {1},
    "nested": [{"a": [1j]}],
    "array of objects": np.array([None]),
    "masked array": np.ma.array([1], mask=[1]),
    "nanoseconds": pd.Timestamp(1),
    "circular": circular(),
    "too deep": tree(5000, lambda inner: [inner]),
    "too deep once tagged": tree(300, lambda inner: {1: inner}),
}


@pytest.mark.parametrize("name", UNSTORABLE)
def test_what_cannot_be_stored_is_refused_by_key_and_sample_and_earlier_samples_are_kept(tmp_path, name, given_as):
    samples = with_values([0.5, UNSTORABLE[name], "later"])
    with pytest.raises(RoutingError, match=r"samples\[2\]\.extra\['key'\]") as caught:
        save(tmp_path / "out", given_as(samples))
    [kept] = tmp_path.iterdir()
    assert (caught.value.field, str(kept) in caught.value.__notes__[0]) == ("key", True)
    assert described(load(kept)) == described(samples[:2])


def test_a_key_may_have_any_name():
    names = ["", "a", "a.b", "routing.x", "Index", "self", "报酬 1", "a\0b", "\ud800", "$date", "__index_level_0__"]
    names += pq.read_schema(FIXTURE).names + pq.read_schema(VERSION_2).names
    samples = [SAMPLES[5].with_extra(**dict.fromkeys(names, 1)), SMALL.with_extra(**{"$date": ()})]
    assert described(saved_and_loaded(samples)) == described(samples)


def test_keys_that_never_repeat_do_not_make_columns_without_end():
    samples = [SMALL.with_extra(reward=0.5, **{f"{n}.{m}": 1 for m in range(300)}) for n in range(6)]
    table = table_of(iter(samples))
    assert (len(table.columns) < 1100, table["reward"].to_pylist()) == (True, [0.5] * 6)
    assert described(map(Sample.from_row, table.to_pylist())) == described(samples)


@pytest.mark.parametrize("given_as", [list, iter])
def test_a_reward_stays_a_column_of_numbers_after_a_thousand_ints(tmp_path, given_as):
    samples = [*(SMALL.with_extra(reward=n % 2, tags=[]) for n in range(1000)), FILLS_A_ROW_GROUP.with_extra(reward=1)]
    samples += [SMALL.with_extra(reward=0.5, tags=["a"], late=True)]
    save(tmp_path / "out", given_as(samples))
    frame = pd.read_parquet(tmp_path / "out")
    assert (frame["reward"].dtype, frame["reward"].sum(), frame["late"].count()) == (np.float64, 501.5, 1)
    assert [each.extra for each in load(tmp_path / "out")] == [each.extra for each in samples]
    assert [each.name for each in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "pyarrow"}], ids=str)
def test_pandas_can_add_a_column_and_change_nothing_else(tmp_path, options):
    pd.read_parquet(FIXTURE, **options).assign(score=0.5).to_parquet(tmp_path / "out", row_group_size=4)
    loaded, wanted = list(load(tmp_path / "out")), [sample.with_extra(score=0.5) for sample in SAMPLES]
    assert loaded[0].extra["seed"] == 2**62 + 1
    assert_same_samples(loaded, wanted)
    if options:
        assert described(loaded) == described(wanted)


def test_an_edit_wins_over_what_save_noted(tmp_path):
    sample = SMALL.with_extra(a=None, b=float("nan"), c=2**62 + 1, d=np.arange(2), e={}, dropped=np.arange(2))
    row = table_of([sample, SMALL.with_extra(a=1)]).drop_columns("dropped").to_pylist()[0]
    edits = {"a": 1, "b": 2.0, "c": 3.0, "d": [0.5], "e": "text"}
    assert described([Sample.from_row(row | edits)]) == described([SMALL.with_extra(**edits)])


def test_arrays_that_version_2_marked_in_its_schema_come_back_as_arrays():
    field = pa.field("weights", pa.list_(pa.float32()), metadata={"routed_experts.from_numpy": "true"})
    table = pq.read_table(VERSION_2).slice(0, 2).append_column(field, pa.array([[0.5], None], field.type))
    pq.write_table(table, file := io.BytesIO())
    first, second = SAMPLES_OF_VERSION_2[:2]
    assert described(load(file)) == described([first.with_extra(weights=np.array([0.5], np.float32)), second])


@pytest.mark.parametrize("index", [None, "name"])
def test_what_pandas_added_is_kept_through_load_and_save_but_not_its_index(tmp_path, index):
    path, kept = tmp_path / "samples.parquet", [0, 1, 4]
    frame = pd.read_parquet(VERSION_2).iloc[kept].assign(score=[1.5, None, 0], kind=pd.Categorical(["a", "b", "a"]))
    (frame.assign(name=["x", "y", "z"]).set_index(index) if index else frame).to_parquet(path)
    save(path, load(path))
    added = [{"score": 1.5, "kind": "a"}, {"kind": "b"}, {"score": 0.0, "kind": "a"}]
    wanted = [SAMPLES_OF_VERSION_2[n].with_extra(**new) for n, new in zip(kept, added, strict=True)]
    assert described(load(path)) == described(wanted)


@pytest.mark.parametrize("name", ["logprobs", "generated", "extra_nan_keys", "extra_json", "routing.x"])
@pytest.mark.parametrize("value", ["text", [0.5]])
def test_in_version_1_a_column_of_any_name_is_the_users(name, value):
    table = pq.read_table(VERSION_1).append_column(name, [[value] * len(BARE_SAMPLES)])
    pq.write_table(table, file := io.BytesIO())
    wanted = described(sample.with_extra(**{name: value}) for sample in BARE_SAMPLES)
    assert described(load(file)) == described(map(Sample.from_row, table.to_pylist())) == wanted
    assert described(saved_and_loaded(load(file))) == wanted


def test_a_column_that_python_cannot_hold_does_not_keep_a_file_shut():
    far_future = pa.array([2**31 - 1] * len(BARE_SAMPLES), pa.date32())
    pq.write_table(pq.read_table(VERSION_1).append_column("day", far_future), file := io.BytesIO())
    assert [sample.extra["day"] for sample in load(file)] == list(far_future)


def test_files_of_every_version_can_be_joined():
    frames = [pd.read_parquet(path, dtype_backend="pyarrow") for path in (VERSION_1, VERSION_2, FIXTURE)]
    pd.concat(frames).to_parquet(file := io.BytesIO())
    assert described(load(file)) == described(BARE_SAMPLES + SAMPLES_OF_VERSION_2 + SAMPLES)
