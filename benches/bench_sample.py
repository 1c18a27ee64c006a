"""The headline: from body bytes to token ids, logprobs and routing, by the README's own call."""

from functools import partial

import numpy as np
import pytest

import peers
import workload
from routed_experts import read
from workload import FORMS, LAYOUT, SIZES


def race_sample(race, reply, rival, **settings):
    body, prompt_len = reply.body, reply.prompt_len
    prompt = np.array(reply.token_ids[:prompt_len], np.int32) if reply.form == "sglang" else None

    def ours(**options):
        sample = read(body, layout=LAYOUT, **options).sample(prompt_token_ids=prompt)
        return sample.token_ids, sample.logprobs, sample.routing

    def is_right(got):
        tokens, logprobs, routing = got
        is_same = tokens.tolist() == reply.token_ids and logprobs[-len(reply.values) :].tolist() == reply.values
        return is_same and np.array_equal(routing, reply.expected)

    rivals = {"peer": partial(rival, reply.form, body, prompt)}
    if rival is peers.msgspec_sample:
        # The floor is handed everything decoded and parsed, and only converts the ids from their wire type to int16.
        tokens, logprobs = np.array(reply.token_ids), np.array(reply.values)
        sent = reply.expected.astype(peers.WIRE_TYPES[reply.form])
        rivals["floor"] = lambda: (tokens, logprobs, sent.astype(np.int16))
        if reply.tokens >= 8_192:
            rivals["threads=1"] = partial(ours, threads=1)
    race(ours, rivals, is_right=is_right, nbytes=reply.expected.nbytes, **workload.pacing(reply.tokens) | settings)


@pytest.mark.parametrize("tokens", SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_sample(race, form, tokens):
    race_sample(race, workload.reply(form, tokens, True), peers.msgspec_sample)


@pytest.mark.parametrize("script", ["chinese", "escapes"])
def test_other_tokens(race, script):
    race_sample(race, workload.reply("vllm", 2_048, True, script), peers.msgspec_sample)


@pytest.mark.parametrize(("form", "tokens"), [*((form, 32_768) for form in FORMS), ("vllm", 131_072)])
def test_samples_kept(race, form, tokens):
    """No result is dropped, so neither side can reuse the memory of an earlier one."""
    reply = workload.reply(form, tokens, True)
    workload.touch_memory()
    # All the results together must fit in the memory that was just touched.
    race_sample(race, reply, peers.msgspec_sample, keep=True, rounds=2**19 // tokens - 1)


@pytest.mark.parametrize("tokens", [512, 8_192, 131_072])
@pytest.mark.parametrize("form", ["vllm", "sglang"])
def test_frameworks_today(race, form, tokens):
    """A race of its own, because this peer's garbage would leave the best one with cold caches and fresh pages."""
    race_sample(race, workload.reply(form, tokens, True), peers.frameworks_sample, rounds=5)
