"""Prints how far Granite's bf16 logprobs are from its fp32 ones, with and without replay of the fp32 routing."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import routed_experts as rx
from routed_experts.torch import RouterReplay

TOKENS = 512
DATA = Path(__file__).parents[2] / "data" / "routing"

token_ids, recorded = (np.load(DATA / name)[:TOKENS] for name in ("granite_token_ids.npy", "granite.npy"))
input_ids = torch.tensor(token_ids, dtype=torch.long)[None]


def as_sample(ids):
    return rx.Sample(token_ids, rx.RoutedExperts.from_numpy(ids[:-1]))


def load(dtype):
    model = AutoModelForCausalLM.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct", dtype=dtype)
    return model, RouterReplay(model)


@torch.no_grad()
def score(model, replay, forced=None):
    """Each next token's logprob, and how the experts that ran differ from the recorded ones."""
    with replay.force(as_sample(forced)) if forced is not None else nullcontext(), replay.capture() as seen:
        logits = model(input_ids=input_ids).logits[0, :-1].float()
    used = seen.ids[0].numpy() if forced is None else forced
    return logits.log_softmax(-1).gather(-1, input_ids[0, 1:, None]), rx.diff(as_sample(recorded), as_sample(used))


def report(name, logprobs, mismatch):
    gap = logprobs - reference
    kl = (gap.exp() - 1 - gap).mean()
    rates = f"{mismatch.router_rate:.1%} | {mismatch.token_rate:.1%}"
    print(f"| {name} | {rates} | {gap.abs().mean():.3f} | {kl:.2g} |", flush=True)


reference, mismatch = score(*load(torch.float32))
print(f"{TOKENS} tokens. In fp32, {mismatch.router_rate:.2%} of routers differ from the recorded routing.\n")
print("| Trainer | Routers that differ | Tokens that differ | Mean logprob gap | KL (k3) |\n|---|---|---|---|---|")
trainer = load(torch.bfloat16)
report("bf16, no replay", *score(*trainer))
report("bf16, replay", *score(*trainer, recorded))
report("bf16, replay shifted by one token", *score(*trainer, np.roll(recorded, 1, axis=0)))
