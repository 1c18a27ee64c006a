"""Routing that any process can work out from the tokens, and routers that are forced by hand. No routed_experts."""

from functools import cache

import numpy as np
import torch
from tiny import EXPERTS, LAYERS, TOP_K, tiny_model


def random_rows(tokens):
    """A row for each token but the last, seeded by the tokens up to it."""
    scores = [np.random.default_rng(tokens[:end]).random((LAYERS, EXPERTS)) for end in range(1, len(tokens))]
    return np.argsort(scores)[..., :TOP_K].astype(np.uint8)


@cache
def _server_model():
    with torch.random.fork_rng():
        model = tiny_model().eval().requires_grad_(False)
        for layer in model.model.layers:
            layer.mlp.gate.weight += 0.015 * torch.randn_like(layer.mlp.gate.weight)
    return model


@torch.no_grad()
def own_rows(tokens):
    """What the untrained model chooses, with enough noise in its routers that near ties go the other way."""
    twin, chosen = _server_model(), []
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda *call: chosen.append(call[2][2])) for layer in twin.model.layers
    ]
    twin.model(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1).numpy().astype(np.uint8)


def force_by_hand(model, rows_of):
    """Makes a Qwen3-MoE follow `rows_of` on padded input, unless it is a reference with its LoRA turned off."""
    backbone = next(module for module in model.modules() if hasattr(module, "embed_tokens"))
    wanted = None

    def look_up_rows(_, args, kwargs):
        nonlocal wanted
        wanted = torch.full((*kwargs["input_ids"].shape, LAYERS, TOP_K), -1)
        if getattr(backbone.layers[0].self_attn.q_proj, "disable_adapters", False):
            return
        for row, (ids, mask) in enumerate(zip(kwargs["input_ids"], kwargs["attention_mask"], strict=True)):
            positions = mask.nonzero().flatten()
            rows = torch.from_numpy(rows_of(ids[positions].tolist())).long()
            wanted[row, positions[: len(rows)]] = rows

    def route(layer, gate, hidden, output):
        experts = wanted.flatten(0, 1)[:, layer]
        experts = torch.where(experts < 0, output[2], experts)
        return output[0], (hidden @ gate.weight.T).softmax(-1).gather(-1, experts), experts

    backbone.register_forward_pre_hook(look_up_rows, with_kwargs=True)
    for number, layer in enumerate(backbone.layers):
        layer.mlp.gate.register_forward_hook(lambda gate, args, output, n=number: route(n, gate, args[0], output))
