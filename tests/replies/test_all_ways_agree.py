"""All options, forms, servers and faults together: the outcome is the right rows or a `RoutingError`."""

import asyncio
import json
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
from scenarios import as_events, chunks, draw, lengths_asked, whole_reply

import routed_experts as rx
from routed_experts.verifiers import _generate, _parse, _v1
from wire import SMALL, body, prime, rows


def counts_cannot_tell(case):
    """A fault as large as the start turns the rows from the start into the count of a whole reply, or back."""
    if case.fault == "surplus":
        return case.first_sent == case.size and not case.is_split
    if case.fault == "cut":
        if not case.honours_start and case.start > 0:  # a cut whole reply also looks like a surplus from the start
            return case.size == case.start or (case.size < case.start and case.options["allow_surplus"])
        # Lists that are as long as the completion part are taken for it, and so is "int16" that is a little longer.
        return case.form in ("lists", "whole int16") and case.options["on_missing"] == "fill"
    if case.fault == "forgot start" and case.form == "whole int16":
        is_ignored = len(case.completions[case.choice]) == 1  # as the part of a one-token completion always is
        return (case.options["allow_surplus"] or is_ignored) and case.options["on_missing"] == "fill"
    return False


def must_succeed(case, owner):
    options = case.options
    if case.server == "sglext" and case.choice != owner:
        return False
    if options["dtype"] == "uint8" and options["pad"] == "missing":
        return False
    if case.fault == "surplus" and options["allow_surplus"] and case.form != "whole int16":
        return case.start == 0 or case.is_split
    if case.form == "whole int16" and case.first_sent:
        return False
    may_be_surplus = options["allow_surplus"] and case.start > 0 and not case.honours_start and not case.is_split
    return case.fault is None and not may_be_surplus


def assert_right(case, routing):
    options, prompt_len = case.options, len(case.prompt)
    start = case.start if case.fault != "forgot start" or case.form == "echoing prime" else 0
    real = case.truths[case.choice][: prompt_len + len(case.completions[case.choice]) - 1].copy()
    if case.fault == "lost prompt part" and case.is_split:
        real[:prompt_len] = -1
    end = len(real) + (options["pad"] is not None)
    end = max(start, min(end, end if options["max_seq_len"] is None else options["max_seq_len"]))
    padding = int(end > len(real) and end > start)
    assert (routing.start, len(routing), routing.padding, routing.dtype) == (
        start,
        end - start,
        padding,
        options["dtype"],
    )
    got = np.asarray(routing)
    np.testing.assert_array_equal(got[: len(got) - padding], real[start:end])
    if padding and options["pad"] == "balanced":
        assert all(len(set(got[-1, layer])) == case.layout.top_k for layer in case.layout.moe_layers)
    elif padding:
        assert (got[-1] == {"zeros": 0, "missing": -1, "repeat": real[-1]}[options["pad"]]).all()


def ways_to_read(case, rng):
    """Each way as (whether it streams, the first choice to stream, a call)."""
    asked = {"choice": case.choice, **lengths_asked(case)}
    options = {"layout": case.layout, **case.options}
    at_read = {key: options[key] for key in ("layout", "dtype", "threads", rng.choice(["max_seq_len", "dtype"]))}
    later = {key: value for key, value in options.items() if key not in at_read}

    def read(source):
        reply = rx.read(source, **at_read)
        routing = reply.routing(**asked, **later)
        if "prompt_len" not in asked:
            sample = reply.sample(**asked, prompt_token_ids=case.prompt, **later)
            assert sample.token_ids.tolist() == (case.prompt + case.completions[case.choice])[: options["max_seq_len"]]
            assert sample.routing == routing or len(routing) == 0
        return routing

    def pieces(raw):
        step = rng.randint(1, 200)
        return (raw[offset : offset + step] for offset in range(0, len(raw), step))

    whole, (stream, first) = whole_reply(case), chunks(case, rng)
    yield False, 0, lambda: rx.from_response(whole, **asked, **options)
    yield False, 0, lambda: rx.from_response(body(whole), **asked, **options)
    yield False, 0, lambda: read(whole)
    yield False, 0, lambda: read(body(whole))
    yield False, 0, lambda: rx.from_stream(body(whole), **asked, **options)
    yield False, 0, lambda: read(pieces(body(whole)))
    yield True, first, lambda: rx.from_stream(stream, **asked, **options)
    yield True, first, lambda: rx.from_stream(pieces(as_events(stream)), **asked, **options)
    yield True, first, lambda: read(iter(stream))
    yield True, first, lambda: read(pieces(as_events(stream)))


def check_scenario(seed, tally):
    rng = random.Random(seed)
    case = draw(rng)
    if counts_cannot_tell(case):
        return
    outcomes = {False: set(), True: set()}
    for is_stream, first, call in ways_to_read(case, rng):
        has_no_owner = case.server == "dynamo" and len(case.completions) > 1 and not is_stream
        try:
            routing = call()
        except rx.RoutingError as error:
            if must_succeed(case, first) and not has_no_owner:
                raise
            outcomes[is_stream].add(type(error))
            tally["refused"] += 1
        else:
            assert_right(case, routing)
            outcomes[is_stream].add(routing)
            tally["right despite a fault" if case.fault else "right"] += 1
    assert [len(found) for found in outcomes.values()] == [1, 1], outcomes


@pytest.mark.parametrize("batch", range(4))
def test_the_right_rows_or_an_error(batch):
    tally = Counter()
    for seed in range(batch * 100, (batch + 1) * 100):
        try:
            check_scenario(seed, tally)
        except (AssertionError, rx.RoutingError) as error:
            error.add_note(f"seed {seed}: {draw(random.Random(seed))}")
            raise
    assert min(tally["right"], tally["right despite a fault"], tally["refused"]) > 40


def through_the_drop_in(reply, prompt, completion, start=0, layout=None):
    """The drop-in's own steps, around a stand-in for the `generate` of renderers."""

    async def generate(sampling_params):
        choice = _parse._parse(True, json.loads, body(reply))["choices"][0]
        return {"prompt_ids": prompt, "completion_ids": completion, "routed_experts": choice.get("routed_experts")}

    result = asyncio.run(_generate._generate(generate, sampling_params={_generate.START_KEY: start}))
    aligned = _v1._check(layout, result)["routed_experts"]
    return None if aligned is None else aligned.routing


def outcome(call):
    try:
        routing = call()
    except rx.RoutingError as error:
        return type(error)
    return None if routing is None else (routing.start, np.asarray(routing).tolist())


def test_the_drop_in_gives_what_read_gives():
    seen = Counter()
    for seed in range(400):
        case = draw(random.Random(seed))
        if case.server == "generate":  # verifiers only takes replies with a list of choices
            continue
        reply, start = whole_reply(case), lengths_asked(case)["start"] or 0
        wanted = outcome(partial(rx.read(body(reply), layout=case.layout).routing, start=start, pad="repeat"))
        got = outcome(partial(through_the_drop_in, reply, case.prompt, case.completions[0], start, case.layout))
        assert got == wanted, seed
        seen[wanted if isinstance(wanted, type) else "rows"] += 1
    assert min(seen[key] for key in ("rows", rx.AlignmentError, rx.MissingRoutingError)) > 20


@pytest.mark.parametrize(
    ("in_choice", "wanted"),
    [
        ({"moe_topk_indices": rows(3).tolist()}, (0, rows(3)[[0, 1, 2, 2]].tolist())),
        ({"debug": {"routed_experts": prime(rows(3))}}, None),
        ({"logprobs": {"content": [{"routing_matrix": "AAAA"}]}}, rx.FormatError),
    ],
)
def test_the_drop_in_looks_where_read_looks(in_choice, wanted):
    reply = {"prompt_token_ids": [1, 2], "choices": [{"index": 0, "token_ids": [3, 4], **in_choice}]}
    assert outcome(lambda: rx.read(body(reply)).routing(pad="repeat")) == wanted
    assert outcome(lambda: through_the_drop_in(reply, [1, 2], [3, 4], layout=SMALL)) == wanted
