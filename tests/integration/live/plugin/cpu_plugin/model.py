"""A Qwen3-MoE from transformers, run as an inference engine runs it: many requests at once, over a paged cache."""

from dataclasses import dataclass

import torch
from transformers import AttentionInterface, AutoModelForCausalLM


@dataclass
class Chunk:
    """The tokens that one step runs for one request."""

    token_ids: list[int]
    slots: torch.Tensor  # where the cache holds each position of the request, up to this chunk's last

    @property
    def start(self):
        return len(self.slots) - len(self.token_ids)

    @property
    def positions(self):
        return torch.arange(self.start, len(self.slots))


class PagedModel(torch.nn.Module):
    """Keeps each token's keys, values and experts in the token's cache slot.

    So `experts[slots]` is what the routers chose for a request, even for a prefix that an earlier request computed.
    """

    def __init__(self, folder):
        super().__init__()
        AttentionInterface.register("paged_cache", self._attend)
        self.module = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="paged_cache")
        self.load_weights(self.module.named_parameters())
        self.moe_layers = []
        for index, layer in enumerate(self.module.model.layers):
            if hasattr(layer.mlp, "gate"):
                self.moe_layers.append(index)
                layer.mlp.gate.register_forward_hook(self._recorder(index))

    @torch.no_grad()
    def load_weights(self, named_weights):
        """Rounds the weights to bf16, and the routers' to fp8, so that they often disagree with an fp32 trainer's.

        The arithmetic stays in fp32, so that a token's experts do not depend on what it is batched with.
        """
        for name, weight in named_weights:
            dtype = torch.float8_e4m3fn if name.endswith("mlp.gate.weight") else torch.bfloat16
            self.module.get_parameter(name).copy_(weight.to(dtype))

    def allocate(self, slots):
        config = self.module.config
        self.keys = torch.zeros(config.num_hidden_layers, config.num_key_value_heads, slots, config.head_dim)
        self.values = torch.zeros_like(self.keys)
        self.experts = torch.zeros(slots, config.num_hidden_layers, config.num_experts_per_tok, dtype=torch.int64)

    @torch.no_grad()
    def forward(self, chunks):
        """Returns the logits that follow each chunk, and the experts of all the chunks' tokens."""
        self.chunks = chunks
        self.new_slots = torch.cat([chunk.slots[chunk.start :] for chunk in chunks])
        self.lengths = [len(chunk.token_ids) for chunk in chunks]
        output = self.module(
            input_ids=torch.tensor([[token for chunk in chunks for token in chunk.token_ids]]),
            position_ids=torch.cat([chunk.positions for chunk in chunks])[None],
            logits_to_keep=torch.tensor(self.lengths).cumsum(0) - 1,
            use_cache=False,
        )
        return output.logits[0], self.experts[self.new_slots]

    def _recorder(self, layer):
        def record(_router, _inputs, outputs):
            _logits, _weights, experts = outputs
            self.experts[self.new_slots, layer] = experts

        return record

    def _attend(self, attention, query, key, value, _mask, scaling, **_):
        keys, values = self.keys[attention.layer_idx], self.values[attention.layer_idx]
        # Write before any request reads: the scheduler lets a request reuse blocks that this same step fills.
        keys[:, self.new_slots], values[:, self.new_slots] = key[0], value[0]
        outputs = []
        for chunk, queries in zip(self.chunks, query[0].split(self.lengths, dim=1), strict=True):
            is_visible = torch.arange(len(chunk.slots)) <= chunk.positions[:, None]
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    queries, keys[:, chunk.slots], values[:, chunk.slots], is_visible, scale=scaling
                )
            )
        return torch.cat(outputs, dim=1).transpose(0, 1)[None], None
