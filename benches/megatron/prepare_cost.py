"""Prepares one rank's routing for a micro-batch of 32k tokens of 48 x 8, at TP 4, CP 2 and PP 4.

Ours is timed on a real GPTModel, from entering `force` until the decoder's first layer would run, with the tokens
verified, less what the same call takes on a model without replay. The peer is the frameworks' way, which verifies
nothing: pad and join every layer's rows, then cut.
"""

import ctypes
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from on_cpu import stand_in_for_cuda

stand_in_for_cuda()

import numpy as np  # noqa: E402
import torch  # noqa: E402
import trainers  # noqa: E402
from models import gpt_chunks  # noqa: E402
from ranks import as_rank  # noqa: E402

import workload  # noqa: E402
from routed_experts import Sample  # noqa: E402
from routed_experts.megatron import RouterReplay  # noqa: E402

TP, CP, PP = 4, 2, 4
TP_RANK, CP_RANK, STAGE = 1, 0, 1
LAYERS = slice(12, 24)
TOKENS, ROUNDS = 32_768, 41


class PreparedError(Exception):
    """Stops the model's call before its first layer."""


def pad_join_and_cut(routing: list[torch.Tensor]) -> torch.Tensor:
    """As slime does it, with one copy less: only this rank's layers are made contiguous, in one step."""
    pieces = []
    for rows in routing:
        padding = 1 + -(len(rows) + 1) % (2 * CP * TP)
        chunks = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])]).chunk(2 * CP)
        pieces += [chunks[CP_RANK], chunks[-1 - CP_RANK]]
    return torch.cat(pieces).chunk(TP)[TP_RANK][:, LAYERS].transpose(0, 1).contiguous()


def prepare(replay: RouterReplay | None, model: torch.nn.Module, samples: list[Sample], given: dict[str, Any]) -> None:
    with suppress(PreparedError), replay.force(samples) if replay else nullcontext():
        model(**given)


def stop(*_: object) -> None:
    raise PreparedError


def medians(contenders: dict[str, Callable[[], Any]]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            contender()  # each is timed with its own code and data as warm as they get
            began = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


def check_same_rows(replay: RouterReplay, model: Any, samples: list[Sample], given: Any, peer: torch.Tensor) -> None:
    chosen: list[torch.Tensor] = []
    routers = [layer.mlp.router for layer in model.decoder.layers]
    hooks = [router.register_forward_hook(lambda _, __, output: chosen.append(output[1])) for router in routers]
    # The model is random, so the guard would reject the rows.
    with torch.no_grad(), RouterReplay(model, layout=replay.layout, guard=False).force(samples):
        model(**given)
    for hook in hooks:
        hook.remove()
    is_chosen = torch.stack(chosen).gather(2, peer.long()).all(dim=2)
    assert is_chosen[:, peer[0].any(dim=1)].all()
    replay.metrics()


def main() -> None:
    # The peer reuses freed memory, so that no ratio comes from its page faults: M_MMAP_MAX and M_TRIM_THRESHOLD.
    for option, value in ((-4, 0), (-1, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)
    (model,), (plain,) = gpt_chunks(workload.LAYOUT), gpt_chunks(workload.LAYOUT)
    plain.decoder.register_forward_pre_hook(stop)
    model.set_input_tensor(torch.randn(TOKENS // CP // TP, 1, model.config.hidden_size))
    replay = RouterReplay(model, layout=workload.LAYOUT)
    for count in (1, 4, 16):
        length = TOKENS // count - 3
        arrays = np.split(workload.routing(count * (length - 1)), count)
        samples = [Sample(np.random.default_rng(0).integers(1, 50_000, length), ids) for ids in arrays]
        # SGLang's int32 is what slime holds, and verl holds int16.
        routing = {dtype: [torch.tensor(ids, dtype=dtype) for ids in arrays] for dtype in (torch.int32, torch.int16)}
        given = trainers.verl(samples, is_first_stage=True)
        check_same_rows(replay, model, samples, given, pad_join_and_cut(routing[torch.int32]))
        peers = {f"peer in {dtype}": partial(pad_join_and_cut, rows) for dtype, rows in routing.items()}
        calls = {
            "ours": partial(prepare, replay, model, samples, given),
            "plain": partial(prepare, None, plain, [], given),
        }
        with model.decoder.register_forward_pre_hook(stop):
            found = medians(calls | peers)
        ours = found.pop("ours") - found.pop("plain")
        ratios = "  ".join(f"{name} {other * 1e3:.2f} ms = {other / ours:.1f}x" for name, other in found.items())
        print(f"{count:2} samples: ours {ours * 1e3:.3f} ms | {ratios}".replace("torch.", ""))


if __name__ == "__main__":
    with as_rank((STAGE * CP + CP_RANK) * TP + TP_RANK, TP, CP, PP):
        main()
