"""Evidence from the real Granite 3.1 MoE, in fp32 as the server and in bf16 as the trainer.

It prints what replay does to logprobs, and which rows give a ForeignRoutingWarning. It fails if right rows warn, if
wrong ones do not, or if replay does not bring the logprobs closer.
"""

import re
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import routed_experts as rx
from routed_experts.torch import ForeignRoutingWarning, RouterReplay

DATA = Path(__file__).parents[2] / "data"
TEXT, RECORDED = (np.load(DATA / "routing" / name) for name in ("granite_token_ids.npy", "granite.npy"))
TOKENS = 512
# The shortest samples that are judged, whose overlap varies most. Each is a text of its own.
SHORT_TEXTS = TEXT[TOKENS : TOKENS + 24 * 17].reshape(24, 17)
# Steps and learning rate. RL usually trains at 1e-6.
DRIFTS = [(8, 1e-5), (2, 1e-4)]


def load(dtype):
    model = AutoModelForCausalLM.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct", dtype=dtype)
    return model, RouterReplay(model)


@torch.no_grad()
def score(model, replay, tokens, ids=None):
    """Each next token's logprob, and the routers' own choices. `ids` are forced, but for each line's last row."""
    input_ids = torch.tensor(tokens, dtype=torch.long)
    samples = None if ids is None else [rx.Sample(line, rows[:-1]) for line, rows in zip(tokens, ids, strict=True)]
    with nullcontext() if samples is None else replay.force(samples), replay.capture() as seen:
        logits = model(input_ids=input_ids).logits[:, :-1].float()
    return logits.log_softmax(-1).gather(-1, input_ids[:, 1:, None]), seen.ids.numpy()


def judge(model, replay, tokens, ids):
    """The logprobs, the overlap of each sample, how many samples were warned of, and the metrics."""
    logprobs, own = score(model, replay, tokens, ids)
    with warnings.catch_warnings(record=True, action="always", category=ForeignRoutingWarning) as caught:
        metrics = replay.metrics()
    text = " ".join(str(warning.message) for warning in caught)
    warned = len(re.findall(r"sample \d+", text)) + sum(map(int, re.findall(r"and (\d+) more", text)))
    overlaps = (own[:, :-1, :, :, None] == ids[:, :-1, :, None, :]).any(axis=-1).mean(axis=(1, 2, 3))
    return logprobs, overlaps, warned, metrics


def train(model, steps, rate):
    """Every weight moves by the whole learning rate at each step, as under Adam at its fastest."""

    def update(parameter):
        parameter.data.sub_(parameter.grad.sign_(), alpha=rate)
        parameter.grad = None

    hooks = [parameter.register_post_accumulate_grad_hook(update) for parameter in model.parameters()]
    for step in range(steps):
        input_ids = torch.tensor(TEXT[None, TOKENS - 64 + 64 * step :][:, :64], dtype=torch.long)
        model(input_ids=input_ids, labels=input_ids).loss.backward()
    for hook in hooks:
        hook.remove()


def wrong_rows(right):
    """By name. Another text's rows come from a later part of the recording."""
    other = RECORDED[-right[:, :, 0, 0].size :].reshape(right.shape)
    kept = right.shape[1] * 3 // 4 if right.shape[1] == TOKENS else 0
    return {
        "shifted by one token": np.roll(right, 1, axis=1),
        "another text's": other,
        "another layer's": np.roll(right, 1, axis=2),
        "stale": np.concatenate([right[:, :kept], np.roll(right, (1, 100), axis=(0, 1))[:, kept:]], axis=1),
    }


def print_verdicts(name, model, replay, rows, is_right):
    """One line of the table, for the long text and the short ones. Gives the long text's results."""
    results = [judge(model, replay, tokens, ids) for tokens, ids in zip(TEXTS, rows, strict=True)]
    cells = [f"{each.min():.2f} to {each.max():.2f} | {warned} of {len(each)}" for _, each, warned, _ in results]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if any(warned != (0 if is_right else len(each)) for _, each, warned, _ in results):
        failures.append(name)
    return results[0]


TEXTS, failures = (TEXT[None, :TOKENS], SHORT_TEXTS), []
server = load(torch.float32)
reference = score(*server, TEXTS[0])[0]
right = (RECORDED[None, :TOKENS], score(*server, SHORT_TEXTS)[1])

print(f"| Rows | Overlap, {TOKENS} tokens | Warned | Overlap, 17 tokens | Warned |\n|---|---|---|---|---|")
for steps, rate in DRIFTS:
    train(server[0], steps, rate)
    print_verdicts(f"right, after {steps} more steps at {rate:g}", *server, right, is_right=True)
del server
trainer = load(torch.bfloat16)
replayed, _, _, metrics = print_verdicts("right, in bf16", *trainer, right, is_right=True)
wrong = [wrong_rows(ids) for ids in right]
logprobs = {name: print_verdicts(name, *trainer, [rows[name] for rows in wrong], False)[0] for name in wrong[0]}

free, own = score(*trainer, TEXTS[0])
print("\n| Trainer | Mean logprob gap | KL (k3) |\n|---|---|---|")
gaps = {"no replay": free, "replay": replayed, "replay, shifted by one token": logprobs["shifted by one token"]}
for name in gaps:
    gap = gaps[name] - reference
    gaps[name] = gap.abs().mean()
    print(f"| bf16, {name} | {gaps[name]:.3f} | {(gap.exp() - 1 - gap).mean():.2g} |")
mismatch = rx.diff(RECORDED[: TOKENS - 1], own[0, :-1]).router_rate
print(f"\nRouters that differ in bf16: {mismatch:.1%} in a free pass, {metrics['routing/router_mismatch']:.1%} forced.")
assert not failures, failures
assert gaps["replay"] < gaps["no replay"] < gaps["replay, shifted by one token"]
