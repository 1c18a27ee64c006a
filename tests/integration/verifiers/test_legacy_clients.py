"""The chat, completions and renderer clients that verifiers had before 0.4."""

import json
from pathlib import Path

import msgpack
import numpy as np
import pytest
from conversation import RENDERER, UNSET_KEY_VARIABLE
from datasets import Dataset
from engine import FORMS, SHAPED_FORMS, read_prime
from installed import HAS_LEGACY_RENDERER_CLIENT, legacy

import verifiers as vf
from routed_experts import AlignmentError, FormatError, MoeLayout
from routed_experts.verifiers import install

resolve_client = legacy("clients").resolve_client
ModelError = legacy("errors").ModelError
ClientConfig, UserMessage = legacy("types").ClientConfig, legacy("types").UserMessage
parse_response_tokens = legacy("utils.response_utils").parse_response_tokens
msgpack_encoder = legacy("utils.serve_utils").msgpack_encoder

CLIENTS = ["openai_chat_completions", "openai_completions", *["renderer"] * HAS_LEGACY_RENDERER_CLIENT]
REPLIES = Path(__file__).parents[2] / "data" / "replies"


@pytest.fixture
def client_config(engine, tokenizer_folder):
    return lambda client_type: ClientConfig(
        client_type=client_type,
        api_base_url=engine.url,
        api_key_var=UNSET_KEY_VARIABLE,
        renderer_config=RENDERER,
        renderer_model_name=tokenizer_folder,
        extra_headers={"X-Run": "seven"},
        max_retries=0,
    )


@pytest.fixture
def ask(client_config):
    async def run(client_type, **extra_body):
        client = resolve_client(client_config(client_type))
        try:
            prompt = [UserMessage(content="What day is it?")]
            return await client.get_response(prompt, "moe", {"extra_body": extra_body}, state={"trajectory": []})
        finally:
            await client.close()

    return run


def assert_exact_payload(tokens, engine, start=0):
    payload = tokens["routed_experts"]
    assert set(payload) == {"data", "shape", "start", "dtype"}
    assert payload["start"] == start
    expected = engine.routing(tokens["prompt_ids"] + tokens["completion_ids"])
    np.testing.assert_array_equal(read_prime(payload), expected[start : None if tokens.get("is_truncated") else -1])


@pytest.mark.parametrize(("start", "honours_start"), [(0, True), (4, True), (4, False)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("client_type", [*CLIENTS, "openai_chat_completions_token"])
async def test_every_form(engine, ask, client_type, form, start, honours_start):
    engine.form, engine.honours_start, engine.num_experts = form, honours_start, 512
    if form not in SHAPED_FORMS:
        install(layout=MoeLayout(engine.layers, engine.top_k, engine.num_experts))
    tokens = (await ask(client_type, routed_experts_prompt_start=start)).message.tokens
    assert isinstance(tokens.routed_experts["data"], memoryview)
    assert_exact_payload(tokens, engine, start)


@pytest.mark.parametrize(("num_experts", "dtype"), [(256, "uint8"), (257, "uint16")])
@pytest.mark.parametrize("form", ["prime", "vllm", "split"])
@pytest.mark.parametrize("client_type", CLIENTS)
async def test_a_layout_fixes_the_type(engine, ask, client_type, form, num_experts, dtype):
    engine.form, engine.num_experts, engine.narrow_below = form, 512, 10_000
    install(layout=MoeLayout(engine.layers, engine.top_k, num_experts))
    tokens = (await ask(client_type)).message.tokens
    assert tokens.routed_experts["dtype"] == dtype
    assert_exact_payload(tokens, engine)


@pytest.mark.parametrize(("requested", "start"), [(4, 4), (-1, 10)])
async def test_sglangs_start(engine, ask, requested, start):
    engine.form = "sglang"
    install(layout=MoeLayout(engine.layers, engine.top_k, engine.num_experts))
    response = await ask("openai_chat_completions", routed_experts_start_len=requested)
    assert_exact_payload(response.message.tokens, engine, start)


@pytest.mark.parametrize("form", ["split", "prime", "nemo"])
@pytest.mark.parametrize("client_type", CLIENTS)
async def test_missing_rows_one_token_and_escapes(engine, ask, client_type, form):
    engine.form, engine.missing, engine.completion = form, (0, 2), engine.completion[:1]
    engine.rewrite = lambda body: body.replace(b"/", rb"\/")
    assert_exact_payload((await ask(client_type)).message.tokens, engine)


@pytest.mark.parametrize("client_type", CLIENTS)
async def test_routing_off(engine, ask, client_type):
    engine.form = None
    tokens = await parse_response_tokens(await ask(client_type), 5)
    assert len(tokens["prompt_ids"]) == 5
    assert tokens["routed_experts"] is None


@pytest.mark.parametrize(
    ("client_type", "name"),
    [
        ("openai_chat_completions", "vllm_tiny300_chat"),
        ("openai_chat_completions", "vllm_granite_chat"),
        ("openai_completions", "vllm_granite_completions"),
    ],
)
async def test_recorded_replies(engine, ask, client_type, name):
    reply = json.loads((REPLIES / f"{name}.json").read_bytes())
    choice = reply["choices"][0]
    # verifiers keeps tokens only if there are logprobs, and not every recorded request asked for them.
    choice["logprobs"] = choice["logprobs"] or {"token_logprobs": [-1.0] * len(choice["token_ids"])}
    engine.rewrite = lambda _: json.dumps(reply).encode()
    payload = (await ask(client_type)).message.tokens.routed_experts
    np.testing.assert_array_equal(read_prime(payload), np.load(REPLIES / f"{name}.0.npy"))


@pytest.mark.parametrize("form", ["split", "vllm", "prime"])
@pytest.mark.parametrize("client_type", CLIENTS)
async def test_bad_routing_is_the_cause_of_a_model_error(engine, ask, client_type, form):
    engine.form, engine.extra_rows = form, -1
    with pytest.raises(ModelError) as caught:
        await ask(client_type)
    assert isinstance(caught.value.__cause__, AlignmentError)
    engine.extra_rows, engine.rewrite = (
        0,
        lambda body: body.replace(b'"data":"', b'"data":"!').replace(b"k05VTVBZ", b"k05VTVBZ!"),
    )
    with pytest.raises(ModelError) as caught:
        await ask(client_type)
    assert isinstance(caught.value.__cause__, FormatError)


@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.parametrize(("form", "num_experts"), [("split", 256), ("vllm", 512), ("prime", 256)])
@pytest.mark.parametrize("client_type", CLIENTS)
async def test_max_seq_len_cuts_routing_with_the_tokens(engine, ask, client_type, form, num_experts, start):
    engine.form, engine.num_experts = form, num_experts
    response = await ask(client_type, routed_experts_prompt_start=start)
    whole = response.message.tokens
    payload, total = whole.routed_experts, len(whole.prompt_ids) + len(whole.completion_ids)
    for max_seq_len in range(1, total + 2):
        whole.routed_experts = payload  # each call moves it off the response
        tokens = await parse_response_tokens(response, max_seq_len)
        assert len(tokens["prompt_ids"]) + len(tokens["completion_ids"]) == min(total, max_seq_len)
        assert_exact_payload(tokens, engine, start)


class ThreeTurns(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        return [UserMessage(content="Go on.")]


@pytest.mark.skipif(not HAS_LEGACY_RENDERER_CLIENT, reason="the renderer client cannot be imported")
@pytest.mark.parametrize("max_seq_len", [None, 5, 40])
@pytest.mark.parametrize("form", ["split", "vllm", "prime"])
async def test_a_whole_rollout_crosses_msgpack(engine, client_config, form, max_seq_len):
    engine.form = form
    example = {"prompt": [{"role": "user", "content": "What day is it?"}], "example_id": 0}
    environment = ThreeTurns(dataset=Dataset.from_list([example]), max_turns=3, max_seq_len=max_seq_len)
    client = resolve_client(client_config("renderer"))
    state = await environment.rollout(example, client, "moe", {})
    await client.close()
    assert state["error"] is None
    packed = msgpack.packb([step["tokens"] for step in state["trajectory"]], default=msgpack_encoder)
    starts = [request["sampling_params"].get("routed_experts_prompt_start", 0) for request in engine.requests]
    assert len(starts) == 3
    assert starts[1] > 0
    for tokens, start in zip(msgpack.unpackb(packed), starts, strict=True):
        assert_exact_payload(tokens, engine, start)


@pytest.mark.parametrize("client_type", CLIENTS)
async def test_the_aiohttp_transport(engine, ask, client_config, client_type):
    from httpx_aiohttp import HttpxAiohttpClient

    install(transport="aiohttp")
    assert isinstance(resolve_client(client_config(client_type)).client._client, HttpxAiohttpClient)
    assert_exact_payload((await ask(client_type)).message.tokens, engine)
    assert engine.headers["x-run"] == "seven"
