"""Bodies recorded from vLLM 0.35, through `generate` and into a trace."""

import json
from pathlib import Path

import numpy as np
import pytest
import verifiers.v1 as vf
from conversation import new_trace
from openai import AsyncOpenAI
from renderers import Qwen3RendererConfig, create_renderer
from renderers.client import generate
from verifiers.v1.clients.train import response_from_generate
from verifiers.v1.graph import prepare_turn

from routed_experts import AlignmentError, from_response

REPLIES = Path(__file__).parents[2] / "data" / "replies"
PROMPT_LEN = 46


@pytest.fixture
def replay(engine, tokenizer):
    async def run(body, prompt_len=PROMPT_LEN, **sampling):
        engine.rewrite = lambda _: body
        async with AsyncOpenAI(base_url=engine.url, api_key="none") as client:
            renderer = create_renderer(tokenizer, Qwen3RendererConfig())
            request = {"messages": [], "model": "moe", "prompt_ids": [300] * prompt_len, "sampling_params": sampling}
            return await generate(client=client, renderer=renderer, **request)

    return run


def commit(trace, result):
    prepare_turn(trace, [vf.UserMessage(content="Hello")]).commit(response_from_generate(result, "moe"))


@pytest.mark.parametrize("name", ["vllm_granite_generate", "vllm_tiny300_generate"])
async def test_rows_match_the_router_hooks(replay, name):
    result = await replay((REPLIES / f"{name}.json").read_bytes())
    expected = np.load(REPLIES / f"{name}.0.npy")
    np.testing.assert_array_equal(from_response(result, pad=None), expected)
    commit(trace := new_trace(), result)
    np.testing.assert_array_equal(trace.branches[0].routed_experts, [*expected, expected[-1]])


async def test_a_commit_without_the_client_is_checked_too(replay):
    result = await replay((REPLIES / "vllm_granite_generate.json").read_bytes(), PROMPT_LEN + 1)
    trace = new_trace()
    with pytest.raises(AlignmentError):
        commit(trace, result)
    assert trace.nodes == []


async def test_zero_rows(replay):
    reply = json.loads((REPLIES / "vllm_granite_generate_zero_rows.json").read_bytes())
    choice = reply["choices"][0]
    choice["logprobs"] = {"content": [{"token_id": choice["token_ids"][0], "logprob": -1.0}]}
    result = await replay(json.dumps(reply).encode(), routed_experts_prompt_start=PROMPT_LEN)
    assert response_from_generate(result, "moe").tokens.routed_experts["shape"] == [0, 24, 8]
    commit(trace := new_trace(), result)
    assert trace.branches[0].routed_experts is None
