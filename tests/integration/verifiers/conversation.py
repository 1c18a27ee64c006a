"""Plays the harness: chats with a model through a real `InterceptionServer`."""

from contextlib import asynccontextmanager
from functools import partial

import httpx
import numpy as np
import verifiers.v1 as vf
from renderers import Qwen3RendererConfig
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.interception.server import InterceptionServer
from verifiers.v1.session import RolloutSession

UNSET_KEY_VARIABLE = "ROUTED_EXPERTS_TEST_KEY"
# Keeping all reasoning lets a turn extend the last one's tokens, and only then is a start requested.
RENDERER = Qwen3RendererConfig(thinking_retention="all")


def train_config(url, tokenizer_folder, **settings):
    return TrainClientConfig(
        base_url=url,
        api_key_var=UNSET_KEY_VARIABLE,
        renderer=RENDERER,
        renderer_model_name=tokenizer_folder,
        **settings,
    )


def new_trace():
    task = vf.TraceTask(type="Task", data=vf.TaskData(idx=0, prompt="chat"))
    return vf.Trace(agent=vf.AgentInfo(config=vf.AgentConfig()), task=task)


class Conversation:
    def __init__(self, server, http, config, sampling=None, **session_settings):
        self.trace = new_trace()
        self.messages = []
        context = ModelContext(model="moe", client=config, sampling=vf.SamplingConfig(**sampling or {}))
        secret, state_secret = server.register(RolloutSession(ctx=context, trace=self.trace, **session_settings))
        self.end = partial(server.unregister, secret, state_secret)
        self._http = http
        self._request = {
            "url": f"{server.base_url}/v1/chat/completions",
            "headers": {"Authorization": f"Bearer {secret}"},
        }

    async def attempt(self, text):
        """One turn. The history grows only if it succeeds."""
        messages = [*self.messages, {"role": "user", "content": text}]
        reply = await self._http.post(json={"model": "moe", "messages": messages}, **self._request)
        if reply.is_success:
            self.messages = [*messages, reply.json()["choices"][0]["message"]]
        return reply

    async def say(self, *texts):
        for text in texts:
            reply = await self.attempt(text)
            assert reply.is_success, reply.text


@asynccontextmanager
async def intercepting():
    """Yields the first two arguments of `Conversation`."""
    async with InterceptionServer() as server, httpx.AsyncClient(timeout=60, trust_env=False) as http:
        yield server, http


def assert_exact_routing(trace, engine):
    """Every row is its token's own, but for the last of each branch, which repeats the one before."""
    assert trace.branches
    for branch in trace.branches:
        expected = engine.routing(branch.token_ids)
        expected[-1] = expected[-2]
        np.testing.assert_array_equal(branch.routed_experts, expected)
