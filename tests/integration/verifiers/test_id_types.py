"""The type of the ids on a trace's nodes, and the `Sample` that is made of them."""

import numpy as np
import pytest
from conversation import TURNS, assert_exact_routing, node_arrays, serve_form
from engine import FORMS

from routed_experts import MoeLayout, pack
from routed_experts.verifiers import install, sample


def dtypes(trace):
    return {rows.dtype.name for rows in node_arrays(trace)}


@pytest.mark.parametrize(
    ("form", "num_experts", "dtype"),
    [("vllm", 256, "uint8"), ("vllm", 512, "uint16"), ("prime", 256, "uint8"), ("split", 256, "int16")],
)
async def test_nodes_keep_a_narrow_type(engine, new_conversation, form, num_experts, dtype):
    engine.form, engine.num_experts = form, num_experts
    chat = new_conversation()
    await chat.say(*TURNS)
    assert dtypes(chat.trace) == {dtype}


async def test_a_later_turn_may_need_a_wider_type(engine, new_conversation):
    engine.form, engine.num_experts, engine.narrow_below = "prime", 512, 10_000
    chat = new_conversation()
    await chat.say(TURNS[0])
    assert chat.trace.branches[0].routed_experts.dtype == np.uint8
    engine.narrow_below = boundary = len(chat.trace.branches[0].token_ids) - 1
    await chat.say(TURNS[1])
    assert chat.trace.branches[0].routed_experts[boundary].max() > 255
    assert_exact_routing(chat.trace, engine)


@pytest.mark.parametrize(("num_experts", "dtype"), [(256, "uint8"), (257, "uint16")])
@pytest.mark.parametrize("form", FORMS)
async def test_with_a_layout_the_type_follows_the_number_of_experts(engine, new_conversation, form, num_experts, dtype):
    install(layout=MoeLayout(engine.layers, engine.top_k, num_experts))
    engine.form, engine.num_experts, engine.narrow_below = form, num_experts, 10_000
    chat = new_conversation()
    await chat.say(TURNS[0])
    assert dtypes(chat.trace) == {dtype}
    engine.narrow_below = len(chat.trace.branches[0].token_ids) - 1
    await chat.say(*TURNS[1:])
    assert dtypes(chat.trace) == {dtype}
    assert_exact_routing(chat.trace, engine)


@pytest.mark.parametrize("num_experts", [256, 512])
async def test_missing_rows_need_a_signed_type_even_with_a_layout(engine, new_conversation, num_experts):
    engine.num_experts, engine.missing = num_experts, (1,)
    serve_form(engine, "sglang")
    chat = new_conversation()
    await chat.say(TURNS[0])
    assert dtypes(chat.trace) == {"int16"}
    assert_exact_routing(chat.trace, engine)


@pytest.mark.parametrize("num_experts", [256, 512])
async def test_a_sample_marks_the_filler_row(engine, new_conversation, num_experts):
    engine.num_experts = num_experts
    chat = new_conversation()
    await chat.say(*TURNS)
    (branch,) = chat.trace.branches
    made = sample(branch)
    assert made.token_ids.tolist() == list(branch.token_ids)
    batch = pack([made], layout=MoeLayout(engine.layers, engine.top_k, num_experts))
    assert batch.mask.tolist() == [True] * (len(made) - 1) + [False]
    np.testing.assert_array_equal(batch.ids[:-1], engine.routing(branch.token_ids)[:-1])


async def test_a_sample_has_the_loss_mask_and_the_logprobs_of_every_turn(engine, new_conversation):
    chat = new_conversation()
    await chat.say(*TURNS)
    (branch,) = chat.trace.branches
    made = sample(branch).with_extra(reward=chat.trace.reward)
    assert made.token_ids[made.generated].tolist() == engine.completion * len(TURNS)
    np.testing.assert_array_equal(made.logprobs, np.where(made.generated, -0.5, 0))
    branch.nodes[-1].logprobs = branch.nodes[-1].logprobs[:-1]
    expected = made.logprobs.copy()
    expected[-len(engine.completion) :] = np.nan
    np.testing.assert_array_equal(sample(branch).logprobs, expected)
    np.testing.assert_array_equal(sample(branch).generated, made.generated)
    for node in branch.nodes:
        node.logprobs = node.logprobs[:0]
    assert sample(branch).logprobs is None


async def test_a_sample_of_a_branch_without_routing(engine, new_conversation):
    engine.form = None
    chat = new_conversation()
    await chat.say(TURNS[0])
    made = sample(chat.trace.branches[0])
    assert (made.token_ids.tolist(), made.routing) == (list(chat.trace.branches[0].token_ids), None)
