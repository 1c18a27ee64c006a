"""No call gives another choice's or another position's rows, and no advice leads to them."""

import pickle

import pytest

import routed_experts as rx
from wire import GRANITE, SMALL, assert_rows, body, chat, prime, rows, sglang, split, vllm, with_filler

R = rows(80)
OTHER = rows(80, seed=1)


def sse(chunks):
    return b"".join(b"data: %s\n\n" % body(chunk) for chunk in chunks) + b"data: [DONE]\n\n"


def each_way(chunks, **options):
    """A call for each way to read a stream."""
    return [
        lambda: rx.from_stream(chunks, **options),
        lambda: rx.from_stream(sse(chunks), **options),
        lambda: rx.read(iter(chunks)).routing(**options),
        lambda: rx.read(sse(chunks)).routing(**options),
    ]


@pytest.mark.parametrize("nest", [lambda ext: ext, lambda ext: {"engine_data": ext}])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_dynamo_choice_gets_its_own_rows(nest, order):
    sent = [R[:5], OTHER[:5]]
    chunks = [{"choices": [{"index": index, "delta": {}, "finish_reason": None}]} for index in (0, 1)]
    chunks += [
        {"choices": [{"index": index, "finish_reason": "stop"}], "nvext": nest({"routed_experts": prime(sent[index])})}
        for index in order
    ]
    chunks.append({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 6}, "nvext": {"timing": {}}})
    for index in (0, 1):
        for call in each_way(chunks, choice=index, completion_len=3):
            assert_rows(call(), with_filler(sent[index]), padding=1)


@pytest.mark.parametrize("choice", [0, 1])
@pytest.mark.parametrize(
    "outside",
    [
        {"nvext": {"routed_experts": prime(R[:5])}},
        {"nvext": {"engine_data": {"routed_experts": prime(R[:5])}}},
        {"routed_experts": prime(R[:5])},
    ],
)
def test_routing_of_an_unknown_choice_is_refused(outside, choice):
    reply = {"choices": [{"index": 0}, {"index": 1}], **outside}
    options = {"choice": choice, "prompt_len": 3, "completion_len": 3}
    late = [{"choices": [{"index": 0}]}, {"choices": [{"index": 1}]}, {"choices": [], **outside}]
    for call in (lambda: rx.from_response(reply, **options), *each_way([reply], **options), *each_way(late, **options)):
        with pytest.raises(rx.MissingRoutingError, match="does not say which"):
            call()


@pytest.mark.parametrize("options", [{}, {"allow_surplus": True}, {"allow_surplus": True, "start": 4}])
@pytest.mark.parametrize("stated", [{"prompt_token_ids": [7] * 36}, {"usage": {"prompt_tokens": 36}}])
def test_a_prompt_len_that_the_rows_do_not_confirm(stated, options):
    reply = {"choices": [{"token_ids": [9] * 4, "routed_experts": vllm(R[:39])}], **stated}
    with pytest.raises(rx.AlignmentError, match=r"36 prompt tokens, but 20") as caught:
        rx.from_response(reply, prompt_len=20, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.field, error.expected, error.got, error.remedy) == ("prompt_len", 36, 20, None)


def test_a_prompt_len_cannot_turn_a_delta_into_a_whole_reply():
    with pytest.raises(rx.AlignmentError, match="36 prompt tokens, but 20"):
        rx.from_response(chat(36, 4, vllm(R[16:39])), prompt_len=20, start=16)


def test_a_prompt_len_cannot_do_that_to_a_prompt_part():
    with pytest.raises(rx.AlignmentError, match="36 prompt tokens, but 20"):
        rx.from_response(chat(36, 4, split(R[36:39]), prompt=split(R[16:36])), prompt_len=20, start=16)


@pytest.mark.parametrize("options", [{"completion_len": 14, "start": 6}, {"completion_len": 9, "allow_surplus": True}])
def test_a_completion_len_cannot_turn_a_delta_into_a_whole_reply(options):
    with pytest.raises(rx.AlignmentError, match="states 20 completion tokens"):
        rx.from_response(chat(10, 20, vllm(R[6:29])), **options)


def test_a_prompt_len_cannot_move_a_completion_part():
    with pytest.raises(rx.AlignmentError, match="36 prompt tokens, but 20"):
        rx.from_response(chat(36, 4, split(R[36:39])), prompt_len=20, on_missing="fill")


def understated(**sglext):
    usage = {"prompt_tokens": 20, "completion_tokens": 4}
    return {"choices": [{"index": 0}], "usage": usage, "sglext": {"routed_experts": sglang(R[:26]), **sglext}}


def test_an_understated_prompt():
    whole = with_filler(R[:26])
    assert_rows(rx.from_response(body(understated(input_ids=[1] * 23)), layout=SMALL), whole, padding=1)
    assert_rows(rx.from_response(understated(), layout=SMALL, prompt_len=23), whole, padding=1)
    assert rx.read(understated(output_ids=[[2] * 4]), layout=SMALL).sample(prompt_token_ids=[1] * 23).routing.padding
    with pytest.raises(rx.AlignmentError, match=r"understates its prompt.*prompt_len=.*speculative.*allow_surplus"):
        rx.from_response(understated(), layout=SMALL)


def generated(ids, prompt_len, completion_len):
    counts = {"prompt_tokens": prompt_len, "completion_tokens": completion_len}
    return {"meta_info": {**counts, "routed_experts": sglang(ids)}}


@pytest.mark.parametrize("allow_surplus", [False, True])
@pytest.mark.parametrize("start", [0, 1000])
def test_a_layout_that_is_too_small_is_no_surplus(allow_surplus, start):
    reply = generated(rows(300, GRANITE), start + 200, 101)
    with pytest.raises(rx.AlignmentError, match="layout") as caught:
        rx.from_response(reply, layout=rx.MoeLayout(20, 8, 32), start=start, allow_surplus=allow_surplus)
    assert (caught.value.expected, caught.value.got) == (300, 360)
    assert "allow_surplus" not in str(caught.value)


def test_a_short_reply_with_the_wrong_layout_is_not_advised_to_drop_rows():
    with pytest.raises(rx.AlignmentError, match="30 rows of 24 layers") as caught:
        rx.from_response(generated(rows(30, GRANITE), 23, 8), layout=rx.MoeLayout(20, 8, 32))
    assert caught.value.remedy == "layout"


def test_a_shapeless_form_may_have_32_rows_more_than_the_reply_states():
    options = {"layout": SMALL, "allow_surplus": True}
    assert_rows(rx.from_response(generated(R[:37], 3, 3), **options), with_filler(R[:5]), padding=1)
    with pytest.raises(rx.AlignmentError, match="at most 32"):
        rx.from_response(generated(R[:38], 3, 3), **options)
    assert_rows(rx.from_response(generated(R, 3, 78), completion_len=3, **options), with_filler(R[:5]), padding=1)


@pytest.mark.parametrize(
    ("reply", "start"),
    [(chat(4, 3, split(R[:8])), None), (chat(4, 3, split(R[3:6])), 3), (chat(1, 3, split(R[:3])), None)],
)
@pytest.mark.parametrize("options", [{}, {"allow_surplus": True, "on_missing": "fill"}])
def test_int16_rows_that_may_begin_in_the_prompt_are_no_completion_part(reply, start, options):
    with pytest.raises(rx.AlignmentError, match="ambiguous") as caught:
        rx.from_response(reply, start=start, **options)
    assert caught.value.remedy is None


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (chat(3, 3, vllm(R[:50])), {}),  # far more rows than a draft has
        (chat(2, 9, vllm(R[:4])), {}),  # more absent rows than the prompt has
        (chat(9, 3, split(R[7:11])), {"on_missing": "fill"}),  # may be rows from a start that was not passed
    ],
)
def test_no_advice_where_it_could_only_shift_rows(reply, options):
    with pytest.raises(rx.AlignmentError) as caught:
        rx.from_response(reply, **options)
    assert caught.value.remedy is None


def vllm_stream(request, ids):
    first = {"index": 0, "token_ids": [4, 5], "finish_reason": None}
    last = {"index": 0, "token_ids": [6], "finish_reason": "stop", "routed_experts": vllm(ids)}
    return [{"request_id": request, "choices": [choice], "usage": {"prompt_tokens": 3}} for choice in (first, last)]


def generate_stream(request, ids):
    counts = {"id": request, "prompt_tokens": 3}
    last = {**counts, "completion_tokens": 3, "finish_reason": {"type": "stop"}, "routed_experts": vllm(ids)}
    return [{"meta_info": {**counts, "completion_tokens": 2, "finish_reason": None}}, {"meta_info": last}]


def chat_stream(request, ids):
    return [
        {"id": request, "choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": None}]},
        {"id": request, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        {"id": request, "choices": [], "sglext": {"routed_experts": vllm(ids)}},
        {"id": request, "choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 3}},
    ]


@pytest.mark.parametrize("stream", [vllm_stream, generate_stream, chat_stream])
@pytest.mark.parametrize("requests", [("a", "b"), ("a", "a"), (None, None)])
def test_two_streams_are_refused(stream, requests):
    first, second = stream(requests[0], R[:5]), stream(requests[1], OTHER[:5])
    assert_rows(rx.from_stream(first), with_filler(R[:5]), padding=1)
    for call in each_way(first + second):
        with pytest.raises(rx.FormatError, match="expected one stream"):
            call()


@pytest.mark.parametrize("stream", [vllm_stream, generate_stream, chat_stream])
def test_a_stream_that_was_cut_and_then_retried_is_refused(stream):
    with pytest.raises(rx.FormatError, match="expected one stream"):
        rx.from_stream(stream("a", R[:5])[:1] + stream("b", OTHER[:5]))


def test_an_empty_last_chunk_may_have_its_own_id():
    usage = {"request_id": "b", "choices": [{"index": 0, "delta": {}, "finish_reason": None}]}
    assert_rows(rx.from_stream([*vllm_stream("a", R[:5]), usage]), with_filler(R[:5]), padding=1)


@pytest.mark.parametrize("options", [{}, {"allow_surplus": True}, {"on_missing": "fill"}])
@pytest.mark.parametrize("form", [lambda start, end: vllm(R[start:end]), lambda a, b: prime(R[a:b], start=a)])
def test_chunks_that_each_hold_their_own_rows(form, options):
    chunks = [
        {"prompt_token_ids": [1, 2, 3], "choices": [{"index": 0, "token_ids": [4], "routed_experts": form(*span)}]}
        for span in ((0, 3), (3, 4), (4, 5))
    ]
    for call in each_way(chunks, **options):
        with pytest.raises(rx.AlignmentError, match="several chunks") as caught:
            call()
        assert caught.value.remedy is None


def test_chunks_that_each_repeat_the_rows_so_far():
    chunks = [generated(R[: 2 + count], 3, count) for count in (1, 2, 3)]
    assert_rows(rx.from_stream(chunks, layout=SMALL), with_filler(R[:5]), padding=1)
