"""The v1 training client, through the real InterceptionServer."""

import asyncio
import json
import re
import threading

import numpy as np
import pytest
import verifiers.v1 as vf
from conversation import TURNS, assert_exact_routing, assert_turn_fails_cleanly, node_arrays, serve_form
from engine import FORMS, read_prime
from installed import BEFORE_0_3_1, CHECKS_LOGPROBS, IS_OLDEST
from renderers import Qwen3RendererConfig

from routed_experts import MoeLayout
from routed_experts.verifiers import _routing, install, uninstall


@pytest.mark.parametrize("honours_start", [True, False])
@pytest.mark.parametrize("num_experts", [256, 512])
@pytest.mark.parametrize("form", FORMS)
async def test_every_form_over_three_turns(engine, new_conversation, form, num_experts, honours_start):
    engine.num_experts, engine.honours_start = num_experts, honours_start
    serve_form(engine, form)
    chat = new_conversation()
    await chat.say(*TURNS)
    assert engine.requests[-1]["sampling_params"]["routed_experts_prompt_start"] > 0
    assert_exact_routing(chat.trace, engine)
    assert all(type(rows) is np.ndarray and rows.flags.owndata for rows in node_arrays(chat.trace))


async def test_the_prime_form_gives_what_upstream_gives(engine, new_conversation):
    engine.form, engine.older_logprobs = "prime", True
    ours, theirs = new_conversation(), new_conversation()
    await ours.say(TURNS[0])
    uninstall()
    await theirs.say(TURNS[0])
    for our_rows, their_rows in zip(node_arrays(ours.trace), node_arrays(theirs.trace), strict=True):
        np.testing.assert_array_equal(our_rows, their_rows, strict=True)


@pytest.mark.parametrize("form", FORMS)
async def test_completions_of_one_token(engine, new_conversation, form):
    engine.completion = engine.completion[-1:]
    serve_form(engine, form)
    chat = new_conversation()
    await chat.say(*TURNS)
    assert_exact_routing(chat.trace, engine)


@pytest.mark.parametrize("form", ["prime", "split", "lists", "nemo", "sglang"])
async def test_missing_rows_stay_missing(engine, new_conversation, form):
    engine.missing = (0, 1, 4)
    serve_form(engine, form)
    chat = new_conversation()
    await chat.say(*TURNS)
    assert_exact_routing(chat.trace, engine)


@pytest.mark.parametrize("form", ["vllm", "prime", "split"])
async def test_spaces_key_order_and_escapes_do_not_matter(engine, new_conversation, form):
    engine.form = form
    engine.rewrite = lambda body: json.dumps(json.loads(body), indent=1, sort_keys=True).replace("/", r"\/").encode()
    chat = new_conversation()
    await chat.say(*TURNS)
    assert_exact_routing(chat.trace, engine)


@pytest.mark.parametrize("older_logprobs", [True, False])
async def test_routing_off(engine, new_conversation, older_logprobs):
    engine.form, engine.older_logprobs = None, older_logprobs
    chat = new_conversation()
    await chat.say(*TURNS)
    assert chat.trace.branches[0].routed_experts is None
    assert list(chat.trace.nodes[-1].logprobs) == [-0.5] * len(engine.completion)


async def test_a_turn_without_routing_leaves_the_branch_without(engine, new_conversation):
    chat = new_conversation()
    for engine.form in ("vllm", None, "vllm"):
        await chat.say("Go on.")
    assert chat.trace.branches[0].routed_experts is None


@pytest.mark.parametrize("form", ["vllm", "prime", "split"])
async def test_turns_that_are_rendered_afresh(engine, new_conversation, config, form):
    engine.form, config.renderer = form, Qwen3RendererConfig()
    chat = new_conversation()
    await chat.say(*TURNS)
    assert "routed_experts_prompt_start" not in engine.requests[-1]["sampling_params"]
    assert_exact_routing(chat.trace, engine)


async def test_a_rewritten_history_gets_its_own_rows(engine, new_conversation):
    chat = new_conversation()
    await chat.say(*TURNS[:2])
    chat.messages[1] = {"role": "assistant", "content": "Something that was never sampled."}
    await chat.say(TURNS[2])
    assert len(chat.trace.branches) == 2
    assert_exact_routing(chat.trace, engine)


async def test_concurrent_rollouts_keep_their_own_rows(engine, new_conversation):
    chats = [new_conversation() for _ in range(12)]
    await asyncio.gather(*(chat.say(*(f"{'word ' * n}{text}" for text in TURNS)) for n, chat in enumerate(chats)))
    for chat in chats:
        assert_exact_routing(chat.trace, engine)


async def test_concurrent_turns_of_one_rollout(engine, new_conversation):
    chat = new_conversation()
    await chat.say(TURNS[0])
    await asyncio.gather(chat.say("Left."), chat.say("Left."), chat.say("To the right, please."))
    assert len(chat.trace.branches) == (2 if BEFORE_0_3_1 and not IS_OLDEST else 3)  # some merge equal requests
    assert_exact_routing(chat.trace, engine)


async def test_a_start_from_the_sampling_settings_leaves_earlier_nodes_without_rows(engine, new_conversation):
    chat = new_conversation({"routed_experts_prompt_start": 3})
    await chat.say(TURNS[0])
    user, assistant = chat.trace.nodes
    assert user.routed_experts is None
    expected = engine.routing(chat.trace.branches[0].token_ids)[len(user.token_ids) : -1]
    np.testing.assert_array_equal(assistant.routed_experts[:-1], expected)


@pytest.mark.parametrize("extra_rows", [-1, 1])
@pytest.mark.parametrize("form", FORMS)
async def test_a_wrong_row_count_fails_only_that_turn(engine, new_conversation, form, extra_rows):
    serve_form(engine, form)
    chat = new_conversation()
    for text in TURNS[:2]:
        engine.extra_rows = extra_rows
        await assert_turn_fails_cleanly(chat, "AlignmentError", r"expected \d+ rows")
        engine.extra_rows = 0
        await chat.say(text)
    assert_exact_routing(chat.trace, engine)


@pytest.mark.parametrize(
    ("form", "pattern", "replacement", "error", "message"),
    [
        ("prime", rb'("data":".{20}).', rb"\1!", "FormatError", "routed_experts"),
        ("prime", rb'("data":".{20}).{4}', rb"\1", "FormatError", "routed_experts"),
        ("prime", rb'"start":\d+', b'"start":9999', "AlignmentError", "routed_experts"),
        ("vllm", rb"(k05VTVBZ.{200}).", rb"\1 ", "FormatError", "routed_experts"),
        ("vllm", rb".{40}$", b"", "FormatError", "JSON"),
        ("split", b'"prompt_routed_experts"', b'"dropped"', "MissingRoutingError", "prompt_routed_experts"),
        ("split", b'"routed_experts"', b'"dropped"', "MissingRoutingError", "completion_routed_experts"),
        pytest.param(
            *("vllm", rb'"token_id":\d+', b'"token_id":1', "MalformedGenerateResponseError", "token must be"),
            marks=pytest.mark.skipif(not CHECKS_LOGPROBS, reason="this renderers does not compare the tokens"),
        ),
    ],
)
async def test_a_damaged_reply_fails_only_that_turn(
    engine, new_conversation, form, pattern, replacement, error, message
):
    engine.form = form
    chat = new_conversation()
    await chat.say(TURNS[0])
    engine.rewrite = lambda body: re.sub(pattern, replacement, body, count=1)
    await assert_turn_fails_cleanly(chat, error, message)
    engine.rewrite = None
    await chat.say(TURNS[1])
    assert_exact_routing(chat.trace, engine)


async def test_a_change_of_shape_fails_the_turn(engine, new_conversation):
    chat = new_conversation()
    await chat.say(TURNS[0])
    engine.layers += 1
    if IS_OLDEST:  # its server answers an error in the commit with a bare 500
        assert (await chat.attempt(TURNS[1])).status_code == 500
        assert len(chat.trace.nodes) == 2
    else:
        await assert_turn_fails_cleanly(chat, "AlignmentError", "earlier turns")


async def test_a_shapeless_form_asks_for_a_layout(engine, new_conversation):
    engine.form = "sglang"
    await assert_turn_fails_cleanly(new_conversation(), "FormatError", "layout=")


async def test_a_layout_checks_the_ids(engine, new_conversation):
    install(layout=MoeLayout(engine.layers, engine.top_k, num_experts=8))
    await assert_turn_fails_cleanly(new_conversation(), "InvalidRoutingError", "routed_experts")


async def test_decoding_stays_off_the_event_loop(new_conversation, monkeypatch):
    threads, decode = [], _routing.from_response

    def spy(*args, **kwargs):
        threads.append(threading.current_thread())
        return decode(*args, **kwargs)

    monkeypatch.setattr(_routing, "from_response", spy)
    await new_conversation().say(*TURNS)
    assert len(threads) == len(TURNS)
    assert threading.current_thread() not in threads


@pytest.mark.skipif(BEFORE_0_3_1, reason="there are no response hooks yet")
async def test_response_hooks_see_the_prime_form(engine, new_conversation):
    seen = []

    def inspect_response(response: vf.Response):
        seen.append(dict(response.tokens.routed_experts))
        response.model_copy(deep=True)

    chat = new_conversation(response_interceptors=[inspect_response])
    await chat.say(*TURNS[:2])
    expected = engine.routing(chat.trace.branches[0].token_ids)[seen[1]["start"] : -1]
    np.testing.assert_array_equal(read_prime(seen[1]), expected)
    assert_exact_routing(chat.trace, engine)


async def test_the_aiohttp_transport(engine, new_conversation, config, monkeypatch):
    from httpx_aiohttp import AiohttpTransport

    requests, send = [], AiohttpTransport.handle_async_request
    monkeypatch.setattr(AiohttpTransport, "handle_async_request", lambda *args: requests.append(args[1]) or send(*args))
    install(transport="aiohttp")
    config.headers["X-Run"] = "seven"
    chat = new_conversation()
    await chat.say(*TURNS)
    assert_exact_routing(chat.trace, engine)
    assert sum(request.method == "POST" for request in requests) == len(TURNS)
    assert requests[-1].extensions["timeout"]["read"] == (600 if BEFORE_0_3_1 else None)  # verifiers' own setting
    assert engine.headers["x-run"] == "seven"
