"""Times a whole GRPO step of the example's model, with `install` and without.

Two trainers take turns, a step each, so that a slow moment of the machine hits both. Both sample the same tokens,
because they share a seed and do not learn. Without replay, the server sends no routing.
"""

import copy
import tempfile
import time
from statistics import median, quantiles

from vllm_on_cpu import Server  # isort: skip  (it must come before TRL)

import torch
from transformers import TrainerCallback
from trl_grpo import make_trainer, small_model

import routed_experts.trl

ROUNDS = 15


class Timed(TrainerCallback):
    """A trainer whose `step` returns the seconds from generating to logging."""

    def __init__(self, folder: str, width: int, *, use_vllm: bool, replay: bool) -> None:
        model = small_model(width)
        self.server = Server(copy.deepcopy(model).bfloat16(), return_routed_experts=replay).__enter__()
        self.trainer = make_trainer(model, self.server.url, folder, use_vllm=use_vllm, max_steps=1, learning_rate=0.0)
        if replay:
            routed_experts.trl.install(self.trainer)
        self.trainer.add_callback(self)

    def step(self) -> float:
        Server.current = self.server
        torch.manual_seed(0)
        self.trainer.train()
        return self.seconds

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds = time.perf_counter() - self.start


def main() -> None:
    print("sampler   width  step without  replay adds (quartiles)")
    for width in (64, 192):
        for sampler in ("server", "generate"):
            with tempfile.TemporaryDirectory() as folder:
                plain, forced = (Timed(folder, width, use_vllm=sampler == "server", replay=on) for on in (False, True))
                _warm_up, *pairs = ((plain.step(), forced.step()) for _ in range(1 + ROUNDS))
            low, middle, high = quantiles(with_it / without - 1 for without, with_it in pairs)
            step = median(without for without, _ in pairs)
            print(f"{sampler:9} {width:5}  {step * 1000:9.0f} ms  {middle:+.1%} ({low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    main()
