"""Proves router replay on a small Qwen3-MoE. Needs torch and transformers; `make replay` runs it.

The rollout's routing is captured, sent as vLLM sends it, stitched, stacked, and forced back into the routers.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from routed_experts import MoeLayout, RoutedExperts, Trajectory, encode, from_response, stack

RouterOutput = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
# The prompt and completion length of each turn of each conversation.
CONVERSATIONS = [[(6, 5), (15, 7), (26, 6)], [(9, 4), (17, 5)]]
WIDTH = 32

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=64,
    moe_intermediate_size=32,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=16,
    num_experts_per_tok=4,
    mlp_only_layers=[0],
    initializer_range=0.2,
    # Computes each token apart. Grouped by expert, its rounding would depend on where the filler rows go.
    experts_implementation="batched_mm",
)
model = Qwen3MoeForCausalLM(config).eval()
layout = MoeLayout.from_config(config)
routers = {
    layer: model.model.layers[layer].mlp.gate for layer in range(layout.layers) if layer not in layout.dense_layers
}


@contextmanager
def on_routers(hook: Callable[[int, RouterOutput], RouterOutput | None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer, router in routers.items():
            hooks.enter_context(router.register_forward_hook(lambda _, __, output, layer=layer: hook(layer, output)))
        yield


def capture(ids: torch.Tensor, layer: int, output: RouterOutput) -> None:
    ids[:, :, layer] = output[2].view(*ids.shape[:2], -1)


def force(ids: torch.Tensor, layer: int, output: RouterOutput) -> RouterOutput:
    """The experts are the given ones. Their weights still come from the router, which can then learn."""
    logits, experts = output[0], ids[:, :, layer].reshape(-1, layout.top_k).long()
    weights = logits.softmax(dim=-1, dtype=torch.float).gather(-1, experts)
    return logits, weights / weights.sum(dim=-1, keepdim=True) if config.norm_topk_prob else weights, experts


def vllm_reply(tokens: list[int], prompt_len: int, start: int, routing: np.ndarray) -> bytes:
    text = encode(routing[start : len(tokens) - 1], "vllm", layout=layout)
    choice = {"index": 0, "token_ids": tokens[prompt_len:], "routed_experts": text}
    return json.dumps({"prompt_token_ids": tokens[:prompt_len], "choices": [choice]}).encode()


def stitch(tokens: list[int], turns: list[tuple[int, int]], routing: np.ndarray) -> RoutedExperts:
    trajectory = Trajectory(layout)
    for prompt_len, completion_len in turns:
        sequence = tokens[: prompt_len + completion_len]
        start = trajectory.next_start(sequence[:prompt_len])
        body = vllm_reply(sequence, prompt_len, start, routing)
        trajectory.add(from_response(body, start=start, layout=layout, required=True), sequence)
    return trajectory.finish(sum(turns[-1]))


def main() -> int:
    tokens = torch.randint(config.vocab_size, (len(CONVERSATIONS), WIDTH))
    captured = torch.zeros(*tokens.shape, layout.layers, layout.top_k, dtype=torch.long)
    with on_routers(partial(capture, captured)):
        rollout = model(tokens).logits

    samples = [stitch(tokens[i].tolist(), turns, captured[i].numpy()) for i, turns in enumerate(CONVERSATIONS)]
    shared = torch.from_dlpack(samples[0])
    is_shared = shared.data_ptr() == np.asarray(samples[0]).ctypes.data and bool(
        (shared[:-1] == captured[0, :-1]).all()
    )
    batch = stack(samples, [len(sample) for sample in samples], layout=layout, pad_to=WIDTH)
    ids, real = torch.from_dlpack(batch.ids), torch.from_dlpack(batch.mask)

    def largest_error(forced: torch.Tensor) -> float:
        with on_routers(partial(force, forced)):
            return float((model(tokens).logits - rollout)[real].abs().max())

    replayed, shifted = largest_error(ids), largest_error(ids.roll(1, dims=1))
    print(f"torch.from_dlpack shares the right ids: {is_shared}")
    print(f"largest logit error at {int(real.sum())} real positions: {replayed:g} replayed, {shifted:g} shifted by one")
    return 0 if is_shared and replayed == 0 and shifted > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
