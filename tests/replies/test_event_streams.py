import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from wire import GRANITE, SMALL, assert_rows, expected, rows, saved, sglang, vllm, with_filler

STREAMS = ["vllm_granite_generate_stream.sse", "sglang_granite_generate_stream.sse", "sglang_granite_chat_stream.sse"]
R = rows(8)


def sse(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


@given(st.sampled_from(STREAMS), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 34_000)))
def test_pieces_cut_anywhere(name, newline, cuts):
    raw = saved(name).replace(b"\n", newline)
    bounds = [0, *sorted(cuts), None]
    pieces = (raw[bounds[index] : bounds[index + 1]] for index in range(len(bounds) - 1))
    assert_rows(rx.from_stream(pieces, layout=GRANITE), expected(name), padding=1)


def test_one_byte_at_a_time_with_comments_and_data_over_several_lines():
    name = STREAMS[0]
    raw = (
        saved(name)
        .replace(b',"usage"', ',\ndata:"é":1,"usage"'.encode())
        .replace(b"data: {", b": ping\nevent: x\ndata: {")
    )
    raw = b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n")
    assert_rows(rx.from_stream(raw[index : index + 1] for index in range(len(raw))), expected(name), padding=1)


@pytest.mark.parametrize("name", STREAMS)
def test_a_cut_stream_is_right_or_refused(name):
    raw = saved(name)
    line_ends = [index for index, byte in enumerate(raw) if byte == 10]
    refused = 0
    for end in [*line_ends, *range(0, len(raw), 211)]:
        try:
            routing = rx.from_stream(raw[:end], layout=GRANITE)
        except (rx.FormatError, rx.AlignmentError):
            refused += 1
        else:
            assert_rows(routing, expected(name), padding=1)
    assert refused > len(line_ends)


@pytest.mark.parametrize("name", ["vllm_granite_chat_stream.sse", "vllm_granite_completions_stream.sse"])
def test_endpoints_that_do_not_stream_routing(name):
    with pytest.raises(rx.MissingRoutingError, match="this endpoint does not stream routing"):
        rx.from_stream(saved(name), required=True)


def test_interleaved_choices():
    stream = sse(
        {"choices": [{"index": 1, "token_ids": [1]}]},
        {"choices": [{"index": 0, "token_ids": [1, 2], "routed_experts": vllm(R[:4])}]},
        {"choices": [{"index": 1, "token_ids": [2, 3], "routed_experts": vllm(R[3:8])}]},
        {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 5}},
    )
    assert_rows(rx.from_stream(stream), with_filler(R[:4]), padding=1)
    assert_rows(rx.from_stream(stream, choice=1), with_filler(R[3:8]), padding=1)


def test_sglext_belongs_to_the_first_choice_to_stream():
    stream = sse(
        {"choices": [{"index": 1, "delta": {}}]},
        {"choices": [{"index": 0, "delta": {}}]},
        {"choices": [], "sglext": {"routed_experts": sglang(R[:4])}},
    )
    options = {"layout": SMALL, "prompt_len": 3, "completion_len": 2}
    assert_rows(rx.from_stream(stream, choice=1, **options), with_filler(R[:4]), padding=1)
    with pytest.raises(rx.MissingRoutingError, match="choice 1 only"):
        rx.from_stream(stream, **options)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (sse({"choices": [{"index": 0}]}, {"error": {"message": "engine died"}}), "engine died"),
        (b'{"error": {"message": "bad request"}}', "bad request"),
        (b"<html>\n</html>", "HTML"),
        (b"", "empty"),
        (saved(STREAMS[0]) * 2, r"after \[DONE\]"),
        (saved(STREAMS[0]).splitlines(), "line ends"),
    ],
    ids=range(6),
)
def test_what_is_no_stream(events, message):
    with pytest.raises(rx.FormatError, match=message):
        rx.from_stream(events)


def test_a_flat_reply_is_read_as_read_reads_it():
    flat = {"prompt_ids": [1, 2], "completion_ids": [3, 4], "routed_experts": vllm(R[:3])}
    for events in (flat, [flat], json.dumps(flat), sse(flat)):
        assert_rows(rx.from_stream(events), with_filler(R[:3]), padding=1)


def test_only_a_closing_chunk_may_have_the_id_of_a_sibling():
    def chunk(request, index, content=None, reason=None):
        return {"id": request, "choices": [{"index": index, "delta": {"content": content}, "finish_reason": reason}]}

    opening = [chunk("a", 0, "x"), chunk("b", 1, "y")]
    closing = [chunk("b", 0, reason="stop"), chunk("b", 1, reason="stop")]
    closing.append({"id": "b", "choices": [], "sglext": {"routed_experts": vllm(R[:3])}})
    lengths = {"prompt_len": 2, "completion_len": 2}
    assert_rows(rx.from_stream(sse(*opening, *closing), **lengths), with_filler(R[:3]), padding=1)
    for foreign in (chunk("b", 0, "z"), chunk("c", 0, reason="stop")):
        with pytest.raises(rx.FormatError, match="several requests"):
            rx.from_stream(sse(*opening, foreign, *closing), **lengths)
