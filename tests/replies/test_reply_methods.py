"""`Reply`: one reading of a reply, asked for its choices, samples, forms and JSON."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from openai.types.chat import ChatCompletion

import routed_experts as rx
from wire import (
    GRANITE,
    MANIFEST,
    SMALL,
    WHOLE_FORMS,
    assert_rows,
    body,
    chat,
    expected,
    rows,
    saved,
    vllm,
    with_filler,
)

R = rows(12)
SAVED = [entry for entry in MANIFEST if entry["choices"]]


def parsed(name):
    raw = saved(name)
    if name.endswith(".sse"):
        return [json.loads(line[5:]) for line in raw.splitlines() if line.startswith(b"data: {")]
    return json.loads(raw)


def blanked(value):
    if isinstance(value, dict):
        return {key: None if key.endswith("routed_experts") else blanked(member) for key, member in value.items()}
    return [blanked(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("entry", SAVED, ids=lambda entry: entry["body"])
def test_saved_reply(entry):
    name = entry["body"]
    layout = rx.MoeLayout(entry["layers"], entry["top_k"], entry["num_experts"], entry["dense_layers"])
    for source in (saved(name), parsed(name)):
        reply = rx.read(source, layout=layout)
        assert reply.choices == tuple(choice["index"] for choice in entry["choices"])
        is_cumulative = name == "sglang_granite_generate_stream.sse"
        assert reply.json() == blanked(parsed(name)[-1:] if is_cumulative else parsed(name))
        for choice in entry["choices"]:
            if choice["expected"]:
                index = choice["index"]
                routing = reply.routing(index, start=entry["start"], completion_len=choice["completion_len"])
                assert_rows(routing, expected(name, index), start=entry["start"], padding=1)
                assert reply.form(index) == name.partition("_")[0]
                ids = reply.completion_token_ids(index)
                assert ids is None or len(ids) == choice["completion_len"]


def test_json_of_objects():
    reply = parsed("vllm_granite_chat.json")
    assert rx.read(ChatCompletion.construct(**reply)).json() == blanked(reply)
    output = SimpleNamespace(outputs=[SimpleNamespace(text="a", routed_experts=R)])
    assert rx.read(output).json() == {"outputs": [{"text": "a", "routed_experts": None}]}


@pytest.mark.parametrize(
    ("form", "wire_dtype"),
    [("vllm", "uint8"), ("prime", "uint8"), ("sglang", "int32"), ("nemo", "int16"), ("lists", "int16")],
)
def test_the_form_is_known_without_a_layout(form, wire_dtype):
    reply = rx.read(body(chat(3, 3, WHOLE_FORMS[form](R[:5]))))
    assert (reply.form(), reply.wire_dtype()) == (form, wire_dtype)


def test_a_reply_without_routing():
    reply = rx.read(body(chat(2, 1)))
    assert (reply.routing(), reply.form(), reply.wire_dtype()) == (None, None, None)
    assert reply.sample() == rx.Sample([7, 7, 9], None)
    with pytest.raises(rx.MissingRoutingError):
        reply.sample(required=True)


def test_each_choice_is_looked_at_once():
    class Counting(dict):
        looks = 0

        def get(self, *args):
            Counting.looks += 1
            return super().get(*args)

    def looks_for(count):
        Counting.looks = 0
        choices = [Counting(index=index, token_ids=[4], routed_experts=vllm(R[:3])) for index in range(count)]
        reply = rx.read({"prompt_token_ids": [1, 2, 3], "choices": choices})
        assert all(len(reply.routing(index)) == 4 for index in reply.choices)
        return Counting.looks

    assert looks_for(256) == 64 * looks_for(4)


@pytest.mark.parametrize(("at_read", "at_call", "kept"), [(4, None, 4), (4, 5, 4), (4, 2, 2), (None, 2, 2)])
def test_the_smaller_window_holds(at_read, at_call, kept):
    reply = rx.read(body(chat(3, 3, vllm(R[:5]))), max_seq_len=at_read)
    assert_rows(reply.routing(max_seq_len=at_call), R[:kept])
    assert len(reply.sample(max_seq_len=at_call)) == kept


def test_a_window_that_ends_before_the_start():
    reply = rx.read(body(chat(4, 2, vllm(R[3:5]))))
    assert reply.sample(start=3, max_seq_len=2) == reply.sample(start=3)[:2]


def test_options_of_the_reading_cannot_change_afterwards():
    with pytest.raises(TypeError, match=r"'layout'.*read"):
        rx.read(chat(3, 3)).routing(layout=SMALL)


def test_a_sample_holds_the_prompt_and_the_completion():
    name = "sglang_granite_chat_token_ids.json"
    choice = parsed(name)["choices"][0]
    reply = rx.read(saved(name), layout=GRANITE)
    for given in (None, choice["prompt_token_ids"], np.array(choice["prompt_token_ids"])):
        sample = reply.sample(prompt_token_ids=given)
        assert sample.token_ids.tolist() == choice["prompt_token_ids"] + choice["response_token_ids"]
        assert_rows(sample.routing, expected(name), padding=1)


@pytest.mark.parametrize(("given", "facts"), [([7, 8, 7], (7, 8, 1)), ([7, 7], (3, 2, 2)), ([7] * 4, (3, 4, 3))])
def test_a_given_prompt_must_agree_with_the_reply(given, facts):
    with pytest.raises(rx.AlignmentError) as caught:
        rx.read(chat(3, 3, vllm(R[:5]))).sample(prompt_token_ids=given)
    assert (caught.value.expected, caught.value.got, caught.value.position) == facts


@pytest.mark.parametrize("payload", [None, vllm(R[:5])])
def test_a_prompt_that_the_reply_only_counts(payload):
    reply = rx.read({"choices": [{"token_ids": [4, 5, 6], "routed_experts": payload}], "usage": {"prompt_tokens": 3}})
    assert reply.prompt_token_ids() is None
    with pytest.raises(rx.AlignmentError, match="prompt_token_ids="):
        reply.sample()
    for given in ([1, 2], [1, 2, 3, 4]):
        with pytest.raises(rx.AlignmentError, match=f"3 prompt tokens, but {len(given)}"):
            reply.sample(prompt_token_ids=given, allow_surplus=True)
    routing = payload and rx.RoutedExperts.from_numpy(with_filler(R[:5]), padding=1)
    assert reply.sample(prompt_token_ids=[1, 2, 3]) == rx.Sample([1, 2, 3, 4, 5, 6], routing)


def test_a_sample_needs_the_completions_ids():
    with pytest.raises(rx.AlignmentError, match="return_token_ids"):
        rx.read(saved("vllm_granite_chat_no_token_ids.json")).sample(prompt_token_ids=[1] * 23)
