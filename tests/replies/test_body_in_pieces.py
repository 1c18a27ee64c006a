"""Reading in pieces, against reading the whole body and against numpy."""

import asyncio
import contextlib
import json
import random
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import routed_experts as rx
from wire import (
    assert_rows,
    body,
    chat,
    nemo,
    prime,
    rows,
    sglang,
    split,
    vllm,
    with_filler,
)

LAYOUT = rx.MoeLayout(5, 3, 200)
IDS = rows(2_000, LAYOUT)
FORMS = {
    "vllm": vllm,
    "vllm uint16": lambda ids: vllm(ids, "uint16"),
    "vllm int64": lambda ids: vllm(ids, "int64"),
    "sglang": sglang,
    "nemo": nemo,
    "nemo int32": lambda ids: nemo(ids, "int32"),
    "prime": prime,
    "prime int32": lambda ids: prime(ids, "int32"),
    "prime, data last": lambda ids: dict(reversed(prime(ids, "uint16").items())),
    "split": split,
    "lists": np.ndarray.tolist,
}


def reply_of(form, ids):
    prompt_len = len(ids) // 2 + 1
    if form == "split" and len(ids):
        return chat(prompt_len, len(ids) - prompt_len + 1, split(ids[prompt_len:]), prompt=split(ids[:prompt_len]))
    return chat(prompt_len, len(ids) - prompt_len + 1, FORMS[form](ids))


def cut(raw, seed):
    """Pieces from one byte up to several steps of the decoder."""
    generator, offset = random.Random(seed), 0
    while offset < len(raw):
        size = generator.choice([1, 2, 3, 7, 255, 256, 1024, 4096, 5000, 70_000])
        yield raw[offset : offset + size]
        offset += size


def sse(raw):
    return b"data: " + raw + b"\r\n\r\ndata: [DONE]\r\n\r\n"


def outcome(call):
    try:
        return call()
    except rx.RoutingError as error:
        return type(error), error.field, error.position


@settings(max_examples=400)
@given(
    form=st.sampled_from(list(FORMS)),
    count=st.integers(1, 2_000),
    seed=st.integers(0, 999),
    dtype=st.sampled_from(["int16", "uint8"]),
    window=st.none() | st.integers(0, 2_100),
    size_hint=st.sampled_from([None, 1, 5_000, 10**5, 10**12, 10**30, -4, "12"]),
    pad=st.sampled_from(["zeros", "repeat", None]),
    spelling=st.sampled_from(["plain", "escaped", "sorted", "events"]),
)
def test_every_form_in_pieces(form, count, seed, dtype, window, size_hint, pad, spelling):
    ids = IDS[:count]
    raw = json.dumps(reply_of(form, ids), sort_keys=spelling == "sorted").encode()
    if spelling == "escaped":
        raw = raw.replace(b"/", b"\\/").replace(b"+", b"\\u002B").replace(b"d_exp", b"d\\u005fexp")
    options = {"layout": LAYOUT, "dtype": dtype, "max_seq_len": window, "size_hint": size_hint}
    raw = sse(raw) if spelling == "events" else raw
    reply = rx.read(cut(raw, seed) if seed % 3 else raw, **options)
    wanted = {"zeros": with_filler(ids), "repeat": np.concatenate([ids, ids[-1:]]), None: ids}[pad][:window]
    for _ in range(2):
        assert_rows(reply.routing(pad=pad), wanted, padding=int(len(wanted) > count))


@pytest.mark.native
@settings(max_examples=1200)
@given(
    form=st.sampled_from([form for form in FORMS if form != "lists"]),
    damage=st.lists(
        st.tuples(
            st.integers(-300, 300) | st.integers(0, 10**5),
            st.sampled_from([0, 1, 1, 1, 4]),
            st.sampled_from(
                [b"", b"/", b"A", b"=", b"==", b'"', b"\\", b"\\n", b"\\u", b"!", b"{", b"]", b",", b"////"]
            ),
        ),
        max_size=2,
    ),
    seed=st.integers(0, 999),
    layout=st.sampled_from([LAYOUT, None, rx.MoeLayout(5, 3, 199), rx.MoeLayout(3, 5, 200)]),
    dtype=st.sampled_from(["int16", "uint8"]),
    window=st.none() | st.integers(0, 1_000),
    start=st.none() | st.integers(0, 400),
)
def test_damage_has_the_outcome_that_it_has_in_a_whole_body(form, damage, seed, layout, dtype, window, start):
    raw = bytearray(body(reply_of(form, IDS[:900])))
    for offset, dropped, inserted in damage:
        raw[offset % len(raw) : offset % len(raw) + dropped] = inserted
    options = {"layout": layout, "dtype": dtype, "max_seq_len": window}
    whole = outcome(lambda: rx.from_response(bytes(raw), start=start, **options))
    assert outcome(lambda: rx.read(cut(raw, seed), **options).routing(start=start)) == whole
    assert outcome(lambda: rx.read(bytes(raw), **options).routing(start=start)) == whole


@pytest.mark.parametrize("form", ["vllm", "sglang", "split"])
def test_one_byte_at_a_time_from_a_reused_buffer(form):
    reader, buffer = rx.Reader(layout=LAYOUT), bytearray(1)
    for buffer[0] in b"\xef\xbb\xbf \n" + body(reply_of(form, IDS[:400])):
        reader.feed(buffer)
    assert_rows(reader.finish().routing(), with_filler(IDS[:400]), padding=1)


@pytest.mark.parametrize("size_hint", [None, 3 << 20, 1 << 40])
@pytest.mark.parametrize("form", ["vllm", "sglang", "prime"])
def test_large_replies_in_large_and_small_pieces(form, size_hint):
    ids = np.resize(IDS, (330_000, 5, 3))
    raw = body(chat(1, len(ids), FORMS[form](ids)))
    for pieces in ([raw], (raw[at : at + 65_521] for at in range(0, len(raw), 65_521))):
        assert_rows(rx.read(pieces, layout=LAYOUT, size_hint=size_hint).routing(), with_filler(ids), padding=1)


def test_errors_name_offsets_in_the_body_as_it_came():
    raw = body(reply_of("split", IDS))
    for damaged in (raw[:-1], raw[:-500], raw[:-1] + b"]", raw[:-5000] + b"!" + raw[-4999:]):
        with pytest.raises(rx.FormatError) as whole:
            rx.from_response(damaged)
        with pytest.raises(rx.FormatError) as in_pieces:
            rx.read(cut(damaged, 0)).routing()
        assert str(in_pieces.value) == str(whole.value)


def test_lone_surrogates_beside_the_routing():
    reply = {"text": "\ud800", **reply_of("vllm", IDS)}
    got = rx.read(cut(body(reply), 0))
    assert_rows(got.routing(), with_filler(IDS), padding=1)
    assert got.json()["text"] == "\ud800"


def test_a_dense_layers_marker_is_read_as_zero():
    layout = rx.MoeLayout(5, 3, 200, [1])
    sent = IDS.astype(np.uint16)
    sent[700:, 1] = 65535
    got = rx.read(cut(body(chat(1, len(sent), vllm(sent, "uint16"))), 0), layout=layout).routing()
    assert_rows(got, with_filler(np.where(sent == 65535, 0, sent)), padding=1)


@pytest.mark.parametrize(
    ("opening", "piece"),
    [
        (b'{"routed_experts":"', b"AAAA" * 1000),
        (b'{"routed_experts":"!', b"!!!!" * 1000),
        (b'data: {"routed_experts":{"data":"', b"AAAA" * 1000),
        (b'{"routed_experts":[[[', b"1,2," * 1000),
        (b'{"usage":', b"[" * 10),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("window", [None, 10**9])
def test_limits_hold_while_the_body_arrives(opening, piece, window):
    reader = rx.Reader(layout=LAYOUT, max_bytes=50_000, max_seq_len=window)
    with pytest.raises(rx.LimitError):
        list(map(reader.feed, [opening, *[piece] * 50]))
    with pytest.raises(rx.RoutingError, match="failed"):
        reader.finish()


@pytest.mark.parametrize("form", FORMS)
def test_a_result_of_just_max_bytes_passes(form):
    raw = body(reply_of(form, IDS))
    assert len(rx.read(raw, layout=LAYOUT, max_bytes=IDS.nbytes).routing(pad=None)) == len(IDS)
    with pytest.raises(rx.LimitError):
        rx.read(raw, layout=LAYOUT, max_bytes=IDS.nbytes - 1).routing(pad=None)


def test_events_are_framed_as_the_standard_says():
    first, second = body(reply_of("vllm", IDS)).split(b'"choices"')
    pings = b'event: ping\ndata: are you there\n\ndata:{"type":"ping"}\nevent:keepalive\n\n: note\n\ndata\n\n'
    raw = pings + b"id: 1\ndata\ndata: " + first + b'\ndata:\nunknown: field\ndata:"choices"' + second + b"\ndata: \n\n"
    raw += b"data: [DONE]\n\n" + pings
    for newline in (b"\n", b"\r", b"\r\n"):
        text = raw.replace(b"\n", newline)
        assert_rows(rx.from_stream(cut(text, 0)), with_filler(IDS), padding=1)
        assert rx.read(cut(text, 1)).json() == [
            reply_of("vllm", IDS) | {"choices": [{"index": 0, "token_ids": [9] * 1000, "routed_experts": None}]}
        ]


@pytest.mark.parametrize("data", [b"engine died", b'{"message": "engine died"}', b'"engine died"'])
def test_an_error_event_is_quoted(data):
    with pytest.raises(rx.FormatError, match=r"server sent an error.*engine died"):
        rx.read(b"event: error\ndata: " + data + b"\n\n")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (b"<html>\n<title>502: Bad</title>", "502: Bad"),
        (b"\x1f\x8b\x08\x01", "gzip"),
        (b"Internal Server Error", "'Internal Server Error'"),
        (b"404 page not found\n", "'404 page not found'"),
        (b"[ERROR] no healthy upstream", "no healthy upstream"),
    ],
)
def test_says_what_came_instead(raw, message):
    for read in (rx.read, rx.from_response, rx.from_stream, lambda raw: rx.read(cut(raw, 0))):
        with pytest.raises(rx.FormatError, match=message):
            read(raw)


def test_aread_and_json():
    sent = reply_of("vllm", IDS) | {"metadata": {"routed_experts": "AAAA"}}

    async def pieces():
        for piece in cut(body(sent), 0):
            yield piece

    reply = asyncio.run(rx.aread(pieces()))
    assert reply.sample() == rx.Sample([7] * 1001 + [9] * 1000, rx.from_response(sent))
    sent["choices"][0]["routed_experts"] = None
    assert reply.json() == sent
    with pytest.raises(TypeError, match="async iterable"):
        asyncio.run(rx.aread(b"{}"))


def test_feed_keeps_no_reference():
    piece, reader = body(reply_of("vllm", IDS)), rx.Reader()
    before = sys.getrefcount(piece)
    reader.feed(piece)
    assert sys.getrefcount(piece) == before
    reader.finish()
    with pytest.raises(rx.RoutingError, match="finished"):
        reader.feed(b" ")


def test_lists_past_the_window_are_held_only_so_far():
    raw, options = body(reply_of("lists", IDS)), {"max_seq_len": 10, "max_bytes": IDS[:10].nbytes}
    assert_rows(rx.read(cut(raw, 0), **options).routing(), IDS[:10])
    with pytest.raises(rx.LimitError):
        rx.read([b'{"routed_experts":[', *[b"[[1,2,3,4]]," * 100_000] * 20], **options)


@pytest.mark.parametrize("again", [b'"dtype":"int16"', b'"shape":[1000,10,3]', b'"data":""'])
@pytest.mark.parametrize("window", [None, 500])
def test_a_payload_that_states_something_twice_is_refused_in_every_way(again, window):
    payload = body({"dtype": "uint8", "shape": list(IDS.shape), "data": prime(IDS)["data"]})
    raw = body(reply_of("vllm", IDS)).replace(body(vllm(IDS)), b"%s,%s}" % (payload[:-1], again))
    for read in (rx.read, rx.from_response, lambda raw, **options: rx.read(cut(raw, 0), **options)):
        with pytest.raises(rx.FormatError, match="twice"):
            read(raw, max_seq_len=window)


@pytest.mark.parametrize("key", ["logprobs", "unknown", "token_ids", "routed_experts"])
@pytest.mark.parametrize("depth", [199, 200])
def test_nesting_has_one_limit_in_every_place(key, depth):
    raw = b'{"%s":%s1%s,"usage":{}}' % (key.encode(), b"[" * depth, b"]" * depth)
    for source in (raw, cut(raw, 0)):
        with pytest.raises(rx.LimitError) if depth == 200 else contextlib.nullcontext():
            assert rx.read(source).choices == (0,)


def test_a_stream_object_that_iterates_by_lines_is_read_in_pieces():
    async def read():
        stream = asyncio.StreamReader(limit=100)
        stream.feed_data(body(reply_of("vllm", IDS)))
        stream.feed_eof()
        return await rx.aread(stream)

    assert_rows(asyncio.run(read()).routing(), with_filler(IDS), padding=1)


def test_a_window_on_byte_ids_of_a_large_model_reads_nothing_past_it():
    raw, layout = body(reply_of("prime", IDS % 100)), rx.MoeLayout(5, 3, 512)
    for source in (raw, cut(raw, 0)):
        assert_rows(rx.read(source, layout=layout, max_seq_len=9).routing(), IDS[:9] % 100)
