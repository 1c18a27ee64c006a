"""What docs/servers.md says of vLLM's routes."""

import json
from urllib.request import Request, urlopen

import pytest

import routed_experts as rx

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
QUESTION = "why is the sky blue?"


@pytest.fixture
def post(url):
    def send(path, request):
        with urlopen(Request(url + path, json.dumps(request).encode(), {"Content-Type": "application/json"})) as reply:
            return reply.read()

    return send


@pytest.fixture
def ask(post, encode):
    """Asks a route for two completions, with their token ids and logprobs."""

    def send(path, question=QUESTION, stream=False, **sampling):
        sampling = {"n": 2, "max_tokens": 24} | sampling
        requests = {
            CHAT: {"messages": [{"role": "user", "content": question}], "logprobs": True, **sampling},
            COMPLETIONS: {"prompt": encode(question), "logprobs": 1, **sampling},
            GENERATE: {"token_ids": encode(question), "sampling_params": {"logprobs": 0, **sampling}},
        }
        return post(path, requests[path] | {"return_token_ids": True, "stream": stream})

    return send


@pytest.mark.parametrize(("path", "stream"), [(CHAT, False), (COMPLETIONS, False), (GENERATE, False), (GENERATE, True)])
@pytest.mark.parametrize("start", [0, 5])
def test_every_choice_has_the_routers_experts(ask, truth, layout, path, stream, start):
    body = ask(path, stream=stream, routed_experts_prompt_start=start)
    samples = rx.read(body, layout=layout).samples(start=start, required=True)
    truth.assert_right(samples, start)
    truth.assert_each_sampled_token_is_trained_once(samples)


def test_a_prompt_that_runs_in_chunks_and_then_comes_from_the_prefix_cache(ask, truth):
    replies = [rx.read(ask(CHAT, "name a river. " * 80, n=1)) for _ in range(2)]
    first, second = (reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert first == 0
    assert second > 256
    truth.assert_right([reply.sample() for reply in replies])


def test_several_prompts_in_one_request(post, encode, truth):
    prompts = [encode(QUESTION), encode("go on")]
    request = {"prompt": prompts, "n": 2, "max_tokens": 8, "logprobs": 0, "return_token_ids": True}
    samples = rx.read(post(COMPLETIONS, request)).samples()
    truth.assert_right(samples)
    truth.assert_each_sampled_token_is_trained_once(samples)


@pytest.mark.parametrize("ending", [{"max_tokens": 1}, {"stop": ["\n"]}])
def test_a_completion_that_ends_early(ask, truth, ending):
    truth.assert_right(rx.read(ask(CHAT, **ending)).samples())


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_these_streams_carry_no_routing(ask, truth, path):
    reply = rx.read(ask(path, stream=True))
    truth.assert_each_sampled_token_is_trained_once(reply.samples())
    with pytest.raises(rx.MissingRoutingError):
        reply.samples(required=True)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, GENERATE])
def test_a_start_that_the_reader_is_not_told_of_is_refused(ask, path):
    with pytest.raises(rx.AlignmentError):
        rx.read(ask(path, routed_experts_prompt_start=5)).samples()


def test_the_generate_route_ignores_a_start_outside_its_sampling_params(post, encode, truth):
    sampling = {"max_tokens": 4, "logprobs": 0}
    request = {"token_ids": encode(QUESTION), "sampling_params": sampling, "routed_experts_prompt_start": 5}
    truth.assert_right(rx.read(post(GENERATE, request)).samples(prompt_token_ids=encode(QUESTION)), start=0)


def test_hidden_reasoning_is_named_as_the_cause_of_missing_token_ids(ask):
    with pytest.raises(rx.AlignmentError, match="include_reasoning"):
        rx.read(ask(CHAT, include_reasoning=False)).samples()


def test_tokenize_agrees_with_chat_only_if_the_key_is_reasoning(post):
    def agree(key):
        answer = {"role": "assistant", key: "well", "content": "3"}
        messages = [
            {"role": "user", "content": QUESTION},
            answer,
            {"role": "tool", "content": "4", "tool_call_id": "a"},
        ]
        reply = json.loads(post(CHAT, {"messages": messages, "max_tokens": 1, "return_token_ids": True}))
        return json.loads(post("/tokenize", {"messages": messages}))["tokens"] == reply["prompt_token_ids"]

    assert agree("reasoning")
    assert not agree("reasoning_content")
