"""A `Reply` holds what it needs and not its body, and reading leaves the rest of the process as it was."""

import inspect
import sys
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import routed_experts as rx
from samples import assert_same_sample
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


def overwrite(value):
    """What a caller that reuses its buffers does to them."""
    if isinstance(value, (dict, SimpleNamespace)):
        for member in (value if isinstance(value, dict) else vars(value)).values():
            overwrite(member)
    elif isinstance(value, list):
        for item in value:
            overwrite(item)
        value[:] = [0] * len(value)
    elif isinstance(value, (np.ndarray, bytearray)):
        value[:] = np.zeros_like(value) if isinstance(value, np.ndarray) else b"A" * len(value)


def engine_output(kind, as_list, ids, routing):
    logprobs = [{token: {"logprob": -token / 8}} for token in ids]
    reason = None if routing is None else "stop"
    output = kind(index=0, token_ids=as_list(ids), logprobs=logprobs, routed_experts=routing, finish_reason=reason)
    return kind(request_id="a", prompt_token_ids=as_list([1, 2, 3]), outputs=[output])


BUFFERS = {
    "array": np.copy,
    "lists": np.ndarray.tolist,
    "an array for each token": lambda ids: list(ids.copy()),
    "bytearray": lambda ids: bytearray(vllm(ids).encode()),
    "object": lambda ids: {**prime(ids), "data": bytearray(prime(ids)["data"].encode())},
}


@pytest.mark.parametrize("mode", ["whole", "delta", "cumulative"])
@pytest.mark.parametrize(("kind", "as_list"), [(dict, list), (SimpleNamespace, np.array)])
@pytest.mark.parametrize("buffer", BUFFERS)
def test_the_caller_may_reuse_what_was_read(buffer, kind, as_list, mode):
    sampled = list(range(4, 24))

    def chunks():
        for end in range(1, 21):
            ids, routing = sampled[end - 1 if mode == "delta" else 0 : end], BUFFERS[buffer](R[:22])
            yield (chunk := engine_output(kind, as_list, ids, routing if end == 20 else None))
            overwrite(chunk)

    whole = engine_output(kind, as_list, sampled, BUFFERS[buffer](R[:22]))
    reply = rx.read(whole if mode == "whole" else chunks())
    overwrite(whole)
    routing = rx.RoutedExperts.from_numpy(with_filler(R[:22]), padding=1)
    values = {"generated": [0] * 3 + [1] * 20, "logprobs": [0] * 3 + [-token / 8 for token in sampled]}
    assert_same_sample(reply.sample(), rx.Sample([1, 2, 3, *sampled], routing, **values))


def test_reusing_a_faulty_array_does_not_hide_its_fault():
    faulty = R[:5] + 100
    reply = rx.read(chat(3, 3, faulty), layout=SMALL)
    overwrite(faulty)
    with pytest.raises(rx.InvalidRoutingError):
        reply.sample()


def test_a_reply_lets_go_of_the_array_in_a_dict():
    array = R[:5].copy()
    reply, alive = rx.read(chat(3, 3, array)), weakref.ref(array)
    del array
    assert alive() is None
    assert reply.form() == "array"


@pytest.mark.parametrize("wrap", [dict, body, lambda reply: [reply], lambda reply: [body(reply)]])
@pytest.mark.parametrize("write", WHOLE_FORMS.values())
def test_read_itself_refuses_routing_above_max_bytes(write, wrap):
    with pytest.raises(rx.LimitError, match=r"max_bytes=1$") as caught:
        rx.read(wrap(chat(3, 3, write(R[:5]))), layout=SMALL, max_bytes=1)
    assert caught.value.expected == 1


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
