"""What `force` costs before the first layer runs, at 128k tokens of 48 x 8, beside `check` of the same ids.

The time runs from entering the block until the model reaches its embedding. So it covers checking and copying the ids,
finding their places in the input, and comparing the tokens. The memory is what the process has gained by then, in the
first block.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import psutil
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import routed_experts as rx
from routed_experts.torch import RouterReplay

SAMPLES, TOKENS, LAYERS, TOP_K, ROUNDS = 8, 16_384, 48, 8, 9


class ReachedEmbeddingError(Exception):
    """Ends a pass where replay's preparation ends. It carries the resident memory."""


def stop(*_: object) -> None:
    raise ReachedEmbeddingError(psutil.Process().memory_info().rss)


def make_samples(experts: int) -> list[rx.Sample]:
    random = np.random.default_rng(0)
    cells = random.random((4096, experts)).argsort()[:, :TOP_K].astype(np.uint8 if experts <= 256 else np.int16)
    rows = (cells[random.integers(len(cells), size=(TOKENS - 1, LAYERS))] for _ in range(SAMPLES))
    return [rx.Sample(random.integers(64, size=TOKENS), ids) for ids in rows]


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(experts: int) -> None:
    sizes = {"vocab_size": 64, "hidden_size": 8, "moe_intermediate_size": 4, "num_attention_heads": 4}
    config = Qwen3MoeConfig(num_hidden_layers=LAYERS, num_experts=experts, num_experts_per_tok=TOP_K, **sizes)
    model = Qwen3MoeForCausalLM(config)
    replay, samples = RouterReplay(model), make_samples(experts)
    model.model.embed_tokens.register_forward_pre_hook(stop)
    input_ids = torch.from_numpy(np.stack([sample.token_ids for sample in samples])).long()
    batch = rx.stack(samples, layout=replay.layout)

    def enter(routing: object) -> int:
        try:
            with replay.force(routing):
                model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        except ReachedEmbeddingError as reached:
            return reached.args[0]
        raise AssertionError("the model did not run")

    before = psutil.Process().memory_info().rss
    held = f"{(enter(samples) - before) / batch.ids.size:.2f}"
    rows = {"samples": (samples, samples, held), "a Batch of int32": (batch, list(batch.ids[:, :-1]), "")}
    for name, (routing, same_ids, memory) in rows.items():
        calls = (lambda r=routing: enter(r), lambda each=same_ids: [rx.check(ids, replay.layout) for ids in each])
        rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
        force, check = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(f"| {name}, {experts} experts | {force:.1f} ms | {check:.1f} ms | {force / check:.2f} | {memory} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| force takes | force | check | Ratio | Bytes an id |\n|---|---|---|---|---|")
    for experts in (128, 512):
        measure(experts)
