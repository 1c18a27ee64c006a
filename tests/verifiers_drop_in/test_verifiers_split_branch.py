"""What verifiers' split-routing branch relies on: compose, a pydantic field, a cut, and msgpack."""

import json
from pathlib import Path

import msgpack
import numpy as np
import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, ConfigDict

from routed_experts import RoutedExperts, compose_split_routed_experts, slice_routed_experts

REPLIES = Path(__file__).parents[1] / "data" / "replies"
EXPECTED = np.load(REPLIES / "split_granite_chat.0.npy")


class ResponseTokens(BaseModel):
    model_config = ConfigDict(extra="allow")

    prompt_ids: list[int]
    completion_ids: list[int]
    routed_experts: RoutedExperts | None = None


@pytest.fixture
def tokens():
    reply = ChatCompletion.model_validate(json.loads((REPLIES / "split_granite_chat.json").read_bytes()))
    choice = reply.choices[0]
    routing = compose_split_routed_experts(
        prompt_routed_experts=reply.prompt_routed_experts,
        completion_routed_experts=choice.routed_experts,
        prompt_len=len(reply.prompt_token_ids),
        completion_len=len(choice.token_ids),
    )
    return ResponseTokens(prompt_ids=reply.prompt_token_ids, completion_ids=choice.token_ids, routed_experts=routing)


def across_msgpack(value):
    return msgpack.unpackb(msgpack.packb(value, default=lambda unknown: unknown.model_dump()))


def test_a_model_crosses_msgpack(tokens):
    received = ResponseTokens.model_validate(across_msgpack(tokens))
    assert received == tokens
    assert received.routed_experts.padding == 1
    np.testing.assert_array_equal(received.routed_experts, [*EXPECTED, np.zeros_like(EXPECTED[0])])


@pytest.mark.parametrize("beyond_prompt", [-3, 0, 2])
def test_a_cut_step_crosses_msgpack_as_raw_int16(tokens, beyond_prompt):
    max_seq_len = len(tokens.prompt_ids) + beyond_prompt
    step = {"routed_experts": slice_routed_experts(tokens.routed_experts, max_seq_len)}
    dump = across_msgpack(step)["routed_experts"]
    assert dump["dtype"] == "int16"
    np.testing.assert_array_equal(np.frombuffer(dump["data"], "<i2").reshape(dump["shape"]), EXPECTED[:max_seq_len])
    assert RoutedExperts(**dump) == step["routed_experts"]


def test_a_dump_from_the_branch_does_not_mark_its_filler(tokens):
    routing = tokens.routed_experts
    dump = {"dtype": "int16", "shape": list(routing.shape), "data": bytes(routing.data)}
    assert ResponseTokens(prompt_ids=[], completion_ids=[], routed_experts=dump).routed_experts.padding == 0
    assert RoutedExperts(**dump, padding=1) == routing
