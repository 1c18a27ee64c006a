"""What replay adds to a training step of a small Qwen3-MoE, on one CPU thread.

The baseline is the same model with nothing attached. Replay forces the model's own routing, so that both give each
expert the same tokens, and its time includes checking the batch and its token ids. The two take turns.
"""

import copy
import statistics
import time
from contextlib import nullcontext

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import routed_experts as rx
from routed_experts.torch import RouterReplay

# hidden size, experts, top_k, samples, tokens, rounds
CASES = [(64, 16, 4, 2, 32, 150), (128, 32, 4, 4, 128, 30), (256, 64, 8, 2, 512, 9)]


def build(hidden: int, experts: int, top_k: int) -> Qwen3MoeForCausalLM:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=1024,
        hidden_size=hidden,
        moe_intermediate_size=hidden // 2,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=experts,
        num_experts_per_tok=top_k,
        use_cache=False,
    )
    return Qwen3MoeForCausalLM(config).train()


def time_step(model: Qwen3MoeForCausalLM, input_ids: torch.Tensor, forcing: object) -> float:
    """Forward and backward. An optimizer's step would add the same to both sides."""
    model.zero_grad()
    start = time.perf_counter()
    with forcing:
        loss = model(input_ids=input_ids, labels=input_ids).loss
    loss.backward()
    return time.perf_counter() - start


def measure(hidden: int, experts: int, top_k: int, samples: int, tokens: int, rounds: int) -> None:
    plain = build(hidden, experts, top_k)
    replayed, input_ids = copy.deepcopy(plain), torch.randint(1024, (samples, tokens))
    replay = RouterReplay(replayed)
    with replay.capture() as seen:
        replayed(input_ids=input_ids)
    routing = (rx.RoutedExperts.from_numpy(ids[:-1].numpy()) for ids in seen.ids)
    batch = rx.stack(list(map(rx.Sample, input_ids.numpy(), routing)), layout=replay.layout)

    pairs = [
        (time_step(plain, input_ids, nullcontext()), time_step(replayed, input_ids, replay.force(batch)))
        for _ in range(rounds + 2)
    ][2:]
    without, with_replay = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    ratio = statistics.median(second / first for first, second in pairs)
    model = f"hidden size {hidden}, top {top_k} of {experts}"
    print(f"| {model} | {samples} x {tokens} | {without:.1f} ms | {with_replay:.1f} ms | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Qwen3-MoE, 4 layers | Tokens | Without | With replay | Median ratio |\n|---|---|---|---|---|")
    for case in CASES:
        measure(*case)
