"""Megatron's own cutting functions are the oracle for every rank. torch's fake backend lets one process be any rank."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trainers
from megatron.core import parallel_state
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron_replay import this_rank
from torch.testing._internal.distributed.fake_pg import FakeStore

import routed_experts as rx

LAYOUT = rx.MoeLayout(layers=8, top_k=3, num_experts=16, dense_layers=[0, 1])
RANKS = [(tp, cp, rank) for tp in (1, 2, 4) for cp in (1, 2, 3, 4) for rank in range(tp * cp)]


@pytest.fixture
def become_rank():
    def become(tp, cp, rank):
        torch.distributed.init_process_group("fake", rank=rank, world_size=tp * cp, store=FakeStore())
        parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, create_gloo_process_groups=False)

    yield become
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def layouts(tp, cp, lengths):
    """The trainer's own way to its tokens, the keywords of `Sharding`, and the options of `shard`."""
    chunks = 2 * cp if cp > 1 else 1
    align = tp * chunks
    total = align * (3 + sum(trainers.round_up(length, align) // align for length in lengths))
    width, multiple = trainers.round_up(max(lengths), align), cp * tp * 4
    return [
        (partial(trainers.packed_with_long_tail, align=align), {"align": align}, {}),
        (partial(trainers.packed_with_long_tail, align=align, total=total), {"align": align}, {"pad_to": total}),
        (
            partial(trainers.packed_then_padded, align=chunks, multiple=multiple),
            {"align": chunks, "tail": "own"},
            {"pad_to_multiple": multiple},
        ),
        (partial(trainers.padded_rows, width=width), {"width": width}, {}),
    ]


@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize(("tp", "cp", "rank"), RANKS)
def test_a_shard_holds_the_tokens_that_megatron_gives_the_rank(become_rank, tp, cp, rank, sequence_parallel):
    become_rank(tp, cp, rank)
    config = SimpleNamespace(sequence_parallel=sequence_parallel)
    for seed in range(5):
        lengths = np.random.default_rng(seed).integers(1, 70, 1 + seed).tolist()
        samples, experts = trainers.make_samples(lengths, LAYOUT, seed)
        for lay_out, geometry, options in layouts(tp, cp, lengths):
            input_ids = lay_out(samples)
            tokens = input_ids.T.contiguous()
            tokens = (scatter_to_sequence_parallel_region(tokens) if sequence_parallel else tokens).flatten().numpy()
            expected = experts[tokens][:, LAYOUT.moe_layers].transpose(1, 0, 2)

            part = rx.shard(samples, layout=LAYOUT, sharding=this_rank(config, **geometry), pad="missing", **options)
            np.testing.assert_array_equal(part.ids, expected)
            np.testing.assert_array_equal(part.mask, expected[0, :, 0] >= 0)
            np.testing.assert_array_equal(part.token_ids, np.where(tokens == trainers.PAD, -1, tokens))
            part.verify(input_ids)
            part.verify(tokens)


def test_verify_tells_slimes_layout_from_verls(become_rank):
    become_rank(tp=2, cp=2, rank=2)
    config = SimpleNamespace(sequence_parallel=True)
    samples, _ = trainers.make_samples([11, 27], LAYOUT)
    verl_tokens = trainers.packed_with_long_tail(samples, align=8)
    slime = rx.shard(samples, layout=LAYOUT, sharding=this_rank(config, align=4, tail="own"), pad_to_multiple=16)
    assert 2 * len(slime.token_ids) == verl_tokens.numel()
    with pytest.raises(rx.AlignmentError, match="sample 0") as caught:
        slime.verify(verl_tokens)
    assert caught.value.position == 3


@pytest.mark.parametrize(
    "pipeline",
    [
        {"pipeline_model_parallel_size": 4},
        {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
        {
            "pipeline_model_parallel_size": 3,
            "num_layers_in_first_pipeline_stage": 1,
            "num_layers_in_last_pipeline_stage": 3,
        },
    ],
)
def test_the_pipeline_stages_together_hold_each_router_once(pipeline):
    config = TransformerConfig(
        num_layers=8, hidden_size=8, num_attention_heads=2, pipeline_dtype=torch.float32, **pipeline
    )
    samples, experts = trainers.make_samples([9, 4], LAYOUT)
    chunks, parts = config.virtual_pipeline_model_parallel_size, []
    for chunk in range(chunks) if chunks else [None]:
        for rank in range(config.pipeline_model_parallel_size):
            first = get_transformer_layer_offset(config, vp_stage=chunk, pp_rank=rank)
            owned = range(first, first + get_num_layers_to_build(config, vp_stage=chunk, pp_rank=rank))
            layers = [layer for layer in owned if layer in LAYOUT.moe_layers]
            parts.append(rx.shard(samples, layout=LAYOUT, sharding=rx.Sharding(), layers=layers, pad="missing").ids)
    assert parts[0].shape == (0, 13, LAYOUT.top_k)
    np.testing.assert_array_equal(np.concatenate(parts), experts[1:, LAYOUT.moe_layers].transpose(1, 0, 2))


def routed(ids, tokens):
    """How many experts Megatron's routing function gives each token when it replays `ids`."""
    router = RouterReplay()
    router.set_target_indices(torch.from_numpy(ids))
    router.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    logits = torch.zeros(tokens, LAYOUT.num_experts)
    return topk_routing_with_score_function(logits, LAYOUT.top_k, router_replay=router)[1].sum(dim=1).tolist()


def test_the_traps_that_the_docs_list():
    cut = partial(rx.shard, trainers.make_samples([4], LAYOUT)[0], layout=LAYOUT, sharding=rx.Sharding())
    assert routed(cut().ids[0], 4) == routed(cut(dtype="int64").ids[0], 4) == [3, 3, 3, 3]
    assert routed(cut(pad="zeros").ids[0], 4) == [3, 3, 3, 1]
    assert routed(cut().ids[0][:2], 4) == [3, 3, 0, 0]
    for options in ({"dtype": "int16"}, {"dtype": "uint8"}, {"pad": "missing"}):
        with pytest.raises(RuntimeError, match=r"(?i)index"):
            routed(cut(**options).ids[0], 4)
