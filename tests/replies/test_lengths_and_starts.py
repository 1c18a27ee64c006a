"""Finding a choice's routing and lengths, and aligning them."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import routed_experts as rx
from wire import SMALL, WHOLE_FORMS, assert_rows, body, chat, prime, rows, split, vllm, with_filler

R = rows(12)


@given(
    lengths=st.tuples(st.integers(1, 30), st.integers(1, 30), st.integers(0, 30)),
    layout=st.builds(rx.MoeLayout, st.integers(1, 9), st.integers(1, 9), st.just(200)),
    form=st.sampled_from(list(WHOLE_FORMS.values())),
    is_ignored=st.booleans(),
    window=st.none() | st.integers(0, 70),
    as_bytes=st.booleans(),
    dtype=st.sampled_from(["int16", "uint8"]),
)
def test_every_form_start_and_window(lengths, layout, form, is_ignored, window, as_bytes, dtype):
    prompt_len, completion_len, start = lengths[0], lengths[1], min(lengths[0], lengths[2])
    ids = rows(prompt_len + completion_len - 1, layout)
    reply = chat(prompt_len, completion_len, form(ids if is_ignored else ids[start:]))
    got = rx.from_response(
        body(reply) if as_bytes else reply, start=start, layout=layout, max_seq_len=window, dtype=dtype
    )
    assert_rows(got, with_filler(ids)[start:window], start=start, padding=int(window is None or window > len(ids)))
    assert got.dtype == dtype


USAGE = {"usage": {"prompt_tokens": 3, "completion_tokens": 3}}
PAYLOAD = prime(R[:5])


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"message": {"routed_experts": PAYLOAD}}], **USAGE},
        {"choices": [{"meta_info": {"routed_experts": PAYLOAD}}], **USAGE},
        {"choices": [{}], "routed_experts": PAYLOAD, **USAGE},
        {"choices": [{}], "nvext": {"routed_experts": PAYLOAD}, **USAGE},
        {"choices": [{}], "nvext": {"engine_data": {"routed_experts": PAYLOAD}}, **USAGE},
        {"prompt_ids": [1, 2, 3], "completion_ids": [4, 5, 6], "routed_experts": PAYLOAD},
        {
            "prompt_ids": [1, 2, 3],
            "completion_ids": [4, 5, 6],
            "prompt_routed_experts": split(R[:3]),
            "completion_routed_experts": split(R[3:5]),
        },
        chat(3, 3, R[3:5].tolist(), prompt=R[:3].tolist()),
    ],
)
def test_every_place(reply):
    for response in (reply, body(reply)):
        assert_rows(rx.from_response(response), with_filler(R[:5]), padding=1)


def test_in_process_output():
    output = SimpleNamespace(index=0, token_ids=(4, 5, 6), routed_experts=R[:5].astype(np.int32))
    got = rx.from_response(SimpleNamespace(prompt_token_ids=[1, 2, 3], outputs=[output]))
    assert_rows(got, with_filler(R[:5]), padding=1)


@pytest.mark.parametrize("form", [split, np.ndarray.tolist])
def test_half_of_the_split_form(form):
    with pytest.raises(rx.MissingRoutingError, match="prompt_routed_experts"):
        rx.from_response(chat(3, 3, form(R[3:5])))
    with pytest.raises(rx.MissingRoutingError, match="routed_experts"):
        rx.from_response(chat(3, 3, prompt=form(R[:3])))
    assert_rows(rx.from_response(chat(3, 1, prompt=form(R[:3]))), with_filler(R[:3]), padding=1)


@pytest.mark.parametrize("sent_from", [0, 2])
def test_the_split_form_with_a_start(sent_from):
    reply = chat(3, 3, split(R[3:5]), prompt=split(R[sent_from:3]))
    assert_rows(rx.from_response(reply, start=2), with_filler(R[2:5]), start=2, padding=1)


def test_no_routing():
    reply = {"choices": [{"index": 0, "routed_experts": None}]}
    assert rx.from_response(reply) is None
    with pytest.raises(rx.MissingRoutingError, match=r"--enable-return-routed-experts.*return_routed_experts.*proxy"):
        rx.from_response(reply, required=True)


def test_too_few_rows_hint_at_start():
    with pytest.raises(rx.AlignmentError, match=r"expected 4 rows, got 2.*start="):
        rx.from_response(chat(3, 2, vllm(R[:2])))


def test_surplus_rows():
    reply = chat(2, 3, vllm(R[:6]))
    with pytest.raises(rx.AlignmentError, match="allow_surplus"):
        rx.from_response(reply)
    assert_rows(rx.from_response(reply, allow_surplus=True), with_filler(R[:4]), padding=1)


def test_a_start_allows_two_counts():
    for sent in (R[3:6], R[:6]):
        assert_rows(rx.from_response(chat(4, 3, vllm(sent)), start=3), with_filler(R[3:6]), start=3, padding=1)
    with pytest.raises(rx.AlignmentError, match=r"expected 3 rows from start 3, or 6 .* got 4"):
        rx.from_response(chat(4, 3, vllm(R[3:7])), start=3)


def test_surplus_with_a_start_must_be_unambiguous():
    got = rx.from_response(chat(4, 3, vllm(R[3:8])), start=3, allow_surplus=True)
    assert_rows(got, with_filler(R[3:6]), start=3, padding=1)
    for count in (6, 7):
        with pytest.raises(rx.AlignmentError, match="ambiguous"):
            rx.from_response(chat(4, 3, vllm(R[:count])), start=3, allow_surplus=True)


@pytest.mark.parametrize(("sent_from", "echo", "asked"), [(3, 3, None), (0, 3, None), (0, 3, 3), (1, 1, 3), (0, 0, 3)])
def test_an_echoed_start(sent_from, echo, asked):
    got = rx.from_response(chat(4, 3, prime(R[sent_from:6], start=echo)), start=asked)
    assert_rows(got, with_filler(R[3:6]), start=3, padding=1)


@pytest.mark.parametrize(("sent_from", "echo", "asked"), [(3, 3, 2), (3, 0, 3), (0, 0, 7), (0, 0, -1)])
def test_a_start_that_cannot_be_served(sent_from, echo, asked):
    with pytest.raises(rx.AlignmentError):
        rx.from_response(chat(4, 3, prime(R[sent_from:6], start=echo)), start=asked)


def test_nothing_sampled():
    assert_rows(rx.from_response(chat(4, 0, vllm(R[:4]))), R[:4])
    assert_rows(rx.from_response(chat(4, 0, vllm(R[:3]))), with_filler(R[:3]), padding=1)
    with pytest.raises(rx.AlignmentError, match="ambiguous"):
        rx.from_response(chat(4, 0, vllm(R[:3])), start=1)


def test_repeat_without_a_row_gives_zeros():
    assert_rows(
        rx.from_response(chat(4, 1, vllm(R[:0])), start=4, pad="repeat"), with_filler(R[:0]), start=4, padding=1
    )


def test_usage_does_not_describe_one_of_several_choices():
    choices = [{"index": 1, "routed_experts": vllm(R[:6])}, {"index": 0, "routed_experts": vllm(R[:4])}]
    reply = {"choices": choices, "usage": {"prompt_tokens": 3, "completion_tokens": 6}}
    with pytest.raises(rx.AlignmentError, match="pass completion_len="):
        rx.from_response(reply)
    assert_rows(rx.from_response(reply, completion_len=2), with_filler(R[:4]), padding=1)
    assert_rows(rx.from_response(reply, choice=1, completion_len=4), with_filler(R[:6]), padding=1)


def test_usage_may_sum_the_prompts_of_a_batch():
    choices = [{"index": index, "text": "", "token_ids": [1, 2], "routed_experts": vllm(R[:4])} for index in (0, 1)]
    assert len(rx.from_response({"choices": choices, "usage": {"prompt_tokens": 3}})) == 5
    for start in (None, 3):  # with start 3, four rows would pass as a delta of the summed prompt
        with pytest.raises(rx.AlignmentError, match="prompt_len="):
            rx.from_response({"choices": choices, "usage": {"prompt_tokens": 6}}, start=start)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ({"detail": "Not Found"}, "Not Found"),
        ({"object": "error", "message": "overloaded"}, "overloaded"),
        ({"error": "no such model"}, "no such model"),
        ({"data": []}, "expected a reply"),
        ({"choices": 3}, "expected a list"),
        ({"choices": [{"index": 1}]}, "index 0"),
        ({"choices": [{"index": 0}, {"index": 0}]}, "several"),
        (None, "NoneType"),
    ],
)
def test_what_is_no_reply(response, message):
    with pytest.raises(rx.FormatError, match=message):
        rx.from_response(response, layout=SMALL)


def test_rows_that_begin_at_the_prompts_end_name_disaggregation():
    with pytest.raises(rx.AlignmentError, match=r"disaggregated.*start="):
        rx.from_response(chat(5, 3, vllm(R[5:7])))
