"""Damaged replies give a right result or a `RoutingError`: never a panic, a stray KeyError or a shifted row.

Refusing everything would not pass: damage that touches nothing needed must leave the result as it was.
"""

import json
import random
from collections import Counter

import numpy as np
import pytest

import routed_experts as rx
from wire import DATA, GRANITE, MANIFEST, WHOLE_FORMS, assert_rows, body, chat, expected, rows, saved, with_filler

ENTRIES = [e for e in MANIFEST if e["layers"] == 24 and e["choices"] and e["choices"][0]["expected"]]
DROP = object()
JUNK = [None, True, -1, 0, 3, 2**70, 1.5, "", "x", "AAAA", [], [[]], [None], [{}], {}, {"data": 1}, DROP]
NOT_NEEDED = {"model", "created", "total_tokens", "logprob", "stop_reason", "role", "weight_version", "cached_tokens"}


def slots(value):
    """Every (container, key) in a JSON value, but only the first items of a long list."""
    for key in value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def spoil(value, rng):
    """Damages one member of `value`, and gives its key."""
    container, key = rng.choice(list(slots(value)))
    if (junk := rng.choice(JUNK)) is DROP:
        del container[key]
    else:
        container[key] = junk
    return key


def read_saved(entry, response):
    """The routing, or None if it is refused."""
    first = entry["choices"][0]
    read = rx.from_stream if entry["body"].endswith(".sse") else rx.from_response
    lengths = (
        {"completion_len": first["completion_len"]}
        if len(entry["choices"]) > 1 and "sglang_granite_chat" in entry["body"]
        else {}
    )
    try:
        routing = read(response, start=entry["start"], layout=GRANITE, required=True, **lengths)
    except rx.RoutingError:
        return None
    assert routing is not None
    return routing


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["body"])
def test_a_spoiled_field(entry):
    name, outcomes = entry["body"], Counter()
    rng, raw, is_stream = random.Random(name), saved(name), name.endswith(".sse")
    truths = [expected(name, choice["index"]) for choice in entry["choices"] if choice["expected"]]
    prompt_rows = entry["choices"][0]["prompt_len"] - entry["start"]
    for _ in range(80):
        value = [json.loads(line[5:]) for line in raw.splitlines() if b"{" in line] if is_stream else json.loads(raw)
        key = spoil(value, rng)
        as_text = b"".join(b"data: %s\n\n" % body(chunk) for chunk in value) if is_stream else body(value)
        for response in (value, as_text):
            routing = read_saved(entry, response)
            outcomes[routing is not None] += 1
            if key in NOT_NEEDED:
                assert_rows(routing, truths[0], start=entry["start"], padding=1)
            elif routing is not None:
                real = np.asarray(routing)[: len(routing) - routing.padding]
                # One token id in place of many is a valid reply, whose completion part is ignored.
                assert any(np.array_equal(real, truth[:end]) for truth in truths for end in (-1, prompt_rows))
    assert outcomes[True] > outcomes.total() // 4


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["body"])
def test_spoiled_bytes(entry):
    rng, truth, outcomes = random.Random(entry["body"]), expected(entry["body"]), Counter()
    for _ in range(60):
        raw = bytearray(saved(entry["body"]))
        offset, count = rng.randint(-600, 600) % len(raw), rng.randint(1, 3)
        # Letters that only overwrite often leave valid JSON behind, and other bytes seldom do.
        if rng.random() < 0.5:
            raw[offset : offset + count] = bytes(rng.choices(b"ABab01", k=count))
        else:
            raw[offset : offset + rng.randint(0, 4)] = rng.randbytes(count)
        routing = read_saved(entry, bytes(raw))
        outcomes[routing is not None] += 1
        if routing is not None:
            assert routing.shape == truth.shape
            # Base64 has no checksum, so three changed characters can pass as up to three other ids.
            assert np.count_nonzero(np.asarray(routing) != truth) <= 3
    assert outcomes[True] > 0
    assert outcomes[False] > 0


@pytest.mark.parametrize("path", sorted((DATA / "logprobs").glob("*granite*.json")), ids=lambda path: path.name)
def test_a_spoiled_reply_gives_the_same_logprobs_parsed_or_not(path):
    def outcome(source):
        try:
            reply = rx.read(source, layout=GRANITE)
            logprobs = reply.logprobs()
            return None if logprobs is None else logprobs.tobytes()
        except rx.RoutingError as error:
            return type(error)

    rng = random.Random(path.name)
    for _ in range(100):
        spoil(reply := json.loads(path.read_bytes()), rng)
        assert outcome(body(reply)) == outcome(reply)


@pytest.mark.parametrize("form", WHOLE_FORMS)
def test_a_spoiled_constructed_reply(form):
    rng, ids, outcomes = random.Random(form), rows(5, GRANITE), Counter()
    for _ in range(120):
        reply = chat(3, 3, WHOLE_FORMS[form](ids))
        spoil(reply, rng)
        for response in (reply, body(reply)):
            try:
                routing = rx.from_response(response, layout=GRANITE, required=True)
            except rx.RoutingError:
                outcomes[False] += 1
                continue
            outcomes[True] += 1
            assert routing.shape == (6, 24, 8)
            # In lists, the junk can be a valid expert id.
            assert np.count_nonzero(np.asarray(routing) != with_filler(ids)) <= (form == "lists")
    assert outcomes[True] > 0
    assert outcomes[False] > 0
