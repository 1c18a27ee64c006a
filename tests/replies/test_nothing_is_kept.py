"""A `Reply` holds what it needs and not its body, and reading leaves the rest of the process as it was."""

import inspect
import sys
import tracemalloc

import numpy as np
import pytest

import routed_experts as rx
from wire import SMALL, WHOLE_FORMS, assert_rows, body, chat, prime, rows, sglang, split, vllm, with_filler

R = rows(30_000)
SHARED_PROMPT = chat(3, 3, split(R[3:5]), prompt=split(R[:3]))
SHARED_PROMPT["choices"].append({"index": 1, "token_ids": [4, 5], "routed_experts": split(R[9:10])})
REPLIES = {
    **{name: chat(1, len(R), write(R)) for name, write in WHOLE_FORMS.items()},
    "split": chat(3, len(R) - 2, split(R[3:]), prompt=split(R[:3])),
    "shared prompt": SHARED_PROMPT,
    "an id out of range": chat(1, len(R), prime(R + 100)),
    "damaged text": chat(1, len(R), vllm(R)[:-40] + "!" * 40),
    "another choice's": {"choices": [{"index": 0}, {"index": 1}], "nvext": {"routed_experts": vllm(R)}},
    "a repeated choice": {"choices": [{"index": 0, "routed_experts": vllm(R)}] * 2},
    "a damaged count": {"meta_info": {"prompt_tokens": "3", "routed_experts": sglang(R)}},
}


def outcomes(read):
    found = []
    for index in (0, 1):
        try:
            found.append(read(choice=index))
        except rx.RoutingError as error:
            found.append((type(error), str(error)))
    return found


@pytest.mark.parametrize("layout", [None, SMALL])
@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_lets_go_of_its_body_and_answers_the_same(name, layout):
    raw = body(REPLIES[name])
    before = sys.getrefcount(raw)
    reply = rx.read(raw, layout=layout)
    assert sys.getrefcount(raw) == before
    assert outcomes(reply.routing) == outcomes(rx.read(REPLIES[name], layout=layout).routing)
    assert reply.json() == rx.read(REPLIES[name]).json()


@pytest.mark.parametrize("name", ["vllm", "sglang", "prime", "nemo", "split"])
def test_the_routing_of_a_whole_body_is_decoded_once(name):
    reply = rx.read(body(REPLIES[name]), layout=SMALL)
    first, second = reply.routing(), reply.sample().routing
    assert_rows(first, with_filler(R), padding=1)
    assert np.shares_memory(np.asarray(first), np.asarray(second))


def test_a_cumulative_stream_takes_memory_that_grows_with_its_tokens():
    def chunk(count):
        ids = list(range(1000, 1000 + count))
        meta_info = {"prompt_tokens": 1, "completion_tokens": count, "finish_reason": None}
        return {"text": "word " * count, "output_ids": ids, "meta_info": meta_info}

    pieces = [b"data: %s\n\n" % body(chunk(count)) for count in range(1, 1_000)]
    tracemalloc.start()
    try:
        reply = rx.read(iter(pieces))
        assert tracemalloc.get_traced_memory()[1] < 20 * len(pieces[-1])
    finally:
        tracemalloc.stop()
    assert reply.json() == [chunk(999)]
    assert reply.completion_token_ids().tolist() == chunk(999)["output_ids"]


@pytest.mark.parametrize("public", [rx.Reply, rx.Reader, rx.read])
def test_tools_can_find_the_source(public):
    assert public.__name__ in inspect.getsource(public).splitlines()[0]
