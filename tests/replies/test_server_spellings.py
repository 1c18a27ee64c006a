"""What each server sends is read, or refused by its true name. docs/limits.md cites each shape's source."""

import tracemalloc
from base64 import b64decode
from types import SimpleNamespace

import numpy as np
import pytest

import routed_experts as rx
from samples import assert_same_sample, assert_same_samples
from wire import SMALL, assert_rows, b64, body, chat, nemo, prime, rows, sglang, vllm, with_filler

R = rows(12)
OTHER = rows(12, seed=1)
WHOLE = with_filler(R[:5])
PROMPT, COMPLETION = [1, 2, 3], [4, 5, 6]
WRONG_USAGE = {"usage": {"prompt_tokens": 99, "completion_tokens": 99}}
MESSAGE = {"prompt_token_ids": PROMPT, "generation_token_ids": COMPLETION}
MEGATRON = {"moe_topk_indices": R[:5].tolist(), "prompt_moe_topk_indices": R[:3].tolist()}
ENGINE_DATA = {"prompt_token_ids": PROMPT, "completion_token_ids": COMPLETION}
REPLIES = {
    "megatron chat": {"choices": [{"index": 0, "message": MESSAGE, **MEGATRON}]},
    "megatron completions": {"choices": [{"index": 0, "text": "", **MESSAGE, **MEGATRON}]},
    "nemo": {"choices": [{"index": 0, "message": {**MESSAGE, "routed_experts": nemo(R[:5])}}]},
    "sglext": {
        "choices": [{"index": 0}],
        "sglext": {"routed_experts": sglang(R[:5]), "input_ids": PROMPT, "output_ids": [COMPLETION]},
    },
    "litellm": {
        "prompt_token_ids": PROMPT,
        "choices": [{"index": 0, "provider_specific_fields": {"token_ids": COMPLETION, "routed_experts": vllm(R[:5])}}],
    },
    "responses": {
        "object": "response",
        "error": None,
        "output": [{"type": "reasoning", "summary": []}, {"type": "message", **MESSAGE, "routed_experts": nemo(R[:5])}],
    },
    "dynamo": {
        "choices": [{"index": 0}],
        "nvext": {
            "routed_experts": prime(R[:5]),
            "token_ids": [0] * 7,
            "completion_token_ids": COMPLETION,
            "engine_data": {"prompt_token_ids": PROMPT},
        },
    },
    "dynamo engine_data": {
        "choices": [{"index": 0}],
        "nvext": {"engine_data": {**ENGINE_DATA, "routed_experts": prime(R[:5])}},
    },
}


def batch_line(reply, status=200, error=None):
    return {"id": "1", "custom_id": "a", "response": {"status_code": status, "body": reply}, "error": error}


@pytest.mark.parametrize("wrap", [dict, batch_line])
@pytest.mark.parametrize("name", REPLIES)
def test_routing_and_token_ids_are_found(name, wrap):
    reply = wrap({**REPLIES[name], **WRONG_USAGE})
    for response in (reply, body(reply)):
        assert_rows(rx.from_response(response, layout=SMALL), WHOLE, padding=1)
        read = rx.read(response, layout=SMALL)
        assert read.sample() == rx.Sample(PROMPT + COMPLETION, rx.RoutedExperts.from_numpy(WHOLE, padding=1))
        assert str(R[:3].tolist()) not in str(read.json())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (batch_line(None, 400, {"error": {"message": "too long", "code": 400}}), "reply: too long$"),
        ({"custom_id": "a", "response": None, "error": "no such URL"}, "no such URL"),
        (batch_line({"error": {"message": "overloaded"}}, 503), "overloaded"),
        (batch_line(None, 500), "500"),
    ],
)
def test_a_failed_line_of_a_batch(line, message):
    with pytest.raises(rx.FormatError, match=message):
        rx.from_response(body(line))


def test_each_item_of_a_response_that_was_sampled_is_a_choice():
    def item(prompt, sampled):
        ids = {"prompt_token_ids": prompt, "generation_token_ids": sampled}
        routing = R[: len(prompt) + len(sampled) - 1].tolist()
        content = [{"type": "output_text", "text": "a"}]
        return {**ids, "content": content, "generation_log_probs": [-0.5] * len(sampled), "routed_experts": routing}

    def wanted(prompt, sampled):
        routing = rx.RoutedExperts.from_numpy(with_filler(R[: len(prompt) + len(sampled) - 1]), padding=1)
        mask = np.arange(len(routing)) >= len(prompt)
        return rx.Sample(prompt + sampled, routing, generated=mask, logprobs=np.where(mask, -0.5, 0))

    turns = [(PROMPT, [4, 5]), ([*PROMPT, 4, 5, 6], [7, 8])]
    result = {"type": "function_call_output", "output": "42"}
    response = {"id": "a", "object": "response", "output": [item(*turns[0]), result, item(*turns[1])]}
    for source in (response, SimpleNamespace(**response), body(response), [body(response)]):
        assert_same_samples(rx.read(source).samples(), [wanted(*turn) for turn in turns])
    with pytest.raises(rx.FormatError, match="several requests"):
        rx.read([response, {**response, "id": "b"}])


@pytest.mark.parametrize("required", [False, True])
def test_routing_in_the_object_store_of_vllm_is_named(required):
    def reply(objects):
        choice = {"index": 0, "token_ids": COMPLETION, "routed_experts": None, "aux_objects": objects}
        return {"prompt_token_ids": PROMPT, "choices": [{**choice, "finish_reason": "stop"}]}

    stored = reply([["key", 0, 5]])
    for source in (stored, body(stored), [stored], b"data: %s\n\ndata: [DONE]\n\n" % body(stored)):
        with pytest.raises(rx.FormatError, match=r"choices\[0\].aux_objects: .* in a store"):
            rx.read(source).sample(required=required)
    assert [rx.from_response(body(reply(objects))) for objects in (None, [])] == [None, None]


def test_the_token_output_of_verl():
    output = SimpleNamespace(token_ids=COMPLETION, log_probs=[-1.0, -2.0, -3.0], routed_experts=R[:5], stop_reason=None)
    routing = rx.RoutedExperts.from_numpy(WHOLE, padding=1)
    wanted = rx.Sample(PROMPT + COMPLETION, routing, generated=[0, 0, 0, 1, 1, 1], logprobs=[0, 0, 0, -1, -2, -3])
    assert_same_sample(rx.read(output).sample(prompt_token_ids=PROMPT), wanted)


def test_sglext_has_output_ids_for_each_choice():
    sglext = {"input_ids": PROMPT, "output_ids": [COMPLETION, [7, 8]]}
    choices = [{"index": 0}, {"index": 1, "meta_info": {"routed_experts": sglang(OTHER[:4])}}]
    reply = body({"choices": choices, "sglext": {**sglext, "routed_experts": sglang(R[:5])}})
    assert_rows(rx.from_response(reply, layout=SMALL), WHOLE, padding=1)
    assert_rows(rx.from_response(reply, layout=SMALL, choice=1), with_filler(OTHER[:4]), padding=1)
    assert rx.read(reply, layout=SMALL).sample(1).token_ids.tolist() == [*PROMPT, 7, 8]


def test_sglext_may_stream_its_ids_after_its_routing():
    chunks = [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        {"choices": [], "sglext": {"routed_experts": sglang(R[:5])}},
        {"choices": [], "sglext": {"input_ids": PROMPT, "output_ids": [COMPLETION]}},
    ]
    assert_rows(rx.from_stream(chunks, layout=SMALL), WHOLE, padding=1)


def test_dynamo_streams_only_the_new_token_ids():
    chunks = [{"choices": [{"index": 0}], "nvext": {"completion_token_ids": [token]}} for token in COMPLETION]
    chunks[-1]["nvext"]["routed_experts"] = prime(R[:5])
    sample = rx.read(chunks).sample(prompt_token_ids=PROMPT)
    assert sample.token_ids.tolist() == PROMPT + COMPLETION
    assert_rows(sample.routing, WHOLE, padding=1)


def test_generate_with_text_is_no_batch_of_prompts():
    sent = [R[2:5], OTHER[2:5]]
    choices = [{"index": i, "text": "a", "token_ids": COMPLETION, "routed_experts": vllm(sent[i])} for i in (0, 1)]
    reply = {"output_mode": "text", "choices": choices, "usage": {"prompt_tokens": 3, "completion_tokens": 6}}
    for index in (0, 1):
        assert_rows(rx.from_response(reply, choice=index, start=2), with_filler(sent[index]), start=2, padding=1)
        assert_rows(rx.from_stream([reply], choice=index, start=2), with_filler(sent[index]), start=2, padding=1)


def request_output(*outputs):
    choices = [
        SimpleNamespace(index=i, token_ids=ids, routed_experts=sent, finish_reason=None if sent is None else "stop")
        for i, (ids, sent) in enumerate(outputs)
    ]
    return SimpleNamespace(request_id="a", prompt_token_ids=PROMPT, outputs=choices)


@pytest.mark.parametrize("allow_surplus", [False, True])
@pytest.mark.parametrize(
    ("steps", "tokens"),
    [
        ([[4], [4, 5], [4, 5, 6]], [4, 5, 6]),
        ([[4, 5, 6]] * 3, [4, 5, 6]),  # collected outputs share the engine's one list
        ([[4], [5], [6]], [4, 5, 6]),
        ([[4], [4], [4]], [4, 4, 4]),  # new tokens that happen to look cumulative
        ([[4], [4, 5]], [4, 4, 5]),
        ([[4], [4], [5]], [4, 4, 5]),
    ],
)
def test_in_process_outputs_count_each_token_once(steps, tokens, allow_surplus):
    chunks = [request_output((ids, None)) for ids in steps[:-1]] + [request_output((steps[-1], R[:5]))]
    assert_rows(rx.from_stream(chunks, allow_surplus=allow_surplus), WHOLE, padding=1)
    assert rx.read(chunks).sample(allow_surplus=allow_surplus).token_ids.tolist() == PROMPT + tokens


def test_without_routing_tokens_that_may_be_repeats_are_not_guessed():
    def ids_of(steps):
        ids = rx.read([request_output((ids, None)) for ids in steps]).completion_token_ids()
        return None if ids is None else ids.tolist()

    assert [ids_of([[4], [4]]), ids_of([[4], [4, 5]]), ids_of([[4], [4], [5]])] == [None, [4, 5], [4, 4, 5]]


@pytest.mark.parametrize("steps", [[[9], [9] * 3, [9] * 3], [[9], [9] * 2, [9] * 3], [[1, 2], [1, 2, 1, 2]]])
def test_without_routing_a_loop_of_tokens_is_called_ambiguous(steps):
    with pytest.raises(rx.AlignmentError, match="ambiguous"):
        rx.read([request_output((ids, None)) for ids in steps]).sample()


@pytest.mark.parametrize("is_cumulative", [False, True])
@pytest.mark.parametrize("lengths", [[1, 3, 3], [64] * 3, [64, 128, 500], [200] * 30])
def test_the_rows_decide_how_a_loop_of_tokens_was_streamed(lengths, is_cumulative):
    count = lengths[-1] if is_cumulative else sum(lengths)
    routing = rows(len(PROMPT) + count - 1)
    chunks = [request_output(([9] * length, None)) for length in lengths[:-1]]
    sample = rx.read([*chunks, request_output(([9] * lengths[-1], routing))]).sample()
    assert sample.token_ids.tolist() == PROMPT + [9] * count
    assert_rows(sample.routing, with_filler(routing), padding=1)


def test_a_long_cumulative_stream_needs_no_routing_even_in_a_loop():
    chunks = [request_output(([9] * length, None)) for length in range(1, 200)]
    chunks[-1].outputs[0].finish_reason = "length"
    assert rx.read(chunks).sample().token_ids.tolist() == PROMPT + [9] * 199


def test_a_cumulative_output_repeats_its_finished_choices():
    chunks = [request_output(([7], OTHER[:3]), (COMPLETION[:n], R[:5] if n == 3 else None)) for n in (1, 2, 3)]
    assert_rows(rx.from_stream(chunks), with_filler(OTHER[:3]), padding=1)
    assert_rows(rx.from_stream(chunks, choice=1), WHOLE, padding=1)


@pytest.mark.parametrize("steps", [[[4], [4, 5], [4, 5, 6]], [[4], [5], [6]]])
def test_sglang_streams_its_output_ids_either_way(steps):
    chunks = [{"output_ids": ids, "meta_info": {"completion_tokens": n}} for n, ids in enumerate(steps, 1)]
    assert rx.read(iter(chunks)).completion_token_ids().tolist() == COMPLETION


def test_output_ids_that_are_not_the_whole_completion_are_not_handed_out():
    chunks = [{"output_ids": [token], "meta_info": {"completion_tokens": n}} for token, n in ((4, 1), (6, 3))]
    assert rx.read(iter(chunks)).completion_token_ids() is None
    assert rx.read(chunks[1]).completion_token_ids() is None


@pytest.mark.parametrize(
    "key", ["00ffffffffffffffffffffffffffffffffffffff0100000001e1f505", "9F3C" * 8, "0a1b-2c3d-4e"]
)
@pytest.mark.parametrize("layout", [None, SMALL])
def test_a_store_key_is_named(key, layout):
    reply = body(chat(3, 3, key))
    for call in (lambda: rx.from_response(reply, layout=layout), lambda: rx.read(reply, layout=layout).routing()):
        with pytest.raises(rx.FormatError, match="may be a handle"):
            call()


def test_ids_whose_base64_is_all_hex_digits_are_no_key():
    assert not np.asarray(rx.decode(b64(bytes(24)), layout=SMALL)).any()


DENSE_FIRST = rx.MoeLayout(3, 4, 200, dense_layers=(0,))
UINT16_FORMS = [np.asarray, np.ndarray.tolist, lambda ids: vllm(ids, "uint16"), lambda ids: prime(ids, "uint16")]


@pytest.mark.parametrize("dtype", ["int16", "uint8"])
@pytest.mark.parametrize("form", UINT16_FORMS)
def test_65535_is_zero_in_a_dense_layer_only(form, dtype):
    ids = rows(1500, DENSE_FIRST)
    sent = ids.astype(np.uint16)
    sent[:, 0] = 65535
    options = {"layout": DENSE_FIRST, "dtype": dtype}
    reply = chat(1500, 1, form(sent))
    response = reply if form is np.asarray else body(reply)
    assert_rows(rx.from_response(response, **options), with_filler(ids), padding=1)
    assert_rows(rx.read(response, **options).routing(), with_filler(ids), padding=1)
    with pytest.raises(rx.InvalidRoutingError, match=r"65535.*dense_layers"):
        rx.decode(form(sent))
    sent[700, 1, 2] = 65535
    with pytest.raises(rx.InvalidRoutingError, match="65535 at position 700, layer 1"):
        rx.decode(form(sent), **options)


@pytest.mark.parametrize("ids", [[[[65535, -1]]], [[[-1, 65535]]]])
def test_lists_cannot_mix_65535_with_missing_ids(ids):
    with pytest.raises(rx.InvalidRoutingError, match="65535"):
        rx.decode(ids)


@pytest.mark.parametrize("as_rows", [False, True])
def test_an_array_above_max_bytes_is_refused_before_it_is_copied(as_rows):
    array = np.broadcast_to(np.ones((100, 100), np.int64), (1000, 100, 100))
    payload = list(array) if as_rows else array
    tracemalloc.start()
    try:
        with pytest.raises(rx.LimitError):
            rx.decode(payload, max_bytes=1000)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("as_buffer", [bytes, bytearray, memoryview])
@pytest.mark.parametrize("layout", [None, SMALL])
def test_a_npy_file_that_is_not_base64(as_buffer, layout):
    file = b64decode(vllm(R[:5], "uint16"))
    assert_rows(rx.decode(as_buffer(file), layout=layout), R[:5])
    assert_rows(rx.from_response(chat(3, 3, as_buffer(file)), layout=layout), WHOLE, padding=1)
    with pytest.raises(rx.FormatError, match="takes 20 bytes, got 19"):
        rx.decode(as_buffer(file[:-1]), layout=layout)
