"""From a reply to a token-aligned int16 array."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jiter
import numpy as np
import pytest

import peers
import workload
from routed_experts import from_response, loads, read
from workload import FORMS, LAYOUT, SIZES


def ours(reply, **options):
    return partial(from_response, reply, layout=LAYOUT, **options)


def best_peer(reply):
    return {"find": partial(peers.find_and_decode, reply.form, reply.body)}


def race_for(race, reply, contender, rivals, **settings):
    expected = reply.expected
    settings = workload.pacing(reply.tokens) | settings
    race(contender, rivals, is_right=lambda got: np.array_equal(got, expected), nbytes=expected.nbytes, **settings)


@pytest.mark.parametrize("tokens", SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_body(race, form, tokens):
    reply = workload.reply(form, tokens)
    race_for(race, reply, ours(reply.body), best_peer(reply) | {"threads=1": ours(reply.body, threads=1)})


@pytest.mark.parametrize("tokens", [2_048, 32_768])
@pytest.mark.parametrize("form", FORMS)
def test_parsed(race, form, tokens):
    reply = workload.reply(form, tokens)
    texts = [memoryview(text.encode()) for text in reply.texts]  # spares the peer a copy for each block
    rivals = {
        "blocks": partial(peers.decode_in_blocks, form, texts),
        "whole": partial(peers.pybase64_numpy, form, reply.parsed),
    }
    race_for(race, reply, ours(reply.parsed), rivals)


@pytest.mark.parametrize("tokens", [2_048, 32_768])
@pytest.mark.parametrize("form", FORMS)
def test_uint8(race, form, tokens):
    reply = workload.reply(form, tokens)
    race_for(race, reply, ours(reply.body, dtype="uint8"), {"int16": ours(reply.body)})


@pytest.mark.parametrize("form", FORMS)
def test_results_kept(race, form):
    reply = workload.reply(form, 32_768)
    workload.touch_memory()
    race_for(race, reply, ours(reply.body), best_peer(reply), keep=True)


def test_256_choices(race):
    reply = workload.reply("vllm", 512)
    choice = reply.parsed["choices"][0]
    body = workload.compact({**reply.parsed, "choices": [{**choice, "index": index} for index in range(256)]})

    def read_once():
        whole = read(body, layout=LAYOUT)
        return [whole.routing(index) for index in whole.choices]

    race(
        read_once,
        {"from_response for each": lambda: [ours(body, choice=index)() for index in range(256)]},
        is_right=lambda got: len(got) == 256 and all(np.array_equal(one, reply.expected) for one in got),
        nbytes=256 * reply.expected.nbytes,
        rounds=3,
    )


@pytest.mark.parametrize("form", FORMS)
def test_window_of_a_sixteenth(race, form):
    reply = workload.reply(form, 32_768)
    window = reply.expected[:2_048]
    race(
        ours(reply.parsed, max_seq_len=len(window)),
        {"whole": ours(reply.parsed)},
        is_right=lambda got: np.array_equal(got[: len(window)], window),
        nbytes=window.nbytes,
    )


@pytest.mark.parametrize("tokens", [32_768, 327_680])
def test_scaling(race, tokens):
    reply = workload.reply("split", tokens)
    race_for(race, reply, ours(reply.parsed), {"copy": reply.expected.copy})


@pytest.mark.parametrize("callers", [2, 4, 8])
def test_concurrent_callers(race, callers):
    reply, calls = workload.reply("split", 32_768), 32

    def from_all_threads(decode):
        def last_result(_):
            for _ in range(calls // callers - 1):
                decode()
            return decode()

        return list(pool.map(last_result, range(callers)))

    with ThreadPoolExecutor(callers) as pool:
        race(
            partial(from_all_threads, ours(reply.parsed)),
            {"threads=1": partial(from_all_threads, ours(reply.parsed, threads=1))},
            is_right=lambda results: all(np.array_equal(got, reply.expected) for got in results),
            nbytes=calls * reply.expected.nbytes,
        )


def test_loads_with_logprobs(race):
    parsed = json.loads(workload.reply("vllm", 32_768).body)
    choice = parsed["choices"][0]
    entries = [{"token_id": token, "logprob": -token / 7001, "rank": 1} for token in choice["token_ids"]]
    choice["logprobs"] = {"content": [{**entry, "top_logprobs": [entry]} for entry in entries]}
    body = workload.compact(parsed)
    race(
        partial(loads, body),
        {"jiter": partial(jiter.from_json, body), "json": partial(json.loads, body)},
        is_right=lambda got: got["choices"][0]["logprobs"] == choice["logprobs"],
        nbytes=len(body),
    )
