"""Every family of transformers that has experts, and a tiny random model of each."""

import dataclasses
import importlib
import inspect
import re
from functools import cache
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

VOCAB, EXPERTS, TOP_K = 96, 8, 2
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# Each applies to every config class that has the field.
SIZES = {
    VOCAB: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    32: "adapter_in_dim adapter_out_dim adapter_input_size text_hidden_size hidden_size d_model embed_dim "
    "out_hidden_size moe_hidden_size ple_embed_dim",
    16: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size first_dense_intermediate_size "
    "share_expert_dim intermediate_size_mlp mlp_only_intermediate_size moe_shared_expert_intermediate_size "
    "d_ff encoder_ffn_dim decoder_ffn_dim shared_experts_intermediate_size router_hidden_size "
    "hidden_size_per_layer_input hc_lowrank head_dim swa_head_dim global_head_dim kv_channels d_kv "
    "q_lora_rank kv_lora_rank o_lora_rank v_head_dim index_head_dim indexer_head_dim linear_head_dim "
    "linear_key_head_dim linear_value_head_dim",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size",
    4: "num_hidden_layers n_layers num_layers encoder_layers decoder_layers num_decoder_layers zero_expert_num",
    2: "encoder_attention_heads decoder_attention_heads num_attention_heads num_key_value_heads n_heads "
    "num_heads swa_num_attention_heads swa_num_key_value_heads num_sliding_attention_heads index_n_heads "
    "index_num_heads linear_num_heads linear_num_key_heads linear_num_value_heads n_group num_expert_group "
    "o_groups",
    1: "topk_group depth",
}
SETTINGS = {field: size for size, fields in SIZES.items() for field in fields.split()}
SETTINGS |= dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"], EXPERTS)
SETTINGS |= dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"], TOP_K)
SETTINGS |= {"use_cache": False}

FIRST_DENSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
GROUPED = {"topk_method": "group_limited_greedy"}


def multimodal_rope(*section):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}}


# What single config classes need besides, by model type.
OVERRIDES = {
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": FIRST_DENSE | GROUPED,
    "deepseek_v2": GROUPED,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * 4},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 4},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 16]} | multimodal_rope(3, 3, 2),
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": multimodal_rope(2, 1, 1),
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "granitemoehybrid": MAMBA,
    "hy_v4_vl_text": multimodal_rope(2, 1, 1),
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p5": {"sliding_window": 8},
    "unlimited_ocr_text": GROUPED,
    "zaya": {"num_experts_per_tok": 1},
}

# A family is tested in its first model with one of `HEADS`, or here in the part that reads text.
MODEL_CLASSES = {
    "deepseek_ocr2": "DeepseekOcr2TextModel",
    "diffusion_gemma": "DiffusionGemmaEncoderTextModel",
    "inkling": "InklingForCausalLM",
    "inkling2": "Inkling2ForCausalLM",
    "inkling2_loop": "Inkling2LoopForCausalLM",
    "llama4": "Llama4ForCausalLM",
    "muse_spark": "MuseSparkTextModel",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
    "unlimited_ocr": "UnlimitedOcrTextModel",
}
HEADS = ("ForConditionalGeneration", "ForCausalLM", "ForTokenClassification")


def find_families():
    """From the source, so that a family which a new transformers adds is tested without being listed."""
    routes = re.compile(r"^class \w+(Experts|Router|MoE|TopKGating)\(", re.MULTILINE)
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    sources = ((file.parent.name, file.read_text(encoding="utf-8")) for file in files)
    return sorted({family for family, source in sources if "_experts" in source and routes.search(source)})


FAMILIES = find_families()


@cache
def model_class(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    if family in MODEL_CLASSES:
        return getattr(module, MODEL_CLASSES[family])
    models = [getattr(module, name) for name in module.__all__]
    return next(m for head in HEADS for m in models if m.__name__.endswith(head) and issubclass(m, PreTrainedModel))


def tiny_settings(config_class, **changes):
    if dataclasses.is_dataclass(config_class):
        fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    else:  # in the oldest transformers that replay supports
        fields = {name: argument.default for name, argument in inspect.signature(config_class).parameters.items()}
    settings = {name: size for name, size in SETTINGS.items() if name in fields}
    settings |= {name: 0 for name in ("pad_token_id", "bos_token_id", "eos_token_id") if fields.get(name)}
    default = config_class()
    for name in config_class.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = tiny_settings(type(part), **(changes if name == "text_config" else {}))
    own_changes = {} if "text_config" in settings else changes
    return settings | OVERRIDES.get(config_class.model_type, {}) | own_changes


def tiny_model(family, **changes):
    """Every weight is random. With routers and biases at their zero defaults, a wrong formula would pass."""
    torch.manual_seed(0)
    model_type = model_class(family)
    model = model_type(model_type.config_class(**tiny_settings(model_type.config_class, **changes)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.2)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        for name, buffer in model.named_buffers():
            if "bias" in name and buffer.is_floating_point():
                buffer.normal_(std=0.1)
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), EXPERTS).topk(TOP_K).indices)
    return model.to(DEVICE).train()


def in_dtype(model, dtype):
    model.to(dtype)
    if type(model).__name__.startswith("Inkling2"):  # its routers compute in float32, and from_pretrained keeps them so
        for name, module in model.named_modules():
            if name.endswith(".gate"):
                module.float()
    return model
