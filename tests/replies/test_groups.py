"""`Reply.samples`: each choice gets its own rows, and those that the choices have in common are held once."""

import pickle
import random

import numpy as np
import pytest

import routed_experts as rx
from samples import assert_same_samples
from wire import DATA, WHOLE_FORMS, body, rows, split, vllm, with_filler

LAYOUT = rx.MoeLayout(5, 3, 64)
FORMS = {**WHOLE_FORMS, "wide vllm": lambda ids: vllm(ids, "uint16"), "whole int16": split}
POOL = rows(2_000, LAYOUT)


def reply_of(truths, prompt_len, write, start=0):
    choices = [
        {"index": index, "token_ids": [index] * (len(truth) + 1 - prompt_len), "routed_experts": write(truth[start:])}
        for index, truth in enumerate(truths)
    ]
    return {"prompt_token_ids": list(range(prompt_len)), "choices": choices}


def group(prompt_len, lengths):
    """The rows of choices that agree in their prompt, and nowhere else."""
    return [np.r_[POOL[:prompt_len], rows(length, LAYOUT, seed)] for seed, length in enumerate(lengths, 1)]


def sources(reply, piece=1_000):
    raw = body(reply)
    chunks = [{**reply, "choices": [{**choice, "finish_reason": "stop"}]} for choice in reply["choices"]]
    events = b"".join(b"data: %s\n\n" % body(chunk) for chunk in chunks) + b"data: [DONE]\n\n"
    return [raw, [raw[at : at + piece] for at in range(0, len(raw), piece)], reply, chunks, events]


def rows_held(samples):
    return sum({id(part): len(part) - part.padding for sample in samples for part in sample.routing_parts}.values())


def distinct_rows(truths):
    """Two rows count as one if they, and all the rows before them, are equal."""
    seen = {}
    for truth in truths:
        before = None
        for row in truth:
            before = seen.setdefault((before, row.tobytes()), len(seen))
    return len(seen)


@pytest.mark.parametrize("seed", range(60))
def test_random_groups(seed):
    rng = random.Random(seed)
    prompt_len = rng.choice([3, 40, 200, 210, 1_500])
    truths = group(prompt_len, [rng.choice([0, 1, 30, 400]) for _ in range(rng.randint(2, 6))])
    for truth in truths:
        if (change := rng.random()) < 0.3:
            truth[rng.choice([0, prompt_len - 1, rng.randrange(prompt_len)]), rng.randrange(5), rng.randrange(3)] ^= 1
        elif change < 0.4:
            truth[:prompt_len] = POOL[::-1][:prompt_len]
    start, dtype = rng.choice([0, 0, 2]), rng.choice(["int16", "uint8"])
    form = rng.choice(list(WHOLE_FORMS if start else FORMS))
    options = {"start": start, "pad": rng.choice(["zeros", "zeros", "repeat", None])}
    options["max_seq_len"] = rng.choice([None, None, rng.randrange(prompt_len + 30)])
    kept = [truth[start : options["max_seq_len"]] for truth in truths]

    for source in sources(reply_of(truths, prompt_len, FORMS[form], start), rng.choice([7, 999, 70_000])):
        reply = rx.read(source, layout=LAYOUT, dtype=dtype)
        samples = reply.samples(**options)
        assert_same_samples(samples, [reply.sample(index, **options) for index in reply.choices])
        for sample, truth in zip(samples, kept, strict=True):
            np.testing.assert_array_equal(np.asarray(sample.routing)[: len(truth)], truth)
        assert rows_held(samples) == distinct_rows(kept)


@pytest.mark.parametrize("form", ["split", "array"])
def test_the_prompt_is_one_object_and_is_pickled_once(form):
    truths = group(2_000, [20] * 8)
    reply = reply_of(truths, 2_000, np.copy if form == "array" else lambda ids: split(ids[2_000:]))
    if form == "split":
        reply = body({**reply, "prompt_routed_experts": split(POOL)})
    samples = rx.read(reply).samples()
    assert all(sample.routing_parts[0] is samples[0].routing_parts[0] for sample in samples)
    assert [np.asarray(sample.routing).tolist() for sample in samples] == [with_filler(ids).tolist() for ids in truths]
    for pickled in (samples, [sample[: 1_900 + index] for index, sample in enumerate(samples)]):
        stored = pickle.dumps(pickled)
        assert len(stored) < 1.3 * POOL.nbytes + sum(sample.token_ids.nbytes for sample in pickled)
        assert_same_samples(pickle.loads(stored), pickled)


def test_a_server_that_ignored_the_start():
    truths = group(500, [9, 9, 9])
    samples = rx.read(body(reply_of(truths, 500, vllm))).samples(start=490)
    assert [np.asarray(sample.routing)[:-1].tolist() for sample in samples] == [ids[490:].tolist() for ids in truths]
    assert rows_held(samples) == 10 + 3 * 9


def test_a_recorded_group():
    reply = rx.read((DATA / "logprobs" / "vllm_granite_chat_n2.json").read_bytes())
    first, second = reply.samples()
    assert_same_samples([first, second], [reply.sample(0), reply.sample(1)])
    assert first.routing_parts[0] is second.routing_parts[0]
    assert len(first.routing_parts[0]) >= len(reply.prompt_token_ids())


def test_a_choice_without_routing_among_others():
    reply = reply_of(group(20, [5, 5, 5]), 20, vllm)
    reply["choices"][1] |= {"routed_experts": None, "finish_reason": "abort"}
    assert [sample.routing is None for sample in rx.read(body(reply)).samples()] == [False, True, False]
    with pytest.raises(rx.MissingRoutingError, match="aborted choice 1"):
        rx.read(body(reply)).samples(required=True)


@pytest.mark.parametrize("damaged", [{0}, {1}, {2}, {0, 1, 2}])
@pytest.mark.parametrize("where", [0.01, 0.5, 0.97, 0.999])
@pytest.mark.parametrize("damage", ["!AAA", "AA==", "////"])
def test_damage_in_any_choice_is_found(damage, where, damaged):
    truths = group(2_000, [30, 30, 30])
    reply = reply_of(truths, 2_000, vllm)
    for index in damaged:
        text = reply["choices"][index]["routed_experts"]
        at = int(len(text) * where) // 4 * 4
        reply["choices"][index]["routed_experts"] = text[:at] + damage + text[at + 4 :]
    for source in sources(reply):
        read = rx.read(source, layout=LAYOUT)
        with pytest.raises((rx.FormatError, rx.InvalidRoutingError), match=rf"choices\[{min(damaged)}\]"):
            read.samples()
        for index, truth in enumerate(truths):
            if index in damaged:
                with pytest.raises((rx.FormatError, rx.InvalidRoutingError)):
                    read.sample(index)
            else:
                np.testing.assert_array_equal(read.sample(index).routing, with_filler(truth))
