"""Plays the harness: chats with a model through a real `InterceptionServer`."""

import re
from contextlib import asynccontextmanager
from functools import partial

import httpx
import numpy as np
import verifiers.v1 as vf
from engine import SHAPED_FORMS
from installed import BEFORE_0_3, IS_OLDEST
from renderers import Qwen3RendererConfig
from verifiers.v1.clients import ModelContext, TrainClientConfig, resolve_client
from verifiers.v1.interception.server import InterceptionServer, RolloutSession

from routed_experts import MoeLayout
from routed_experts.verifiers import install

TURNS = ("What day is it?", "And tomorrow?", "Thank you.")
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
    return vf.Trace(task=task) if BEFORE_0_3 else vf.Trace(agent=vf.AgentInfo(config=vf.AgentConfig()), task=task)


def _client_of(server, config):
    """One client for each config, which the server keeps by itself from 0.3 on."""
    clients, key = vars(server).setdefault("clients", {}), config.model_dump_json()
    return clients[key] if key in clients else clients.setdefault(key, resolve_client(config))


class Conversation:
    def __init__(self, server, http, config, sampling=None, **session_settings):
        self.trace = new_trace()
        self.messages = []
        client = _client_of(server, config) if BEFORE_0_3 else config
        context = ModelContext(model="moe", client=client, sampling=vf.SamplingConfig(**sampling or {}))
        registered = server.register(RolloutSession(ctx=context, trace=self.trace, **session_settings))
        secret, *others = [registered] if BEFORE_0_3 else registered
        self.end = partial(server.unregister, secret, *others)
        self._http = http
        self._request = {
            "url": f"http://127.0.0.1:{server.port}/v1/chat/completions",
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
        for client in vars(server).get("clients", {}).values() if BEFORE_0_3 else ():
            await client.close()


def assert_exact_routing(trace, engine):
    """Every row is its token's own, but for the last of each branch, which repeats the one before."""
    assert trace.branches
    for branch in trace.branches:
        expected = engine.routing(branch.token_ids)
        expected[-1] = expected[-2]
        np.testing.assert_array_equal(branch.routed_experts, expected)


def serve_form(engine, form):
    engine.form = form
    if form not in SHAPED_FORMS:
        install(layout=MoeLayout(engine.layers, engine.top_k, engine.num_experts))


def node_arrays(trace):
    return [node.routed_experts for node in trace.nodes if len(node.token_ids)]


async def assert_turn_fails_cleanly(chat, error, message):
    nodes = [node.model_dump() for node in chat.trace.nodes]
    reply = await chat.attempt("This turn fails.")
    assert reply.status_code == 502
    assert re.search(message, reply.text)
    assert IS_OLDEST or chat.trace.calls[-1].error.type == error  # 0.2.0 keeps no record of calls
    assert [node.model_dump() for node in chat.trace.nodes] == nodes
