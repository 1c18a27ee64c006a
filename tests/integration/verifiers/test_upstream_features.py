"""What `renderers` does with the other fields of a reply, it still does."""

import json

import numpy as np
import pytest
import renderers.client
from conversation import TURNS, assert_exact_routing
from installed import HAS_COMPACT_LOGPROBS, HAS_KEPT_TOKENS

import wire


def with_fields(**fields):
    def rewrite(body):
        reply = json.loads(body)
        reply["choices"][0] |= fields
        return wire.body(reply)

    return rewrite


def types_in(value):
    if isinstance(value, dict):
        return {key: types_in(member) for key, member in value.items()}
    return [types_in(item) for item in value] if isinstance(value, list) else type(value)


def test_the_prime_form_is_parsed_as_upstream_parses_it():
    choice = {
        "token_ids": [1, 2],
        "logprobs": {"content": [{"token": "token_id:1", "logprob": -1e-9}]},
        "routed_experts": wire.prime(wire.rows(3)),
        "compact_logprobs": {"data": "AAAA", "offsets": [0, 1]},
        "kept_tokens": {"ids": "AAAA", "counts": "AAAA"},
        "sampling_mask": [[1], [2, 3]],
        "not_known_yet": {"text": "é\ud800", "number": float("inf")},
    }
    body = wire.body({"choices": [choice, {"index": 1}], "usage": {"prompt_tokens": 2}, "prompt_token_ids": [5, 6]})
    parse = renderers.client.parse_generate_response
    ours, theirs = parse(body), parse.__wrapped__(body)
    assert ours == theirs
    assert types_in(ours) == types_in(theirs)


@pytest.mark.skipif(not HAS_COMPACT_LOGPROBS, reason="this renderers does not have them")
@pytest.mark.parametrize("form", ["prime", "vllm"])
async def test_compact_logprobs(engine, new_conversation, form):
    count = len(engine.completion)
    logprobs = -np.arange(1, count + 1, dtype="<f4") / 8
    compact = {
        "data": wire.b64(np.array(engine.completion, "<u4").tobytes() + logprobs.tobytes()),
        "format": "u32-f32-le-v1",
        "offsets": list(range(count + 1)),
        "num_top_logprobs": 0,
    }
    engine.form, engine.rewrite = form, with_fields(compact_logprobs=compact, logprobs=None)
    chat = new_conversation()
    await chat.say(*TURNS)
    np.testing.assert_array_equal(chat.trace.nodes[-1].logprobs, logprobs)
    assert_exact_routing(chat.trace, engine)


@pytest.mark.skipif(not HAS_KEPT_TOKENS, reason="this renderers does not have them")
async def test_kept_tokens(engine, new_conversation):
    chat = new_conversation()
    ids, counts = np.array(engine.completion, "<i4"), np.ones(len(engine.completion), "<i4")
    engine.rewrite = with_fields(kept_tokens={"ids": wire.b64(ids.tobytes()), "counts": wire.b64(counts.tobytes())})
    await chat.say(*TURNS)
    if "kept_tokens" in type(node := chat.trace.nodes[-1]).model_fields:  # from verifiers 0.2.1
        np.testing.assert_array_equal(node.kept_tokens.ids, ids)
    assert_exact_routing(chat.trace, engine)
