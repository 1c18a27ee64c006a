"""Damaged replies give a right result or a `RoutingError`: never a panic, a stray KeyError or a shifted row."""

import json
from contextlib import suppress

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import routed_experts as rx
from wire import GRANITE, MANIFEST, WHOLE_FORMS, body, chat, expected, rows, saved

ENTRIES = [e for e in MANIFEST if e["layers"] == 24 and e["choices"] and e["choices"][0]["expected"]]
JUNK = st.sampled_from(
    [None, True, -1, 0, 3, 2**70, 1.5, "", "x", "AAAA", [], [[]], [None], [{}], {}, {"data": 1}, "DROP"]
)


def slots(value):
    """Every (container, key) in a JSON value, but only the first items of a long list."""
    for key in value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def spoil(value, data):
    container, key = data.draw(st.sampled_from(list(slots(value))))
    if (junk := data.draw(JUNK)) == "DROP":
        del container[key]
    else:
        container[key] = junk


def read_saved(entry, response):
    read = rx.from_stream if entry["body"].endswith(".sse") else rx.from_response
    with suppress(rx.RoutingError):
        return read(response, start=entry["start"], layout=GRANITE, required=True)


@settings(max_examples=1500)
@given(st.sampled_from(ENTRIES), st.data())
def test_a_spoiled_field(entry, data):
    raw, is_stream = saved(entry["body"]), entry["body"].endswith(".sse")
    value = [json.loads(line[5:]) for line in raw.splitlines() if b"{" in line] if is_stream else json.loads(raw)
    spoil(value, data)
    as_text = b"".join(b"data: %s\n\n" % body(chunk) for chunk in value) if is_stream else body(value)
    truths = [expected(entry["body"], choice["index"]) for choice in entry["choices"] if choice["expected"]]
    prompt_len = entry["choices"][0]["prompt_len"] - entry["start"]
    for response in (value, as_text):
        if (routing := read_saved(entry, response)) is not None:
            real = np.asarray(routing)[: len(routing) - routing.padding]
            # One token id in place of many is a valid reply, whose completion part is ignored.
            assert any(np.array_equal(real, truth[:end]) for truth in truths for end in (-1, prompt_len))


@settings(max_examples=1000)
@given(st.sampled_from(ENTRIES), st.integers(-600, 600), st.integers(0, 4), st.binary(max_size=3))
def test_spoiled_bytes(entry, offset, dropped, inserted):
    raw = bytearray(saved(entry["body"]))
    raw[offset % len(raw) : offset % len(raw) + dropped] = inserted
    if (routing := read_saved(entry, bytes(raw))) is not None:
        truth = expected(entry["body"])
        assert routing.shape == truth.shape
        # Base64 has no checksum, so three changed characters can pass as up to three other ids.
        assert np.count_nonzero(np.asarray(routing) != truth) <= 3


@settings(max_examples=600)
@given(st.sampled_from(list(WHOLE_FORMS.values())), st.data())
def test_a_spoiled_constructed_reply(form, data):
    reply = chat(3, 3, form(rows(5, GRANITE)))
    spoil(reply, data)
    for response in (reply, body(reply)):
        with suppress(rx.RoutingError):
            assert rx.from_response(response, layout=GRANITE, required=True).shape == (6, 24, 8)
