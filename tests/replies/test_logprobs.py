"""Each completion token gets the server's logprob for it, in every spelling, or NaN if it is unknown."""

import json
import random
import re
import struct
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion

import routed_experts as rx
from wire import DATA, GRANITE, assert_rows, b64, body, rows, vllm, with_filler

SAVED = DATA / "logprobs"
CASES = [(entry, choice) for entry in json.loads((SAVED / "manifest.json").read_text()) for choice in entry["choices"]]
SDK_TYPES = {"/v1/chat/completions": ChatCompletion, "/v1/completions": Completion}
PROMPT = [1, 2, 3]


def sources(raw):
    """A body as bytes, in pieces, spaced out with its keys sorted, and parsed."""
    yield from (raw, (raw[at : at + 97] for at in range(0, len(raw), 97)))
    if raw.startswith(b"data:"):
        yield iter([json.loads(line[5:]) for line in raw.splitlines() if line.startswith(b"data: {")])
    else:
        yield from (json.dumps(json.loads(raw), indent=1, sort_keys=True).encode(), json.loads(raw))


def assert_logprobs(reply, wanted, index=0):
    if isinstance(wanted, str):
        with pytest.raises(rx.AlignmentError):
            reply.logprobs(index)
    elif wanted is None:
        assert reply.logprobs(index) is None
    else:
        got = reply.logprobs(index)
        assert (got.dtype, got.flags.writeable) == (np.float32, False)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(got, np.array(wanted, np.float64).astype(np.float32))


@pytest.mark.parametrize(("entry", "choice"), CASES, ids=[f"{e['body']}-{c['index']}" for e, c in CASES])
def test_saved_reply(entry, choice):
    raw, index, prompt_len = (SAVED / entry["body"]).read_bytes(), choice["index"], choice["prompt_len"]
    sdk = SDK_TYPES.get(entry["route"]) if raw.startswith(b"{") else None
    for source in (*sources(raw), *([sdk.construct(**json.loads(raw))] if sdk else [])):
        reply = rx.read(source, layout=GRANITE)
        assert_logprobs(reply, choice["logprobs"], index)
        if choice["completion_token_ids"] is None:
            with pytest.raises(rx.AlignmentError, match=r"return_token_ids.*include_reasoning"):
                reply.sample(index)
            continue
        prompt = reply.prompt_token_ids(index)
        sample = reply.sample(index, prompt_token_ids=[5] * prompt_len if prompt is None else None)
        assert sample.token_ids[prompt_len:].tolist() == choice["completion_token_ids"]
        assert sample.generated.tolist() == [False] * prompt_len + [True] * len(choice["completion_token_ids"])
        if choice["logprobs"] == "refused":
            assert sample.logprobs is None
        else:
            assert sample.logprobs.tolist() == [0] * prompt_len + choice["logprobs"]
        if choice["routing"]:
            assert_rows(sample.routing, with_filler(np.load(SAVED / choice["routing"])), padding=1)


def chat_entry(token, value, text="a", top=()):
    return {"token": text, "logprob": value, "bytes": list(text.encode(errors="replace")), "top_logprobs": list(top)}


def in_choice(ids, **fields):
    return {"prompt_token_ids": PROMPT, "choices": [{"index": 0, "token_ids": ids, **fields}]}


def generated(ids, triples, **more):
    counts = {"prompt_tokens": len(PROMPT), "completion_tokens": len(ids)}
    return {"output_ids": ids, "meta_info": {**counts, "output_token_logprobs": triples, **more}}


OTHER = {"token": "b", "logprob": -7.5, "bytes": None}
SPELLINGS = {
    "chat": lambda t, v, s: in_choice(t, logprobs={"content": list(map(chat_entry, t, v, s))}),
    "chat with top": lambda t, v, s: in_choice(
        t, logprobs={"content": [chat_entry(*entry, top=[OTHER] * 2) for entry in zip(t, v, s, strict=True)]}
    ),
    "generate": lambda t, v, s: in_choice(
        t, logprobs={"content": [{"token_id": i, "logprob": x, "rank": 1} for i, x in zip(t, v, strict=True)]}
    ),
    "ids as tokens": lambda t, v, s: in_choice(
        t, logprobs={"content": list(map(chat_entry, t, v, [f"token_id:{i}" for i in t]))}
    ),
    "completions": lambda t, v, s: in_choice(t, logprobs={"token_logprobs": v, "tokens": s}),
    "echo": lambda t, v, s: in_choice(t, logprobs={"token_logprobs": [None, -1.0, -2.0, *v]}),
    "triples": lambda t, v, s: generated(t, list(map(list, zip(v, t, s, strict=True)))),
    "nemo gym": lambda t, v, s: in_choice(t, message={"generation_log_probs": v}),
    "verl": lambda t, v, s: {"prompt_ids": PROMPT, "token_ids": t, "log_probs": v},
    "renderers": lambda t, v, s: {"prompt_ids": PROMPT, "completion_ids": t, "completion_logprobs": v},
}
VALUES = (
    st.floats(allow_nan=False) | st.floats(-30, 0, width=32) | st.sampled_from([0, -9999.0, -3.4028234663852886e38])
)
TOKENS = st.tuples(st.integers(0, 2**31 - 1) | st.integers(0, 200_000), VALUES, st.text(st.characters(), max_size=20))


@given(st.sampled_from(list(SPELLINGS)), st.lists(TOKENS, min_size=1, max_size=30), st.booleans())
def test_any_tokens_and_values(spelling, tokens, ensure_ascii):
    ids, values, texts = map(list, zip(*tokens, strict=True))
    text = json.dumps(SPELLINGS[spelling](ids, values, texts), separators=(",", ":"), ensure_ascii=ensure_ascii)
    for source in sources(text.encode("utf-8", "surrogatepass")):
        reply = rx.read(source)
        assert_logprobs(reply, values)
        assert reply.completion_token_ids().tolist() == ids


def test_values_halfway_between_two_floats_round_as_numpy_rounds_them():
    low = -np.random.default_rng(0).random(3_000, np.float32) * np.float32(10.0) ** np.resize(range(-6, 3), 3_000)
    low = low.astype(np.float32)
    halfway = (low.astype(np.float64) + np.nextafter(low, np.float32(0))) / 2
    values = np.concatenate([halfway, np.nextafter(halfway, 0), np.nextafter(halfway, -1e9)]).tolist()
    assert_logprobs(rx.read(body(in_choice([7] * len(values), logprobs={"token_logprobs": values}))), values)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_null_is_nan_at_its_token(spelling):
    for source in sources(body(SPELLINGS[spelling]([4, 5, 6], [-1.0, None, -2.0], ["a", "b", "c"]))):
        reply = rx.read(source)
        assert_logprobs(reply, [-1.0, np.nan, -2.0])
        np.testing.assert_array_equal(reply.sample(prompt_token_ids=PROMPT).logprobs, [0, 0, 0, -1, np.nan, -2])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_wrong_count_is_refused_and_spares_the_sample(spelling):
    short = SPELLINGS[spelling]([4, 5], [-1.0, -2.0], ["a", "b"])
    short = json.loads(json.dumps(short).replace("[4, 5]", "[4, 5, 6]").replace('tokens": 2', 'tokens": 3'))
    for source in sources(body(short)):
        reply = rx.read(source)
        assert_logprobs(reply, "refused")
        sample = reply.sample(prompt_token_ids=PROMPT)
        assert (sample.token_ids.tolist(), sample.logprobs) == ([1, 2, 3, 4, 5, 6], None)


@pytest.mark.parametrize("spelling", ["generate", "ids as tokens", "triples"])
def test_an_entry_for_another_token_is_refused(spelling):
    raw = body(SPELLINGS[spelling]([4, 5], [-1.0, -2.0], ["a", "b"])).replace(b"[4,5]", b"[4,6]")
    for source in sources(raw):
        reply = rx.read(source)
        for call in (reply.logprobs, partial(reply.sample, prompt_token_ids=PROMPT)):
            with pytest.raises(rx.AlignmentError, match=r"token 1 .* is 6, but its entry is for token 5") as caught:
                call()
        assert caught.value.position == 4


def test_candidates_without_the_sampled_token_are_refused():
    data = b64(struct.pack("<2I2f", 4, 9, -0.5, -1.0))
    compact = in_choice([4, 5], compact_logprobs={"data": data, "format": "u32-f32-le-v1", "offsets": [0, 1, 2]})
    for source in (compact, in_choice([4, 5], logprobs=[{4: {"logprob": -0.5}}, {9: {"logprob": -1.0}}])):
        with pytest.raises(rx.AlignmentError, match="is 5, but its entry is for token 9"):
            rx.read(source).sample()


def test_without_ids_the_values_need_a_count_of_this_choice():
    choices = [{"index": index, "logprobs": {"token_logprobs": [-1.0]}} for index in (0, 1)]
    assert_logprobs(rx.read({"choices": choices, "usage": {"completion_tokens": 2}}), "refused")
    assert_logprobs(rx.read({"choices": choices[:1], "usage": {"completion_tokens": 1}}), [-1.0])


@pytest.mark.parametrize(
    "damage",
    [{"format": "u16"}, {"offsets": [0, 2, 5]}, {"offsets": [0, 3, 4]}, {"offsets": None}, {"data": "AAA"}, {}],
)
def test_compact_logprobs_take_precedence_or_are_refused(damage):
    data = b64(struct.pack("<4I4f", 9, 4, 5, 9, -0.5, -1.0, -2.0, -0.25))
    compact = {"data": data, "format": "u32-f32-le-v1", "offsets": [0, 2, 4], **damage}
    for source in sources(body(in_choice([4, 5], compact_logprobs=compact, completion_logprobs=[-8.0, -8.0]))):
        assert_logprobs(rx.read(source), "refused" if damage else [-1.0, -2.0])


def test_an_array_of_logprobs_from_renderers():
    result = {"prompt_ids": PROMPT, "completion_ids": np.array([4, 5]), "completion_logprobs": np.float32([-1, -2])}
    assert_logprobs(rx.read(result), [-1.0, -2.0])


def engine_output(ids, values, routing=None):
    logprobs = [
        {999: SimpleNamespace(logprob=-0.125), token: SimpleNamespace(logprob=value)}
        for token, value in zip(ids, values, strict=True)
    ]
    reason = None if routing is None else "stop"
    output = SimpleNamespace(index=0, token_ids=ids, logprobs=logprobs, routed_experts=routing, finish_reason=reason)
    return SimpleNamespace(request_id="a", prompt_token_ids=PROMPT, outputs=[output])


@pytest.mark.parametrize("ids", [[4, 5, 6], [4, 4, 4], list(range(150))])
@pytest.mark.parametrize("is_cumulative", [False, True])
def test_an_engines_outputs_count_each_entry_once(ids, is_cumulative):
    values, routing = [-index / 8 for index in range(len(ids))], rows(len(ids) + 2)
    parts = [slice(0 if is_cumulative else end - 1, end) for end in range(1, len(ids) + 1)]
    chunks = [engine_output(ids[part], values[part], routing if part is parts[-1] else None) for part in parts]
    reply = rx.read(iter(chunks))
    assert_logprobs(reply, values)
    assert reply.completion_token_ids().tolist() == ids
    assert reply.sample().logprobs.tolist() == [0, 0, 0, *values]


def events(chunks):
    return b"".join(b"data: %s\n\n" % body(chunk) for chunk in chunks) + b"data: [DONE]\n\n"


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_cumulative", [False, True])
def test_an_aborted_stream_counts_each_token_once_and_says_so(count, is_cumulative):
    ids = [4, 5, 6][:count]
    triples = [[-token / 8, token, None] for token in ids]

    def chunk(first_id, first_entry, end, reason=None):
        more = {"completion_tokens": end, "output_token_logprobs_length": end, "finish_reason": reason}
        return generated(ids[first_id:end], triples[first_entry:end], **more)

    firsts = [0 if is_cumulative else end for end in range(count)]
    chunks = [chunk(first, first, end) for end, first in enumerate(firsts, 1)]
    for source in sources(events([*chunks, chunk(firsts[-1], 0, count, {"type": "abort"})])):
        reply = rx.read(source)
        assert_logprobs(reply, [value for value, *_ in triples])
        assert reply.sample(prompt_token_ids=PROMPT) == rx.Sample(PROMPT + ids, None)
        with pytest.raises(rx.MissingRoutingError, match="aborted"):
            reply.routing(required=True)


@pytest.mark.parametrize("window", [0, 2, 4, 9])
def test_a_window_cuts_the_logprobs_with_the_tokens(window):
    reply = rx.read(body(in_choice([4, 5], logprobs={"token_logprobs": [-1.0, -2.0]}, routed_experts=vllm(rows(4)))))
    sample = reply.sample(max_seq_len=window)
    assert sample.logprobs.tolist() == [0, 0, 0, -1, -2][:window]
    assert sample.generated.tolist() == [False, False, False, True, True][:window]


@pytest.mark.parametrize("entry", [entry for entry, choice in CASES if not choice["index"]], ids=lambda e: e["body"])
def test_damage_anywhere_is_refused_as_json_refuses_it(entry):
    raw = (SAVED / entry["body"]).read_bytes()
    if raw.startswith(b"data:"):
        raw = raw.splitlines()[2][6:]
    raw = re.sub(rb'"[A-Za-z0-9+/=]{500,}"', b"null", raw)  # damage within routing text is for decoding to find
    rng, refused = random.Random(0), 0
    for _ in range(400):
        at = rng.randrange(len(raw))
        damaged = (
            raw[:at] + bytes(rng.choices(b'0019,,..-e+"\\[]{}: \n\x00\xff\xc3u', k=rng.randrange(3))) + raw[at + 1 :]
        )
        try:
            json.loads(damaged.decode())
        except ValueError:
            refused += 1
            for source in (damaged, [damaged[:at], damaged[at:]]):
                with pytest.raises(rx.FormatError):
                    rx.read(source)
    assert refused > 100
