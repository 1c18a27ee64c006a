"""Tiny Megatron models. Unless they have attention, channel 0 of the hidden state carries each token's id."""

import importlib.util
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from trainers import VOCABULARY

from routed_experts import MoeLayout
from routed_experts.megatron import RouterReplay

# With virtual stages, the first chunk of the first pipeline rank has no router.
LAYOUT = MoeLayout(layers=8, top_k=2, num_experts=8, dense_layers=[0, 1, 5])
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
RECOMPUTES = {
    "each layer": FULL_RECOMPUTE,
    "two layers": FULL_RECOMPUTE | {"recompute_num_layers": 2},
    "block": FULL_RECOMPUTE | {"recompute_method": "block", "recompute_num_layers": 3},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["moe", "core_attn"]},
}
needs_hybrid_model = pytest.mark.skipif(
    not importlib.util.find_spec("megatron.core.models.hybrid"), reason="this megatron-core has no HybridModel"
)


def unguarded(chunks, layout=LAYOUT):
    """Most tests force random rows, since those show best whether a row reached its token."""
    return RouterReplay(chunks, layout=layout, guard=False)


def make_config(layout, **settings):
    tp = parallel_state.get_tensor_model_parallel_world_size()
    usual = {
        "num_layers": layout.layers,
        "hidden_size": 8,
        "num_attention_heads": 4,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.3,
        "add_bias_linear": False,
        "use_cpu_initialization": True,
        "num_moe_experts": layout.num_experts,
        "moe_ffn_hidden_size": 16,
        "moe_router_topk": layout.top_k,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "tensor_model_parallel_size": tp,
        "sequence_parallel": tp > 1,
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": 1,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "pipeline_dtype": torch.float32,
        "batch_p2p_comm": False,
        "deallocate_pipeline_outputs": True,
        "variable_seq_lengths": "virtual_pipeline_model_parallel_size" not in settings,
    }
    return TransformerConfig(**usual | settings)


def stages(config):
    """The keywords that place each of this rank's chunks."""
    count = config.virtual_pipeline_model_parallel_size
    return [
        {
            "vocab_size": VOCABULARY,
            "max_sequence_length": 64,
            "position_embedding_type": "none",
            "pre_process": not chunk and parallel_state.is_pipeline_first_stage(),
            "post_process": chunk in (None, (count or 0) - 1) and parallel_state.is_pipeline_last_stage(),
            "vp_stage": chunk,
        }
        for chunk in (range(count) if count else [None])
    ]


def gpt_chunks(layout=LAYOUT, attention=False, **settings):
    has_experts = [int(layer not in layout.dense_layers) for layer in range(layout.layers)]
    config, chunks = make_config(layout, moe_layer_freq=has_experts, **settings), []
    torch.manual_seed(0)
    for stage in stages(config):
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, vp_stage=stage["vp_stage"])
        if config.mtp_num_layers:  # which has attention in any case
            stage["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, deepcopy(spec), False)
        if not attention:  # over packed samples or CP ranks it needs a GPU, and a norm would change channel 0
            spec.layer_norm = None
            for layer in spec.layer_specs:
                parts = layer.submodules
                parts.input_layernorm = parts.self_attention = parts.pre_mlp_layernorm = IdentityOp
                parts.self_attn_bda = IdentityFuncOp
        chunks.append(GPTModel(config, spec, **stage))
    return chunks if attention else [carrying_token_ids(chunk) for chunk in chunks]


def hybrid_chunks(layout, pattern, as_list=False, **settings):
    """In `pattern`, "*" is attention, "-" an MLP, and "E" an MLP of experts. "|" ends a stage."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_layer_allocation import PipelineSplit
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.models.hybrid.layers.utils import create_layer_config

    config = make_config(layout, num_layers=len(pattern.replace("|", "")), is_hybrid_model=True, **settings)
    nothing = ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules())
    experts = get_moe_module_spec(use_te=False, num_experts=layout.num_experts, moe_grouped_gemm=False)
    moe = replace(nothing, submodules=TransformerLayerSubmodules(mlp=experts, mlp_bda=get_bias_dropout_add))
    parts = HybridStackSubmodules(attention_layer=nothing, mlp_layer=nothing, moe_layer=moe, final_norm=IdentityOp)
    entries = [PipelineSplit if symbol == "|" else create_layer_config(config, symbol) for symbol in pattern]
    layers = {"hybrid_layer_config_list": entries} if as_list else {"hybrid_layer_pattern": pattern}
    torch.manual_seed(0)
    spec = ModuleSpec(HybridStack, submodules=parts)
    return [carrying_token_ids(HybridModel(config, spec, **layers, **stage)) for stage in stages(config)]


@torch.no_grad()
def carrying_token_ids(model):
    if model.pre_process:
        table = model.embedding.word_embeddings
        table.weight[:, 0] = torch.arange(table.vocab_start_index, table.vocab_end_index) / VOCABULARY
    for name, weight in model.named_parameters():
        if name.endswith("linear_fc2.weight"):
            weight[0] = 0
    return model
