"""What replay adds to a training step of a small Qwen3-MoE, on one CPU thread.

The baseline is the same model with nothing attached. Replay forces the model's own routing, so that both give each
expert the same tokens. Its time includes `force(samples)`, the check of the tokens, the guard and `metrics()`.
The two take turns in going first, and share their weights, so that neither gains from where those lie in memory.
"""

import copy
import statistics
import time
from contextlib import nullcontext

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import routed_experts as rx
from routed_experts.torch import RouterReplay

# hidden size, experts, top_k, samples, tokens, checkpointing, rounds
CASES = [
    (64, 16, 4, 2, 32, False, 60),
    (64, 16, 4, 4, 128, False, 60),
    (128, 32, 4, 4, 128, False, 50),
    (128, 32, 4, 4, 128, True, 36),
    (256, 64, 8, 1, 512, False, 14),
    (256, 64, 8, 4, 512, False, 4),
]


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


def time_step(model: Qwen3MoeForCausalLM, input_ids: torch.Tensor, samples: list[rx.Sample] | None) -> float:
    """Forward and backward. An optimizer's step would add the same to both sides."""
    model.zero_grad()
    replay = RouterReplay(model) if samples else None
    start = time.thread_time()
    with replay.force(samples) if replay else nullcontext():
        loss = model(input_ids=input_ids, labels=input_ids).loss
    loss.backward()
    if replay:
        replay.metrics()
    return time.thread_time() - start


def measure(
    hidden: int, experts: int, top_k: int, batch_rows: int, tokens: int, checkpointing: bool, rounds: int
) -> None:
    plain = build(hidden, experts, top_k)
    if checkpointing:
        plain.activation_checkpointing_enable({"use_reentrant": False})
    replayed = copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()})
    input_ids = torch.randint(1024, (batch_rows, tokens))
    with RouterReplay(replayed).capture() as seen:
        replayed(input_ids=input_ids)
    samples = [rx.Sample(row, ids[:-1]) for row, ids in zip(input_ids, seen.ids, strict=True)]

    sides, pairs = [(plain, input_ids, None), (replayed, input_ids, samples)], []
    for turn in range(rounds + 2):
        order = -1 if turn % 2 else 1
        pairs.append([time_step(*side) for side in sides[::order]][::order])
    without, with_replay = (statistics.median(times) * 1e3 for times in zip(*pairs[2:], strict=True))
    ratio = statistics.median(second / first for first, second in pairs[2:])
    model = f"hidden size {hidden}, top {top_k} of {experts}" + ", checkpointed" * checkpointing
    print(f"| {model} | {batch_rows} x {tokens} | {without:.1f} ms | {with_replay:.1f} ms | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Qwen3-MoE, 4 layers | Tokens | Without | With replay | Median ratio |\n|---|---|---|---|---|")
    for case in CASES:
        measure(*case)
