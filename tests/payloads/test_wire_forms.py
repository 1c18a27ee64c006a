"""Each wire form: decoding, refusing and encoding."""

import base64
import io
import pickle
import struct

import numpy as np
import pydantic
import pytest

import routed_experts as rx
import wire
from wire import SMALL, assert_rows, b64, nemo, one_layer, prime, rows, sglang, split, vllm, with_filler

R = rows(6)
WIDE = rx.MoeLayout(1, 2, 512)


def npy(header, data=b"\1" * 12, version=1):
    return b64(
        b"\x93NUMPY" + bytes([version, 0]) + struct.pack("<H" if version == 1 else "<I", len(header)) + header + data
    )


HEADER = b"{'descr': '|u1', 'fortran_order': False, 'shape': (6, 1, 2), }"


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32"])
def test_every_length_and_start_across_the_vector_sizes(dtype):
    ids = np.random.default_rng(0).integers(0, 256, (700, 1, 1))
    payload = prime(ids, dtype)
    for count in range(700):
        assert_rows(rx.decode(prime(ids[:count], dtype)), ids[:count])
        got = rx.from_response(wire.chat(700, 1, payload), start=count, pad=None)
        assert_rows(got, ids[count:], start=count)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_npy_headers_of_every_length(version):
    ids = np.random.default_rng(0).integers(0, 300, (300, 1, 2)).astype("<u2")
    for spaces in range(70):
        header = b'{"shape":(300,1,2),"fortran_order":False,"descr":"<u2"}' + b" " * spaces
        assert_rows(rx.decode(npy(header, ids.tobytes(), version)), ids)


@pytest.mark.parametrize(
    "kind", [str.encode, lambda text: memoryview(text.encode()), lambda text: bytearray(text, "ascii")]
)
def test_text_of_any_kind(kind):
    ids = rows(9000)
    assert_rows(rx.decode(kind(vllm(ids))), ids)
    assert_rows(rx.decode({**prime(ids), "data": kind(prime(ids)["data"])}), ids)


def test_a_pydantic_model_of_a_payload():
    model = pydantic.create_model("Payload", encoding=str, dtype=str, shape=list[int], data=str)
    assert_rows(rx.decode(model(**split(R))), R)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u2", "i4", ">u4", "i8", "u8"])
def test_arrays_of_any_integer_type_and_order(dtype):
    assert_rows(rx.decode(np.asfortranarray(R.astype(dtype))[::-2]), R[::-2])


def test_a_list_of_one_array_per_token():
    assert_rows(rx.decode(list(R)), R)
    with pytest.raises(rx.FormatError, match="rectangular"):
        rx.decode([R[0], R[1, :, :1]])


def test_decode_keeps_what_the_payload_says():
    assert_rows(rx.decode({"data": prime(R)["data"], "shape": [6, 1, 2], "start": 4}), R, start=4)
    for dtype in ("int8", "int16", "int32"):
        assert_rows(rx.decode(nemo(R, dtype)), with_filler(R, 1), padding=1)


def test_a_dump_of_the_split_routing_branch():
    assert_rows(rx.decode({"dtype": "int16", "shape": [6, 1, 2], "data": R.tobytes()}), R)


def test_base64_as_long_as_raw_ids_is_not_taken_for_them():
    with pytest.raises(rx.FormatError, match="takes 8 bytes, got 6"):
        rx.decode({"dtype": "uint8", "shape": [4, 1, 2], "data": prime(R[:3])["data"].encode()})


def test_ids_above_255():
    ids = one_layer([300, 44])
    assert_rows(rx.decode(vllm(ids, "uint16"), layout=WIDE), ids)
    with pytest.raises(rx.InvalidRoutingError, match=r"300 .* does not fit uint8"):
        rx.decode(vllm(ids, "uint16"), dtype="uint8")


@pytest.mark.parametrize(
    ("dtype", "bad", "layout"),
    [
        ("uint16", 40000, None),
        ("uint16", 65535, None),
        ("int32", 70000, None),
        ("int16", -2, None),
        ("uint8", 8, SMALL),
    ],
)
@pytest.mark.parametrize("position", [0, 500, 999])
def test_an_id_out_of_range_is_located(dtype, bad, layout, position):
    ids = rows(1000).astype(np.int64)
    ids[position, 0, 1] = bad
    for payload, start in [(prime(ids, dtype, start=10), 10), (ids, 0)]:
        with pytest.raises(rx.InvalidRoutingError, match=f"{bad} at position {start + position}, layer 0"):
            rx.decode(payload, layout=layout)


def test_layer_numbers_are_the_models():
    with pytest.raises(rx.InvalidRoutingError, match="layer 2"):
        rx.decode([[[0, 1], [9, 1]]], layout=rx.MoeLayout(3, 2, 8, [0]))


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({**split(R), "dtype": "float16"}, "dtype must be int16"),
        ({**split(R), "dtype": 2}, "dtype must be a name"),
        ({**split(R), "encoding": "hex"}, "encoding"),
        ({**split(R), "shape": [6, 2]}, "rank 2"),
        ({**split(R), "shape": [6, 1, 2, 1]}, "rank 4"),
        ({**split(R), "shape": [6, -1, -2]}, "shape"),
        ({**split(R), "shape": [6, True, 2.0]}, "shape"),
        ({**split(R), "shape": [6, 0, 2], "data": ""}, "at least one layer"),
        ({**split(R), "shape": [7, 1, 2]}, "takes 28 bytes, got 24"),
        ({**split(R), "shape": [2**32, 2**32, 2**32]}, "overflows"),
        ({**split(R), "shape": [2**70, 1, 2]}, "shape"),
        ({**split(R), "data": None}, "no data"),
        ({**split(R), "data": 5}, "expected text"),
        ({**split(R), "data": "é" * 16}, "invalid base64"),
        ({**split(R), "data": "\ud800" * 32}, "not ASCII"),
        ({**split(R), "data": "AA==" + "A" * 28}, "invalid base64"),
        ({**split(R), "data": split(R)["data"] + "\n"}, "multiple of 4"),
        (prime(R, start=-1), "start"),
        ({"data": base64.b85encode(R.astype("<i4").tobytes()).decode(), "shape": [6, 1, 2]}, "Base85"),
        (sglang(R), "layout="),
        (vllm(R, "float32"), "little-endian integer"),
        (vllm(R, ">u2"), "little-endian integer"),
        (vllm(R)[:40], "cut off"),
        (npy(HEADER.replace(b"|u1", b"|O")), "little-endian integer"),
        (npy(HEADER.replace(b"False", b"True")), "Fortran"),
        (npy(HEADER.replace(b"6", b"print(6)")), "header"),
        (npy(HEADER, version=4), "version"),
        (nemo(R).replace("nrlre1", "nrlre2"), "prefix"),
        (nemo(R).replace("7x", "+7x"), "shape"),
        ([[[0, 1]], [[0]]], "ragged"),
        ([[[0, 1]], []], "ragged"),
        ([[0, 1]], "nested"),
        ([[[0, 1.0]]], "integer"),
        ([[[0, True]]], "integer"),
        (R.astype(float), "integers"),
        (R[0], "rank 2"),
        (7, "got int"),
    ],
)
def test_bad_payloads(payload, message):
    with pytest.raises(rx.FormatError, match=message) as caught:
        rx.decode(payload)
    assert str(caught.value).startswith("payload: ")
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("name", [name for name in rx.__all__ if name.endswith("Error")])
def test_errors_pickle(name):
    error = pickle.loads(pickle.dumps(getattr(rx, name)("why")))
    assert (type(error), error.args) == (getattr(rx, name), ("why",))
    assert isinstance(error, rx.RoutingError)
    assert isinstance(error, ValueError)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 3071, 3072, 70_000])
def test_encode_writes_what_the_standard_library_does(count):
    ids = rows(count)
    routing = rx.RoutedExperts.from_numpy(with_filler(ids, 1), start=4, padding=1)
    assert rx.encode(routing, "int16") == split(ids)
    assert rx.encode(routing, "sglang") == sglang(ids)
    assert rx.encode(routing, "nemo") == nemo(ids, "int8")
    assert rx.encode(routing, "prime") == prime(ids, start=4)
    assert next(iter(rx.encode(routing, "prime"))) == "data"
    for layout, dtype in [(None, np.uint8), (WIDE, np.uint16)]:
        loaded = np.load(io.BytesIO(base64.b64decode(rx.encode(routing, "vllm", layout=layout))))
        np.testing.assert_array_equal(loaded, ids.astype(dtype), strict=True)


def test_encode_widens_or_refuses():
    missing = one_layer([-1, -1], [255, 3])
    assert rx.encode(missing, "prime") == prime(missing, "int16", start=0)
    assert rx.encode(one_layer([256, 3]), "prime")["dtype"] == "uint16"
    with pytest.raises(rx.InvalidRoutingError, match="-1 at position 0"):
        rx.encode(missing, "vllm")
    with pytest.raises(rx.AlignmentError, match="padding must be 1"):
        rx.encode(missing, "nemo")
    with pytest.raises(rx.AlignmentError, match="all 2 layers"):
        rx.encode(R, "sglang", layout=rx.MoeLayout(2, 2, 8, [0]))
    with pytest.raises(rx.RoutingError, match="form must be"):
        rx.encode(R, "base85")
