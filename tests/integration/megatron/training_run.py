"""Trains a small Megatron MoE model on gloo with TP 2, CP 2, PP 2 and EP 2, and counts what its routers really did.

Every token id occurs once, and channel 0 of the hidden state carries it through the model. So a hook on a router knows
the token of each row from Megatron's own data flow, and looks up the experts that the token should get.
"""

import json
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import megatron_replay
import numpy as np
import torch
import trainers
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from on_cpu import stand_in_for_cuda

from routed_experts import AlignmentError, MoeLayout, Shard

RANKS = 8
# With virtual stages, the first chunk of the first pipeline rank has no router.
LAYOUT = MoeLayout(layers=8, top_k=2, num_experts=8, dense_layers=[0, 1, 5])
MICRO_BATCHES = [[11, 21], [19, 5], [9, 29], [27, 7]]
VOCABULARY = 256

# For each layout: the trainer's own way to its tokens, the keywords of `Sharding`, and the options of `shard`.
VERL = partial(trainers.packed_with_long_tail, align=8), {"align": 8}, {}
SLIME = partial(trainers.packed_then_padded, align=4, multiple=8), {"align": 4, "tail": "own"}, {"pad_to_multiple": 8}
NEMO_RL = partial(trainers.packed_with_long_tail, align=8, total=64), {"align": 8}, {"pad_to": 64}
ROWS = partial(trainers.padded_rows, width=32), {"width": 32}, {}
SCENARIOS = {
    "verl": (VERL, {}),
    "slime": (SLIME, {}),
    "padded rows": (ROWS, {}),
    "virtual stages": (NEMO_RL, {"chunks": 2}),
    "slime's sharding on verl's tokens": ((VERL[0], *SLIME[1:]), {}),
    "left in forward mode": (NEMO_RL, {"stay_forward": True}),
}


def build_model(chunk, chunks):
    config = TransformerConfig(
        num_layers=LAYOUT.layers,
        hidden_size=8,
        num_attention_heads=2,
        hidden_dropout=0.0,
        add_bias_linear=False,
        use_cpu_initialization=True,
        num_moe_experts=LAYOUT.num_experts,
        moe_ffn_hidden_size=16,
        moe_router_topk=LAYOUT.top_k,
        moe_layer_freq=[int(layer in LAYOUT.moe_layers) for layer in range(LAYOUT.layers)],
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        moe_enable_routing_replay=True,
        tensor_model_parallel_size=2,
        sequence_parallel=True,
        context_parallel_size=2,
        expert_model_parallel_size=2,
        expert_tensor_parallel_size=1,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        pipeline_dtype=torch.float32,
        batch_p2p_comm=False,
        variable_seq_lengths=chunks == 1,
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
    )
    stage = chunk if chunks > 1 else None
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=stage)
    # Attention over context-parallel ranks needs a GPU, and a norm would change channel 0.
    spec.layer_norm = None
    for layer in spec.layer_specs:
        parts = layer.submodules
        parts.input_layernorm = parts.self_attention = parts.pre_mlp_layernorm = IdentityOp
        parts.self_attn_bda = IdentityFuncOp
    model = GPTModel(
        config,
        spec,
        vocab_size=VOCABULARY,
        max_sequence_length=64,
        position_embedding_type="none",
        pre_process=chunk == 0 and parallel_state.is_pipeline_first_stage(),
        post_process=chunk == chunks - 1 and parallel_state.is_pipeline_last_stage(),
        vp_stage=stage,
    )
    carry_token_ids(model)
    return model


@torch.no_grad()
def carry_token_ids(model):
    if model.pre_process:
        table = model.embedding.word_embeddings
        table.weight[:, 0] = torch.arange(table.vocab_start_index, table.vocab_end_index) / VOCABULARY
    for name, weight in model.named_parameters():
        if name.endswith("linear_fc2.weight"):
            weight[0] = 0


def judge(counts, experts, router, inputs, outputs):
    tokens = (inputs[0][..., 0].detach().flatten() * VOCABULARY).round().long().numpy()
    # Under full recompute, the first pass runs without gradients.
    phase = "recompute" if torch.is_grad_enabled() else "forward"
    for expected, chosen in zip(experts[tokens, router.layer_number - 1], outputs[1].numpy(), strict=True):
        if expected[0] >= 0:
            counts[f"{phase} {'right' if set(np.flatnonzero(chosen)) == set(expected) else 'wrong'}"] += 1
        elif chosen.sum() != LAYOUT.top_k:
            counts["filler with too few experts"] += 1


def train(trainer, chunks=1, stay_forward=False):
    lay_out, geometry, options = trainer
    samples, experts = trainers.make_samples(np.ravel(MICRO_BATCHES), LAYOUT)
    models, counts, verify = [build_model(chunk, chunks) for chunk in range(chunks)], Counter(), Shard.verify
    for module in torch.nn.ModuleList(models).modules():
        if isinstance(module, TopKRouter):
            module.register_forward_hook(partial(judge, counts, experts))

    def note_refusal(part, input_ids):
        """Goes on after a refusal, so that the routers show what `verify` would have prevented."""
        try:
            verify(part, input_ids)
        except AlignmentError:
            counts["refused by verify"] += 1

    def forward_step(micro_batches, model):
        batch = next(micro_batches)
        input_ids, sharding = lay_out(batch), megatron_replay.this_rank(model.config, **geometry)
        with megatron_replay.replay(model, batch, input_ids, layout=LAYOUT, sharding=sharding, **options):
            output = model(input_ids, position_ids=None, attention_mask=None)
        if stay_forward:
            RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        return output, lambda logits: (logits.square().mean(), {})

    def run_schedule(forward_only):
        schedule = schedules.forward_backward_pipelining_without_interleaving
        if chunks > 1:
            schedule = schedules.forward_backward_pipelining_with_interleaving
        with patch.object(Shard, "verify", note_refusal), megatron_replay.training_step():
            order = samples[::-1] if forward_only else samples
            schedule(
                forward_step_func=forward_step,
                data_iterator=[zip(order[::2], order[1::2], strict=True) for _ in models],
                model=models,
                num_microbatches=len(MICRO_BATCHES),
                seq_length=64,
                micro_batch_size=1,
                forward_only=forward_only,
            )

    # A pass for log-probabilities comes first, as in RL. It is never recomputed, so it leaves ids in the queues.
    with torch.no_grad():
        run_schedule(forward_only=True)
    run_schedule(forward_only=False)
    return counts


def run_rank(rank, folder):
    torch.set_num_threads(1)
    stand_in_for_cuda()
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(minutes=3), world_size=RANKS, rank=rank)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        context_parallel_size=2,
        expert_model_parallel_size=2,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=3,
        create_gloo_process_groups=False,
    )
    results = {name: train(trainer, **settings) for name, (trainer, settings) in SCENARIOS.items()}
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main(folder):
    # Forking spares each rank the import of torch and Megatron.
    torch.multiprocessing.start_processes(run_rank, args=(folder,), nprocs=RANKS, start_method="fork")
