"""The model that the tests of every trainer use."""

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

LAYERS, EXPERTS, TOP_K = 2, 8, 2
END, PAD = 256, 257


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    # Large weights, so that other experts give clearly other logprobs.
    config = Qwen3MoeConfig(vocab_size=259, eos_token_id=END, initializer_range=0.3, **sizes, **experts)
    return Qwen3MoeForCausalLM(config)
