"""Trains a small MoE model with GRPO, without replay and with it, and plots the gap between sampler and trainer.

Usage: python examples/trl_grpo.py PLOT.png

The model learns to continue the alphabet. It trains in fp32, and its sampler runs in bf16.
"""

import copy
import string
import sys
import tempfile
from itertools import pairwise
from statistics import mean

from mock_vllm import Server  # isort: skip  (it must come before TRL)

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, PrinterCallback, Qwen3MoeConfig, Qwen3MoeForCausalLM

import routed_experts.trl
from trl import GRPOConfig, GRPOTrainer

STEPS = 80
SEEDS = range(42, 46)  # runs differ too much for one to be judged
LETTERS = string.ascii_lowercase
GAP = "sampling/sampling_logp_difference"  # TRL's own metric: |trainer's logprob - sampler's logprob|


def small_model(width: int = 64) -> Qwen3MoeForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_attention_heads": 4, "num_key_value_heads": 4}
    experts = {"num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 2, "norm_topk_prob": True}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=27, eos_token_id=26, **sizes, **experts))


def letters_in_order(prompts: list[str], completion_ids: list[list[int]], **_: object) -> list[float]:
    """The reward: how many letters are the successor of the one before."""
    texts = ([LETTERS.index(prompt[-1]), *ids] for prompt, ids in zip(prompts, completion_ids, strict=True))
    return [float(sum(b == (a + 1) % 26 for a, b in pairwise(text))) for text in texts]


def make_trainer(
    model: Qwen3MoeForCausalLM, server_url: str, folder: str, *, replay: bool, **changes: object
) -> GRPOTrainer:
    vocabulary = {token: index for index, token in enumerate([*LETTERS, "<end>"])}
    options = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": server_url,
        "max_steps": STEPS,
        "learning_rate": 3e-3,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 128,
        "num_generations": 16,
        "max_completion_length": 8,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer_class = routed_experts.trl.with_replay(GRPOTrainer) if replay else GRPOTrainer
    trainer = trainer_class(
        model,
        reward_funcs=letters_in_order,
        args=GRPOConfig(folder, **options | changes),
        train_dataset=Dataset.from_dict({"prompt": [a + b for a, b in pairwise(LETTERS + "a")]}),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.BPE(vocabulary, [])), eos_token="<end>"
        ),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(*, replay: bool, seed: int) -> list[dict[str, float]]:
    model = small_model()
    with Server(copy.deepcopy(model).bfloat16()) as server, tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, server.url, folder, replay=replay, seed=seed)
        trainer.train()
    return trainer.state.log_history[:-1]


def main(path: str) -> None:
    panels = {f"{GAP}/mean": "Mean logprob gap", f"{GAP}/max": "Largest logprob gap", "reward": "Reward"}
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    axes = dict(zip(panels, figure.subplots(1, 3), strict=True))
    for label, replay, colour in [("without replay", False, "C0"), ("with replay", True, "C1")]:
        runs = [train(replay=replay, seed=seed) for seed in SEEDS]
        for key, title in panels.items():
            curves = [[log[key] for log in logs] for logs in runs]
            for index, curve in enumerate(curves):
                axes[key].plot(range(1, STEPS + 1), curve, colour, label=None if index else label, linewidth=0.7)
            axes[key].set(title=title, xlabel="step", yscale="linear" if key == "reward" else "log")
            print(f"{title}, {label}, averaged over each seed's steps:", *(f"{mean(curve):.4f}" for curve in curves))
    axes["reward"].legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
