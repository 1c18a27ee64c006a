"""The buffer object."""

import copy
import gc
import hashlib
import io
import json
import pickle

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from routed_experts import RoutedExperts
from wire import assert_rows, one_layer, rows

R = rows(6, rx.MoeLayout(3, 2, 200))


@pytest.fixture(params=["int16", "uint8"])
def routing(request):
    return RoutedExperts.from_numpy(R, dtype=request.param, start=4, padding=2)


def test_members(routing):
    raw = R.astype(routing.dtype).tobytes()
    assert (routing.shape, len(routing), routing.nbytes, routing.data) == ((6, 3, 2), 6, len(raw), raw)
    assert routing.data.readonly
    assert repr(routing) == f"RoutedExperts(shape=(6, 3, 2), dtype='{routing.dtype}', start=4, padding=2)"
    for name in ("start", "data", "other"):
        with pytest.raises(AttributeError):
            setattr(routing, name, 1)


def test_buffer_protocol(routing):
    view = memoryview(routing)
    assert (view.shape, view.readonly, view.format) == ((6, 3, 2), True, {"int16": "h", "uint8": "B"}[routing.dtype])
    assert view.tolist() == R.tolist()
    assert hashlib.sha256(routing).digest() == hashlib.sha256(routing.data).digest()
    assert np.shares_memory(np.asarray(routing), np.from_dlpack(routing))
    for target in (routing, routing.data.obj):
        with pytest.raises(TypeError):
            io.BytesIO(b"x").readinto(target)


@given(st.none() | st.integers(-9, 9), st.none() | st.integers(-9, 9))
def test_views_carry_start_and_padding(first, end):
    view = RoutedExperts.from_numpy(R, start=4, padding=2)[first:end]
    kept = range(6)[first:end]
    assert_rows(view, R[first:end], start=4 + kept.start, padding=sum(row >= 4 for row in kept))


def test_only_consecutive_rows(routing):
    with pytest.raises(ValueError, match="step"):
        routing[::2]
    with pytest.raises(TypeError, match="slice"):
        routing["data"]


def test_views_outlive_their_owner():
    ids = rows(100_000)
    owner = RoutedExperts.from_numpy(ids)
    views = owner[10:20], np.asarray(owner), owner.data
    owner.data.release()
    del owner
    gc.collect()
    overwriting = [RoutedExperts.from_numpy(np.zeros_like(ids)) for _ in range(3)]
    assert_rows(views[0], ids[10:20], start=10)
    assert np.array_equal(views[1], ids)
    assert views[2] == ids.tobytes()
    assert not np.shares_memory(views[1], np.asarray(overwriting[0]))


def test_a_mutable_input_is_copied():
    data = bytearray(R.tobytes())
    routing = RoutedExperts(shape=R.shape, data=memoryview(data).toreadonly())
    data[:] = bytes(len(data))
    assert_rows(routing, R)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"data": b"\0"}, rx.FormatError),
        ({"data": b"\xfe\xff" * R.size}, rx.InvalidRoutingError),
        ({"dtype": "int32"}, rx.FormatError),
        ({"padding": 7}, rx.FormatError),
        ({"start": -1}, rx.FormatError),
        ({"shape": (6, 6)}, rx.FormatError),
    ],
)
def test_the_constructor_checks(change, error):
    with pytest.raises(error):
        RoutedExperts(**{"shape": R.shape, "data": R.tobytes(), **change})


def test_to_numpy(routing):
    array = routing.to_numpy(np.int64)
    assert (array.flags.owndata, array.flags.writeable, array.tolist()) == (True, True, R.tolist())
    assert routing.to_numpy().dtype == routing.dtype
    assert routing.to_numpy("uint8").tolist() == R.tolist()
    for ids, dtype in [([300, 1], "uint8"), ([-1, -1], "uint32"), ([128, 1], "int8"), ([1, 2], "bool")]:
        with pytest.raises(rx.InvalidRoutingError):
            RoutedExperts.from_numpy(one_layer(ids)).to_numpy(dtype)


def test_equality_is_by_value(routing):
    assert routing == routing.copy() == copy.deepcopy(routing)
    assert hash(routing) == hash(routing.copy())
    dump = routing.model_dump()
    for change in ({"start": 5}, {"padding": 1}, {"data": bytes(routing.nbytes)}, {"shape": (6, 2, 3)}):
        assert routing != RoutedExperts(**dump | change)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickle(routing, protocol):
    for value in (routing, routing[1:5], routing[:0]):
        assert pickle.loads(pickle.dumps(value, protocol)) == value


def test_pickle_out_of_band_copies_nothing(routing):
    buffers = []
    restored = pickle.loads(pickle.dumps(routing[1:], 5, buffer_callback=buffers.append), buffers=buffers)
    for buffer in buffers:
        buffer.release()
    assert restored == routing[1:]
    assert np.shares_memory(np.asarray(restored), np.asarray(routing))


def test_model_dump(routing):
    dump = routing.model_dump(exclude_none=True)
    assert dump == {"dtype": routing.dtype, "shape": [6, 3, 2], "data": routing.data, "start": 4, "padding": 2}
    for stored in (dump, json.loads(json.dumps(routing.model_dump(mode="json")))):
        assert RoutedExperts(**stored) == routing == rx.decode(stored, dtype=routing.dtype)


def test_as_a_pydantic_field(routing):
    class Turn(pydantic.BaseModel):
        routing: RoutedExperts | None = None

    turn = Turn(routing=routing)
    assert turn.routing is routing
    assert Turn(**turn.model_dump()) == Turn(**turn.model_dump(mode="json")) == turn
    assert Turn.model_validate_json(turn.model_dump_json()) == turn
    assert Turn().model_dump() == {"routing": None}
    for mode in ("validation", "serialization"):
        assert "padding" in json.dumps(Turn.model_json_schema(mode=mode))
    for bad in (5, {"shape": [1, 1, 1], "data": b""}, {**routing.model_dump(), "extra": 1}):
        with pytest.raises(pydantic.ValidationError):
            Turn(routing=bad)


def test_beside_other_types_in_a_pydantic_union(routing):
    adapter = pydantic.TypeAdapter(RoutedExperts | dict | str)
    assert [adapter.dump_python(value) for value in ("text", {"a": 1}, routing)] == [
        "text",
        {"a": 1},
        routing.model_dump(),
    ]


@pytest.mark.parametrize("dtype", [">i2", "float16", "float32", "int32", "bool"])
def test_an_array_of_another_type_is_not_read_as_bytes(dtype):
    data = np.zeros(8 // np.dtype(dtype).itemsize, dtype)
    with pytest.raises(rx.FormatError, match="from_numpy"):
        RoutedExperts(shape=(2, 1, 2), data=data)
    with pytest.raises(rx.FormatError, match="from_numpy"):
        rx.decode({"shape": [2, 1, 2], "dtype": "int16", "data": memoryview(data)})


def test_an_array_of_the_other_sign_does_not_wrap():
    assert np.asarray(RoutedExperts(shape=(1, 1, 2), data=np.array([300, 1], np.uint16))).tolist() == [[[300, 1]]]
    for data, dtype in [(np.array([65535, 1], np.uint16), "int16"), (np.array([-1, 1], np.int8), "uint8")]:
        with pytest.raises(rx.InvalidRoutingError):
            RoutedExperts(shape=(1, 1, 2), data=data, dtype=dtype)


def test_a_dump_whose_numbers_became_arrays(routing):
    for shape in (np.array(routing.shape), list(np.array(routing.shape))):
        dump = {**routing.model_dump(), "shape": shape, "start": np.int64(routing.start)}
        assert RoutedExperts(**dump) == routing == rx.decode(dump, dtype=routing.dtype)
