"""Evidence from the real Granite 3.1 MoE. Usage: granite.py [logprobs] [wrong] [right]; by default all three.

logprobs: how far bf16 logprobs are from fp32 ones, with and without replay of the fp32 routing.
wrong, right: which rows give a ForeignRoutingWarning. It fails if wrong ones do not, or right ones do.
"""

import re
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import routed_experts as rx
from routed_experts.torch import ForeignRoutingWarning, RouterReplay

DATA = Path(__file__).parents[2] / "data"
TEXT, RECORDED = (np.load(DATA / "routing" / name) for name in ("granite_token_ids.npy", "granite.npy"))
TOKENS = 512
LONG_TEXT = TEXT[None, :TOKENS]
# The shortest samples that are judged, whose overlap varies most. Each is a text of its own.
SHORT_TEXTS = TEXT[TOKENS : TOKENS + 24 * 17].reshape(24, 17)
# Steps and learning rate. RL usually trains at 1e-6.
DRIFTS = [(8, 1e-5), (2, 1e-4)]


class SumInFp32(TorchFunctionMode):
    """Multiplies bf16 matrices as a GPU does: sums in fp32, and rounds once. Many CPUs are far slower otherwise."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            return func(*(None if each is None else each.float() for each in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def load(dtype):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    # Only the eager experts multiply through `linear`, where `SumInFp32` sees them.
    experts = {} if dtype == torch.float32 else {"experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **experts)
    return model, RouterReplay(model)


@torch.no_grad()
def score(model, replay, tokens, ids=None):
    """Each next token's logprob, and the routers' own choices. `ids` are forced, but for each line's last row."""
    input_ids = torch.tensor(tokens, dtype=torch.long)
    samples = None if ids is None else [rx.Sample(line, rows[:-1]) for line, rows in zip(tokens, ids, strict=True)]
    with nullcontext() if samples is None else replay.force(samples), replay.capture() as seen, SumInFp32():
        logits = model(input_ids=input_ids).logits[:, :-1].float()
    return logits.log_softmax(-1).gather(-1, input_ids[:, 1:, None]), seen.ids.numpy()


def judge(model, replay, tokens, ids):
    """The overlap of each sample, and how many samples were warned of."""
    own = score(model, replay, tokens, ids)[1]
    with warnings.catch_warnings(record=True, action="always", category=ForeignRoutingWarning) as caught:
        replay.metrics()
    text = " ".join(str(warning.message) for warning in caught)
    warned = len(re.findall(r"sample \d+", text)) + sum(map(int, re.findall(r"and (\d+) more", text)))
    return (own[:, :-1, :, :, None] == ids[:, :-1, :, None, :]).any(axis=-1).mean(axis=(1, 2, 3)), warned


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
    """Another text's are from later in the recording. Stale ones fill a long text's last quarter, or a short text."""
    other = RECORDED[-right[:, :, 0, 0].size :].reshape(right.shape)
    kept = right.shape[1] * 3 // 4 if right.shape[1] == TOKENS else 0
    return {
        "shifted by one token": np.roll(right, 1, axis=1),
        "another text's": other,
        "another layer's": np.roll(right, 1, axis=2),
        "stale": np.concatenate([right[:, :kept], np.roll(right, (1, 100), axis=(0, 1))[:, kept:]], axis=1),
    }


def print_verdicts(name, model, replay, rows, is_right):
    """One line of the table, for the long text and the short ones."""
    results = [judge(model, replay, tokens, ids) for tokens, ids in zip((LONG_TEXT, SHORT_TEXTS), rows, strict=True)]
    cells = [f"{each.min():.2f} to {each.max():.2f} | {warned} of {len(each)}" for each, warned in results]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if any(warned != (0 if is_right else len(each)) for each, warned in results):
        failures.append(name)


def print_logprob_gaps(server):
    reference, recorded, trainer = score(*server, LONG_TEXT)[0], RECORDED[None, :TOKENS], load(torch.bfloat16)
    print("| Trainer | Routers whose own choice differs | Mean logprob gap | KL (k3) |\n|---|---|---|---|")
    gaps = []
    for name, ids in (("no replay", None), ("replay", recorded), ("replay, one token off", np.roll(recorded, 1, 1))):
        logprobs, own = score(*trainer, LONG_TEXT, ids)
        mismatch = rx.diff((recorded if ids is None else ids)[0, :-1], own[0, :-1]).router_rate
        gap = logprobs - reference
        gaps.append(gap.abs().mean())
        print(f"| bf16, {name} | {mismatch:.1%} | {gaps[-1]:.3f} | {(gap.exp() - 1 - gap).mean():.2g} |", flush=True)
    if not gaps[1] < gaps[0] < gaps[2]:
        failures.append("logprobs")


parts, failures = sys.argv[1:] or ["logprobs", "wrong", "right"], []
server = load(torch.float32)
if "logprobs" in parts:
    print_logprob_gaps(server)
if parts != ["logprobs"]:
    right = (RECORDED[None, :TOKENS], score(*server, SHORT_TEXTS)[1])
    print(f"\n| Rows | Overlap, {TOKENS} tokens | Warned | Overlap, 17 tokens | Warned |\n|---|---|---|---|---|")
if "wrong" in parts:
    wrong = [wrong_rows(ids) for ids in right]
    for name in wrong[0]:
        print_verdicts(name, *server, [rows[name] for rows in wrong], is_right=False)
if "right" in parts:
    print_verdicts("right, in bf16", *load(torch.bfloat16), right, is_right=True)
    for steps, rate in DRIFTS:
        train(server[0], steps, rate)
        print_verdicts(f"right, after {steps} more steps at {rate:g}", *server, right, is_right=True)
assert not failures, failures
