"""Forcing a group that holds its prompt once, beside the same group without sharing.

The group is 16 samples of 8,192 prompt and 512 completion tokens at 48 x 8. Only replay's own work is timed: entering
`force`, and the start of the model's call, up to its first module.
"""

import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import routed_experts as rx
from routed_experts.torch import RouterReplay

sys.path.insert(0, str(Path(__file__).parents[1]))
import workload

ROUNDS = 15


class ModelStartedError(Exception):
    """Ends the call once replay has prepared and verified it."""


def stop(*_: object) -> None:
    raise ModelStartedError


def main() -> None:
    sizes = {"hidden_size": 16, "moe_intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(vocab_size=49_000, num_hidden_layers=48, num_experts=32, num_experts_per_tok=8, **sizes)
    model = Qwen3MoeForCausalLM(config)
    replay = RouterReplay(model)
    model.get_input_embeddings().register_forward_pre_hook(stop)
    plain = workload.group()
    shared, input_ids = rx.share_prefixes(plain), torch.tensor(np.stack([sample.token_ids for sample in plain])).long()

    def seconds(samples: list[rx.Sample]) -> float:
        began = time.perf_counter()
        with suppress(ModelStartedError), replay.force(samples):
            model(input_ids=input_ids)
        return time.perf_counter() - began

    pairs = [(seconds(plain), seconds(shared)) for _ in range(ROUNDS + 2)][2:]
    without, with_sharing = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    print(
        f"force of a shared group: {with_sharing:.1f} ms = {with_sharing / without:.3f}x the {without:.1f} ms without"
    )


if __name__ == "__main__":
    main()
