"""The JSON walk, against `json.loads`."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from wire import assert_rows, body, chat, prime, rows, saved, split, vllm, with_filler

KEYS = st.sampled_from(["routed_experts", "choices", "data", "meta_info", "token_ids", "logprobs"]) | st.text(
    max_size=3
)
ANY_TEXT = st.text(st.characters(categories=["Cs", "L", "P", "Cc"]), max_size=6)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda values: st.lists(values, max_size=4) | st.dictionaries(KEYS | ANY_TEXT, values, max_size=4),
)


def canonical(value):
    return json.dumps(value, default=lambda view: bytes(view).decode("utf-8", "surrogatepass"))


@given(JSON, st.booleans(), st.sampled_from([None, 1]))
def test_equals_json_loads(value, ensure_ascii, indent):
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent)
    assert canonical(rx.loads(text)) == canonical(json.loads(text))


@pytest.mark.parametrize(
    "text",
    ["-0", "-0.0", "1E400", "1e-400", "-Infinity", "NaN", str(2**63), str(-(10**40)), "0." + "3" * 99, '{"a":1,"a":2}'],
)
def test_edge_values(text):
    assert repr(rx.loads(text)) == repr(json.loads(text))


@pytest.mark.parametrize(
    "text", ["01", "1.", "-", "[1,]", '{"a" 1}', '"\x01"', '"\\x"', "{} {}", "nul", b'"\xff"', "-NaN"]
)
def test_refuses_what_json_loads_refuses(text):
    with pytest.raises(ValueError):  # noqa: PT011
        json.loads(text)
    with pytest.raises(rx.FormatError):
        rx.loads(text)


@pytest.mark.parametrize("count", [3, 700_000])
def test_routing_text_is_a_view_of_the_body(count):
    ids = rows(count)
    raw = body(chat(count, 1, vllm(ids), prompt=split(ids)))
    parsed = rx.loads(raw)
    assert parsed["choices"][0]["routed_experts"].obj is parsed["prompt_routed_experts"]["data"].obj is raw
    assert canonical(parsed) == canonical(json.loads(raw))


def test_spelling_does_not_change_the_result():
    ids = rows(400, rx.MoeLayout(2, 4, 256))
    reply = chat(399, 2, dict(reversed(prime(ids).items())))
    reply["choices"].insert(0, {"index": 1, "routed_experts": prime(ids[::-1])})
    text = json.dumps(reply)
    assert "/" in text
    for spelling in (
        text.replace("/", "\\/"),
        text.replace("+", "\\u002b").replace('"routed_experts"', '"routed\\u005fexperts"'),
        text.replace("{", '{"\\ud800": "\\udc00",\r\n\t', 1),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        assert_rows(rx.from_response(spelling), with_filler(ids), padding=1)
        view = rx.loads(spelling)["choices"][1]["routed_experts"]["data"]
        assert (type(view), view) == (memoryview, prime(ids)["data"].encode())


def test_look_alikes_are_untouched():
    message = {"content": '"routed_experts":{"data":"AAAA"}', "tool_calls": [{"routed_experts": "AAAA"}]}
    reply = {"choices": [{"message": message}], "metadata": {"routed_experts": {"data": "AAAA"}}}
    assert rx.loads(body(reply)) == reply
    assert rx.from_response(body(reply)) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"data: {}\n\n", "from_stream"),
        (b"HTTP/1.1 200 OK", "HTTP headers"),
    ],
)
def test_says_what_came_instead(text, message):
    with pytest.raises(rx.FormatError, match=message):
        rx.loads(text)


def test_a_body_cut_anywhere_is_called_cut_off():
    raw = saved("vllm_tiny300_chat.json").replace(b'"moe"', '"\\u00e9\\ud83d\\ude00 é"'.encode())
    for end in range(1, len(raw)):
        for read in (rx.loads, rx.from_response):
            with pytest.raises(rx.FormatError, match="cut off"):
                read(raw[:end])


@pytest.mark.parametrize("prefix", ["", '{"logprobs":', '{"token_ids":', '{"routed_experts":', '["\\ud800",'])
def test_nesting_is_limited(prefix):
    assert rx.loads("[" * 200 + "]" * 200)
    for read in (rx.loads, rx.from_response):
        with pytest.raises(rx.LimitError):
            read(prefix + "[" * 100_000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_whole_body_or_a_file_may_be_in_any_encoding_but_pieces_are_utf8(encoding):
    text = json.dumps(chat(2, 2, prime(rows(3))))
    raw, longer_than_a_piece = text.encode(encoding), (text[:-1] + " " * 300_000 + "}").encode(encoding)
    for whole in (raw, bytearray(raw), io.BytesIO(raw), io.BytesIO(longer_than_a_piece)):
        assert_rows(rx.read(whole).routing(), with_filler(rows(3)), padding=1)
    pieces = [raw[at : at + 1] for at in range(len(raw))]
    if encoding == "utf-8-sig":
        assert_rows(rx.read(pieces).routing(), with_filler(rows(3)), padding=1)
    else:
        with pytest.raises(rx.FormatError, match=f"must be UTF-8, got {encoding}"):
            rx.read(pieces)
