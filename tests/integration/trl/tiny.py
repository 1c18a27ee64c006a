"""The models that the tests of every trainer use."""

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM, Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

LAYERS, EXPERTS, TOP_K = 2, 8, 2
END, PAD = 256, 257


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    # Large weights, so that other experts give clearly other logprobs.
    config = Qwen3MoeConfig(vocab_size=259, eos_token_id=END, initializer_range=0.3, **sizes, **experts)
    return Qwen3MoeForCausalLM(config)


def tiny_vision_model():
    torch.manual_seed(0)
    text = {"vocab_size": 263, "hidden_size": 16, "moe_intermediate_size": 16, "head_dim": 8, "eos_token_id": END}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    text |= {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    names = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
    ids = {name: 259 + number for number, name in enumerate(names)}
    return Qwen3VLMoeForConditionalGeneration(Qwen3VLMoeConfig(text_config=text, vision_config=vision, **ids))
