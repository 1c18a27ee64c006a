"""What replay and its guard do on the real Granite 3.1 MoE. It fails if a target below is missed.

The server is the model in fp32. The trainer is the same model in bf16, and then also with its weights rounded to fp8.
The gap is the mean absolute difference between their logprobs.
"""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import routed_experts as rx
from routed_experts.torch import ForeignRoutingWarning, RouterReplay, model_inputs

DATA = Path(__file__).parents[2] / "data" / "routing"
TEXT, RECORDED = np.load(DATA / "granite_token_ids.npy"), np.load(DATA / "granite.npy")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_FAST_BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
TOKENS = 512
# Packed in front of the text in every pass, always with its right rows. No warning may blame it.
BYSTANDER = TEXT[1024:1048]
STEPS, RATE = 8, 1e-5  # RL usually trains at 1e-6

MAX_RIGHT_ROWS_REJECTED = 0.005
MAX_CHANGE_OF_GAP = 0.02  # right rows: with the guard, against without it
MAX_GAP_OF_WRONG_ROWS = 1.2  # as a multiple of the gap without replay


class SumInFp32(TorchFunctionMode):
    """Multiplies bf16 matrices as a GPU does: sums in fp32, and rounds once. Many CPUs are far slower otherwise."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            return func(*(None if each is None else each.float() for each in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def load(dtype):
    # Only the eager experts multiply through `linear`, where `SumInFp32` sees them.
    experts = {} if dtype == torch.float32 else {"experts_implementation": "eager"}
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **experts).to(DEVICE)


@torch.no_grad()
def copy_weights(server, trainer, precision):
    """fp8 is e4m3, with a scale for each output of each matrix but the embedding."""
    for (name, source), target in zip(server.named_parameters(), trainer.parameters(), strict=True):
        if precision == "fp8" and source.ndim > 1 and "embed" not in name:
            scale = source.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
            source = (source / scale).to(torch.float8_e4m3fn).float() * scale
        target.copy_(source)


def train(model):
    """Every weight moves by the whole learning rate at each step, as under Adam at its fastest."""

    def update(parameter):
        parameter.data.sub_(parameter.grad.sign_(), alpha=RATE)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for step in range(STEPS):
        input_ids = torch.tensor(TEXT[None, TOKENS - 64 + 64 * step :][:, :64], dtype=torch.long, device=DEVICE)
        model(input_ids=input_ids, labels=input_ids).loss.backward()


@torch.no_grad()
def logprobs_of_text(model, samples):
    """The logprob of each token of the second sample but its first."""
    inputs = model_inputs(rx.pack(samples, layout=RouterReplay(model).layout, on_missing="fill"), device=DEVICE)
    with nullcontext() if HAS_FAST_BF16 else SumInFp32():
        logits = model(**inputs).logits[0, len(BYSTANDER) : -1].float()
    return logits.log_softmax(-1).gather(-1, inputs["input_ids"][0, len(BYSTANDER) + 1 :, None])[:, 0].cpu().numpy()


@dataclass
class Result:
    errors: np.ndarray  # the trainer's logprob less the server's, for each token
    rejected: float
    blamed: list[str]

    def gap(self, tokens=None):
        return np.abs(self.errors[:tokens]).mean()

    def kl(self):
        return (np.expm1(self.errors) - self.errors).mean()


class Rollout:
    """The server's logprobs and rows for the text."""

    def __init__(self, server):
        with RouterReplay(server).capture() as seen:
            self.logprobs = logprobs_of_text(server, [rx.Sample(BYSTANDER, None), rx.Sample(TEXT[:TOKENS], None)])
        first, second = np.split(seen.ids[0].cpu().numpy(), [len(BYSTANDER)])
        self.bystander, self.rows = rx.Sample(BYSTANDER, first[:-1], extra={"name": "bystander"}), second[:-1]

    def wrong_rows(self):
        right, other = self.rows, RECORDED[-len(self.rows) :]
        is_scattered = np.random.default_rng(0).permutation(len(right)) < len(right) // 10
        return {
            "Shifted by one token": np.roll(right, 1, axis=0),
            "Another text's": other,
            "Another layer's": np.roll(right, 1, axis=1),
            "A scattered tenth from another text": np.where(is_scattered[:, None, None], other, right),
            "The last 30 of 200 shifted": np.concatenate([right[:169], right[168:198]]),
        }

    def score(self, trainer, rows=None, guard=True):
        """One pass of the trainer, over as much of the text as `rows` covers. Without them, nothing is replayed."""
        replay = RouterReplay(trainer, guard=guard)
        tokens = TEXT[: TOKENS if rows is None else len(rows) + 1]
        samples = [self.bystander, rx.Sample(tokens, rows, extra={"name": "text"})]
        with nullcontext() if rows is None else replay.force(samples):
            logprobs = logprobs_of_text(trainer, samples)
        with warnings.catch_warnings(record=True, action="always", category=ForeignRoutingWarning) as caught:
            rejected = replay.metrics().get("routing/rejected_fraction", 0.0)
        blamed = [sample.extra["name"] for each in caught for sample in getattr(each.message, "samples", ())]
        return Result(logprobs - self.logprobs[: len(logprobs)], rejected, blamed)


def print_headline(free, right, guarded, unguarded):
    print("| The trainer's routing | Logprob gap | KL (k3) |\n|---|---|---|")
    for name, result in {
        "No replay": free,
        "Replay": right,
        "Replay of wrong rows, without the guard": unguarded,
        "Replay of wrong rows, with the guard": guarded,
    }.items():
        print(f"| {name} | {result.gap():.3f} | {result.kl():.2g} |")
    print("\nThe trainer is in bf16, and the wrong rows are shifted by one token.\n")


def main():
    server, trainer = load(torch.float32), load(torch.bfloat16)
    rollout, lines, missed = Rollout(server), [], []

    def report(precision, name, result, baseline, is_met):
        """`baseline` is the gap that the target compares with."""
        gaps = f"{result.gap():.3f} | {baseline:.3f} | {result.gap() / baseline:.2f}"
        lines.append(
            f"| {precision} | {name} | {gaps} | {result.rejected:.1%} | {', '.join(result.blamed) or 'none'} |"
        )
        if not is_met:
            missed.append(f"{precision}: {name}")

    def check_right_rows(precision, name):
        result = rollout.score(trainer, rollout.rows)
        baseline = rollout.score(trainer, rollout.rows, guard=False).gap()
        is_met = result.rejected < MAX_RIGHT_ROWS_REJECTED and abs(result.gap() / baseline - 1) <= MAX_CHANGE_OF_GAP
        report(precision, name, result, baseline, is_met and not result.blamed)
        return result

    def check_wrong_rows(precision, name, rows, free):
        result, baseline = rollout.score(trainer, rows), free.gap(len(rows))
        is_met = result.gap() <= MAX_GAP_OF_WRONG_ROWS * baseline and result.blamed == ["text"]
        report(precision, name, result, baseline, is_met)
        return result

    wrong = rollout.wrong_rows()
    for precision in ("bf16", "fp8"):
        copy_weights(server, trainer, precision)
        free, right = rollout.score(trainer), check_right_rows(precision, "Right")
        shifted, *_ = [check_wrong_rows(precision, name, rows, free) for name, rows in wrong.items()]
        if right.gap() >= free.gap():
            missed.append(f"{precision}: replay does not shrink the gap")
        if precision == "bf16":
            print_headline(free, right, shifted, rollout.score(trainer, wrong["Shifted by one token"], guard=False))
    train(server)
    for precision in ("bf16", "fp8"):
        copy_weights(server, trainer, precision)
        check_right_rows(precision, f"Right, after {STEPS} steps at {RATE:g}")

    print("| Trainer | Rows | Gap with the guard | Baseline | Ratio | Rejected | Sample warned of |")
    print("|---|---|---|---|---|---|---|", *lines, sep="\n")
    print("\nThe baseline is the gap with guard=False for right rows, and the gap without replay for wrong ones.")
    assert not missed, missed


if __name__ == "__main__":
    main()
