"""Runs the functions of docs/clients.md, and the client examples, against a loopback server."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import httpx
import numpy as np
import openai
import pytest
from loopback import CONFIG, LAYOUT, THOUGHT, completion_for, logprob_of, routing_for, serving, template

import routed_experts as rx
from wire import assert_rows, with_filler

ROOT = Path(__file__).parents[2]
QUESTION = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def page():
    names = {}
    text = (ROOT / "docs" / "clients.md").read_text(encoding="utf-8")
    for code in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(code, names)
    return SimpleNamespace(**names)


@pytest.fixture(params=["vllm", "sglang"])
def server(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(request.param) as (url, starts):
        yield SimpleNamespace(name=request.param, url=url, starts=starts)


def assert_sample(sample, tokens):
    assert sample.token_ids.tolist() == tokens
    assert_rows(sample.routing, with_filler(routing_for(tokens)), padding=1)


def assert_generated(sample, positions):
    assert np.flatnonzero(sample.generated).tolist() == positions
    assert np.array_equal(sample.logprobs, np.where(sample.generated, logprob_of(sample.token_ids), 0))


def answered(prompt, index=0):
    return prompt + completion_for(prompt, index)


def run_rollout(page, url, request, answers):
    async def run():
        async with aiohttp.ClientSession() as session:
            return await page.rollout(session, url, request, LAYOUT, [5, 6, 7], lambda _: next(answers, None))

    return asyncio.run(run())


def test_a_conversation_of_token_ids(page, server):
    (sample,) = run_rollout(page, server.url, getattr(page, f"{server.name}_request"), iter([[8, 9], [10]]))
    assert_sample(sample, answered([*answered([*answered([5, 6, 7]), 8, 9]), 10]))
    assert server.starts == [0, 6, 12]
    assert_generated(sample, [*range(3, 7), *range(9, 13), *range(14, 18)])


@pytest.mark.parametrize("recipe", ["group", "group_of_long_prompt"])
def test_groups_from_request_to_batch(page, server, recipe):
    async def steps(prompts):
        request = getattr(page, f"{server.name}_request")
        async with aiohttp.ClientSession() as session:
            return [await getattr(page, recipe)(session, server.url, request, LAYOUT, prompt, 3) for prompt in prompts]

    prompts = [list(range(1, length + 1)) for length in range(1, 21)]
    for prompt, samples in zip(prompts, asyncio.run(steps(prompts)), strict=True):
        assert len({id(sample.routing_parts[0]) for sample in samples}) == 1
        for index, sample in enumerate(samples):
            assert_sample(sample, answered(prompt, index))
        scored, batch = page.to_batch(samples, LAYOUT, len)
        assert [sample.extra for sample in scored] == [{"reward": 4}, {"reward": 5}, {"reward": 6}]
        assert np.array_equal(batch.generated, batch.position >= len(prompt))
        assert np.array_equal(batch.logprobs, np.where(batch.generated, logprob_of(batch.token_ids), 0))
    starts = [[0] if recipe == "group" else [0, len(prompt) - 1] for prompt in prompts]
    assert server.starts == [start for pair in starts for start in pair]


def test_an_error_body_is_quoted(page, server):
    with pytest.raises(rx.FormatError, match="no such route"):
        run_rollout(page, server.url, lambda *_: ("/elsewhere", {}), iter([]))


def run_chat(page, server, model):
    """An episode of three turns: its samples, and the assistant's messages."""
    said = []

    def environment(message):
        said.append(message)
        return QUESTION if len(said) < 3 else []

    with httpx.Client(base_url=server.url) as client:
        return page.chat_episode(client, model, QUESTION, LAYOUT, environment), said


def test_a_chat_episode_is_one_sample(page, server):
    (sample,), said = run_chat(page, server, "moe")
    assert_sample(sample, answered(template([*QUESTION, said[0], *QUESTION, said[1], *QUESTION])))
    assert_generated(sample, [*range(6, 10), *range(16, 20), *range(26, 30)])
    assert server.starts == [0, 9, 19]


def test_a_template_that_drops_reasoning_loses_no_sampled_token(page, server):
    samples, said = run_chat(page, server, "thinker")
    messages = list(QUESTION)
    for sample, message in zip(samples, said, strict=True):
        prompt = template(messages)
        assert_sample(sample, prompt + THOUGHT + completion_for(prompt))
        assert_generated(sample, list(range(len(prompt), len(sample))))
        messages += [message, *QUESTION]
    assert server.starts == [0, 6, 16]


def test_after_an_image_changed_all_rows_are_requested_again(page, server):
    trajectory, finished = rx.Trajectory(LAYOUT), []
    with httpx.Client(base_url=server.url) as client:
        message = page.chat_turn(client, "moe", QUESTION, LAYOUT, trajectory)
        trajectory = page.after_an_image_changed(trajectory, LAYOUT, finished)
        page.chat_turn(client, "moe", [*QUESTION, message, *QUESTION], LAYOUT, trajectory)
    assert server.starts == [0, 0]
    for sample, length in zip(finished + trajectory.samples(), [10, 20], strict=True):
        assert_generated(sample, list(range(length - 4, length)))


def test_one_question(page, server):
    with httpx.Client(base_url=server.url) as client:
        assert_sample(page.answer(client, "moe", "Why?", LAYOUT), answered(template(QUESTION)))


def test_the_openai_sdk(page, server):
    settings = {"base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0}

    async def ask_async():
        async with openai.AsyncOpenAI(**settings) as client:
            return await page.ask_async(client, "moe", QUESTION, LAYOUT)

    with openai.OpenAI(**settings) as client:
        replies = [page.ask(client, "moe", QUESTION, LAYOUT), asyncio.run(ask_async())]
        asked = {"model": "moe", "messages": QUESTION, "extra_body": page.WITH_ROUTING}
        raw = client.chat.completions.with_raw_response.create(**asked)
    for reply in replies:
        assert_sample(reply.sample(), answered(template(QUESTION)))
    with pytest.raises(rx.FormatError, match="Pass the HTTP response's body"):
        rx.from_response(raw)


def test_httpx_async_with_a_stream(page, server):
    async def ask():
        path, body = getattr(page, f"{server.name}_request")([5, 6, 7], 0)
        async with (
            httpx.AsyncClient() as client,
            client.stream("POST", server.url + path, json={**body, "stream": True}) as response,
        ):
            return await rx.aread(response.aiter_bytes(), layout=LAYOUT)

    assert_sample(asyncio.run(ask()).sample(prompt_token_ids=[5, 6, 7]), answered([5, 6, 7]))


def run_example(name, folder, *arguments):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    command = [sys.executable, ROOT / "examples" / name, *arguments, "--config", "config.json"]
    return subprocess.run(command, cwd=folder, env=os.environ, capture_output=True, text=True, timeout=120)


@pytest.mark.native
def test_the_aiohttp_example(server, tmp_path):
    (tmp_path / "questions.txt").write_text("Why?\n\ntoo long\nHow so?\n")
    result = run_example("aiohttp_client.py", tmp_path, server.url, "moe", "questions.txt", "-n", "2")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "the prompt is too long" in result.stderr
    prompts = [template([{"role": "user", "content": text}]) for text in ("Why?", "How so?")]
    wanted = [answered(prompt, index) for prompt in prompts for index in (0, 1)]
    for sample, tokens in zip(rx.load(tmp_path / "samples.parquet"), wanted, strict=True):
        assert_sample(sample, tokens)


@pytest.mark.native
def test_the_httpx_example(server, tmp_path):
    result = run_example("httpx_client.py", tmp_path, server.name, server.url, "5", "6", "7")
    assert result.returncode == 0, result.stderr
    (sample,) = rx.load(tmp_path / "sample.parquet")
    assert_sample(sample, answered([5, 6, 7]))
