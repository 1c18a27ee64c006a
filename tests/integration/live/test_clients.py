"""The recipes of docs/clients.md, as they are written there."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import httpx
import numpy as np
import openai
import pytest

PAGE = Path(__file__).parents[3] / "docs" / "clients.md"
QUESTION = "why is the sky blue?"
MESSAGES = [{"role": "user", "content": QUESTION}]
TURNS = 4


@pytest.fixture(scope="module")
def page():
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL):
        exec(code, names)
    return SimpleNamespace(**names)


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, timeout=120) as client:
        yield client


@pytest.fixture
def run(page, url, layout):
    """Runs one of the recipes that send token ids."""

    async def in_a_session(recipe, *arguments):
        async with aiohttp.ClientSession() as session:
            return await recipe(session, url, page.vllm_request, layout, *arguments)

    return lambda *arguments: asyncio.run(in_a_session(*arguments))


def environment(answer, end):
    """Gives the same answer after every turn but the last."""
    answers = iter([answer] * (TURNS - 1))
    return lambda _: next(answers, end)


def test_one_question(page, client, model, layout, truth):
    truth.assert_right([page.answer(client, model, QUESTION, layout)])


def test_a_group_and_its_batch(page, run, encode, layout, truth):
    samples, batch = page.to_batch(run(page.group, encode(QUESTION), 8), layout, score=len)
    truth.assert_right(samples)
    truth.assert_each_sampled_token_is_trained_once(samples)
    experts_of = {tuple(each.token_ids): each.experts for each in truth.generations()}
    for sample, ids, mask in zip(samples, batch.ids, batch.mask, strict=True):
        experts = np.array(experts_of[tuple(sample.token_ids)])
        assert ids[mask][:, -3:].tolist() == experts[:, 1:].tolist()


def test_a_group_of_a_long_prompt(page, run, encode, truth):
    samples = run(page.group_of_long_prompt, encode("go on. " * 90), 8)
    assert len(samples) == 8
    truth.assert_right(samples)


def test_an_episode_of_token_ids(page, run, encode, truth):
    samples = run(page.rollout, encode(QUESTION), environment(encode("go on"), end=None))
    assert (len(truth.generations()), len(samples)) == (TURNS, 1)
    truth.assert_right(samples)
    truth.assert_each_sampled_token_is_trained_once(samples)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_episodes_of_chat_messages(page, client, model, layout, truth, role):
    """Qwen3's template drops earlier reasoning when a user speaks, and keeps it when a tool does."""
    answer = {"role": role, "content": "higher"} | ({"tool_call_id": "call"} if role == "tool" else {})
    episodes = [page.chat_episode(client, model, MESSAGES, layout, environment([answer], end=[])) for _ in range(4)]
    samples = [sample for episode in episodes for sample in episode]
    truth.assert_right(samples)
    truth.assert_each_sampled_token_is_trained_once(samples)
    # The model sometimes writes what the template does not render alike, so not every episode is typical.
    lengths = [len(episode) for episode in episodes]
    if role == "user":
        assert max(lengths) == TURNS
    else:
        assert min(lengths) < TURNS


def test_the_openai_sdk(page, url, model, layout, truth):
    async def ask_async():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            return await page.ask_async(client, model, MESSAGES, layout)

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        replies = [page.ask(client, model, MESSAGES, layout), asyncio.run(ask_async())]
    truth.assert_right([reply.sample() for reply in replies])
