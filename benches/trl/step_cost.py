"""Times a whole GRPO step of the example's model, with replay and without.

Two trainers take turns, a step each, so that a slow moment of the machine hits both. Both sample the same tokens,
because they share a seed and do not learn. Without replay, the server sends no routing.
"""

import copy
import gc
import tempfile
import time
from statistics import median, quantiles
from typing import NamedTuple

from mock_vllm import Server  # isort: skip  (it must come before TRL)

import torch
from transformers import TrainerCallback
from trl_grpo import make_trainer, small_model


class Shape(NamedTuple):
    width: int
    rows: int
    new_tokens: int


ROUNDS = 12
# The example's own step, in which the cost for each row weighs most, and one with fewer and longer rows.
SHAPES = [Shape(width=64, rows=128, new_tokens=8), Shape(width=256, rows=16, new_tokens=32)]


class Timed(TrainerCallback):
    """A trainer whose `step` returns the CPU seconds from generating to the metrics, the server's included."""

    def __init__(self, folder: str, shape: Shape, *, use_vllm: bool, replay: bool) -> None:
        model = small_model(shape.width)
        self.server = Server(copy.deepcopy(model).bfloat16(), return_routed_experts=replay).__enter__()
        sizes = {"per_device_train_batch_size": shape.rows, "max_completion_length": shape.new_tokens}
        options = {"use_vllm": use_vllm, "max_steps": 1, "learning_rate": 0.0}
        self.trainer = make_trainer(model, self.server.url, folder, replay=replay, **sizes, **options)
        self.trainer.add_callback(self)

    def step(self) -> float:
        Server.current = self.server
        self.server.random.manual_seed(0)
        torch.manual_seed(0)
        self.trainer.train()
        return self.seconds

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.process_time()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds = time.process_time() - self.start


def main() -> None:
    print("sampler   width  rows  new tokens  step without  replay adds (quartiles)")
    for shape in SHAPES:
        for sampler in ("server", "generate"):
            with tempfile.TemporaryDirectory() as folder:
                plain, forced = (Timed(folder, shape, use_vllm=sampler == "server", replay=on) for on in (False, True))
                gc.freeze()  # or a full collection, which walks all of torch, would land in one step or the other
                _warm_up, *pairs = ((plain.step(), forced.step()) for _ in range(1 + ROUNDS))
            low, middle, high = quantiles(with_it / without - 1 for without, with_it in pairs)
            step = median(without for without, _ in pairs)
            sizes = f"{shape.width:5} {shape.rows:5} {shape.new_tokens:11}"
            print(f"{sampler:9} {sizes}  {step * 1000:9.0f} ms  {middle:+.1%} ({low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    main()
