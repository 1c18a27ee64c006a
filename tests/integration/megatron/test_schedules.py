"""Training steps through Megatron's own pipeline schedules, on gloo ranks."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import judge
import numpy as np
import pytest
import torch
import trainers
from megatron.core.pipeline_parallel import schedules
from models import FULL_RECOMPUTE, LAYOUT, RECOMPUTES, gpt_chunks, hybrid_chunks, needs_hybrid_model, unguarded
from ranks import on_ranks

from routed_experts import MoeLayout
from routed_experts._replay import graph
from routed_experts.megatron import RouterReplay

LENGTHS = [11, 21, 19, 5, 9, 29, 27, 7]
SAMPLES, TABLE = trainers.make_samples(LENGTHS, LAYOUT)
ROUTINGS = judge.forced_routings(TABLE, SAMPLES, LAYOUT)


def run_schedule(chunks, samples, trainer, block, forward_only=False):
    """Runs micro-batches of two samples, each inside `block(chunk, samples)`."""

    def forward_step(micro_batches, model):
        batch = next(micro_batches)
        with block(model, batch):
            output = model(**trainer(batch, model.pre_process))
        return output, lambda logits: (logits.square().mean(), {})

    is_virtual = len(chunks) > 1
    schedule = getattr(schedules, f"forward_backward_pipelining_with{'' if is_virtual else 'out'}_interleaving")
    with torch.set_grad_enabled(not forward_only):
        schedule(
            forward_step_func=forward_step,
            data_iterator=[iter([samples[first : first + 2] for first in range(0, len(samples), 2)]) for _ in chunks],
            model=chunks,
            num_microbatches=len(samples) // 2,
            seq_length=128,
            micro_batch_size=1,
            forward_only=forward_only,
        )


def train(trainer, build=gpt_chunks, layout=LAYOUT, layer_of=lambda number: number - 1, fault=nullcontext, **settings):
    """One step of RL: a pass for the old logprobs, in another order, and then a pass with gradients."""
    samples, table = trainers.make_samples(LENGTHS, layout)
    chunks = build(layout, **(settings if "recompute_granularity" in settings else FULL_RECOMPUTE | settings))
    replay, counts = unguarded(chunks, layout), judge.watch(chunks, table, layer_of)
    with fault():
        run_schedule(
            chunks, samples[::-1], trainer, lambda _, batch: replay.force(batch, on_missing="fill"), forward_only=True
        )
        run_schedule(chunks, samples, trainer, lambda _, batch: replay.force(batch, on_missing="fill"))
    return counts, replay.metrics(torch.distributed.group.WORLD)


def newest_pass_for_every_recompute():
    """The classic fault: a recompute gets the routing of the latest forward pass."""
    passes = []

    def tag(_output, _key, value, *_):
        passes.append(value)

    return patch.multiple(graph, tag=tag, running_tag=lambda _: passes[-1])


def run_all(scenarios, **sizes):
    """For each scenario, the judge's counts over all ranks, and each rank's metrics."""
    ranks = on_ranks(lambda: {name: scenario() for name, scenario in scenarios.items()}, **sizes)
    return {
        name: (sum((rank[name][0] for rank in ranks), Counter()), [rank[name][1] for rank in ranks])
        for name in scenarios
    }


def assert_all_right(counts, routings=ROUTINGS):
    assert (counts["forward wrong"], counts["recompute wrong"]) == (0, 0)
    assert (counts["forward forced"], counts["recompute forced"]) == (2 * routings, routings)
    assert counts["recompute own"] > 0


GPT = {trainer.__name__: partial(train, trainer) for trainer in trainers.ALL} | {
    "virtual stages": partial(train, trainers.nemo_rl, virtual_pipeline_model_parallel_size=2),
    "uneven stages": partial(train, trainers.verl, num_layers_in_first_pipeline_stage=3),
    "selective recompute": partial(train, trainers.slime, **RECOMPUTES["selective"]),
}
BASIC = {"verl", "virtual stages"}


def assert_metrics_of_the_whole_model(metrics_by_rank):
    first, *others = metrics_by_rank
    rows = TABLE[1 : 1 + sum(LENGTHS)]
    rows = rows[rows[:, 0, 0] >= 0]
    loads = np.array([np.bincount(rows[:, layer].ravel(), minlength=8) for layer in LAYOUT.moe_layers])
    assert others == [first] * 7
    assert first["routing/forced_fraction"] == pytest.approx(len(rows) / (sum(LENGTHS) - len(LENGTHS)))
    assert first["routing/max_violation"] == pytest.approx((loads.max(axis=1) / loads.mean(axis=1)).max() - 1)


@pytest.mark.parametrize(
    "names", [pytest.param(BASIC, id="basic"), pytest.param(GPT.keys() - BASIC, id="more", marks=pytest.mark.thorough)]
)
def test_every_routing_is_right_under_tp_cp_pp_and_ep(names):
    for name, (counts, metrics) in run_all({name: GPT[name] for name in sorted(names)}, tp=2, cp=2, pp=2, ep=2).items():
        print(name, dict(counts))
        assert_all_right(counts)
        assert_metrics_of_the_whole_model(metrics)


def test_the_judge_sees_a_planted_fault():
    ((counts, _),) = run_all(
        {"": partial(train, trainers.nemo_rl, fault=newest_pass_for_every_recompute)}, pp=2
    ).values()
    print(dict(counts))
    assert (counts["forward wrong"], counts["forward forced"]) == (0, 2 * ROUTINGS)
    assert counts["recompute wrong"] > ROUTINGS / 8


@needs_hybrid_model
def test_hybrid_models():
    # The server counts attention and the MLP after it as one layer. Nemotron-H's counts them apart.
    paired = MoeLayout(6, 2, 8, dense_layers=[3], hash_layers=[0])
    apart = MoeLayout(8, 2, 8, dense_layers=[0, 2, 3, 6])
    on_pairs = {"layout": paired, "layer_of": lambda number: number // 2 - 1}
    hashed = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": trainers.VOCABULARY}
    contiguous = {"linear_cp_layout": "contiguous", "attention_cp_layout": "contiguous"}

    def without_later_tokens(samples, is_first_stage):
        given = trainers.slime_all_gather(samples, is_first_stage)
        return given if is_first_stage else given | {"input_ids": None}

    def hybrid(pattern, **options):
        return partial(hybrid_chunks, pattern=pattern, **options)

    scenarios = {
        "hash layer": partial(train, trainers.slime, hybrid("*E*E*E|*-*E*E"), **on_pairs, **hashed),
        "config list": partial(train, trainers.verl, hybrid("*E-*E|E*E", as_list=True), apart),
        "contiguous": partial(train, without_later_tokens, hybrid("*E-*|EE*E"), apart, **contiguous),
        "virtual stages": partial(
            train, trainers.nemo_rl, hybrid("*E|-*|EE|*E"), apart, virtual_pipeline_model_parallel_size=2
        ),
    }
    for counts, _ in run_all(scenarios, tp=2, cp=2, pp=2, ep=2).values():
        assert_all_right(counts, ROUTINGS // len(LAYOUT.moe_layers) * 4)


def test_with_real_attention_every_recompute_gives_the_same_gradients():
    def with_positions(samples, _):
        return trainers.padded_lines(samples, True) | {"attention_mask": torch.ones(1, 1, 32, 32).triu(1).bool()}

    def gradients(is_forced=True, **settings):
        chunks = gpt_chunks(attention=True, **settings)
        replay = unguarded(chunks)
        run_schedule(
            chunks,
            SAMPLES,
            with_positions,
            lambda _, batch: replay.force(batch, on_missing="fill") if is_forced else nullcontext(),
        )
        return torch.cat(
            [weight.grad.flatten() for weight in chunks[0].parameters() if weight.grad is not None]
        ).numpy()

    def compare():
        return gradients(), gradients(is_forced=False), [gradients(**settings) for settings in RECOMPUTES.values()]

    for plain, free, recomputed in on_ranks(compare, pp=2):
        assert plain.shape != free.shape or np.abs(plain - free).max() > np.abs(plain).max() / 100
        for found in recomputed:
            np.testing.assert_allclose(found, plain, rtol=1e-4, atol=1e-6)


@pytest.mark.thorough
def test_a_capture_is_replayed_after_the_routers_have_changed():
    def capture_and_force():
        chunks = gpt_chunks(virtual_pipeline_model_parallel_size=2, **FULL_RECOMPUTE)
        replay, captures, chosen = RouterReplay(chunks, layout=LAYOUT), {}, []
        routers = [
            layer.mlp.router for chunk in chunks for layer in chunk.decoder.layers if hasattr(layer.mlp, "router")
        ]
        for router in routers:
            router.register_forward_hook(lambda _, __, output: chosen.append(output[1].numpy().tobytes()))

        @contextmanager
        def capture(chunk, batch):
            with replay.capture() as captures[chunk, batch[0]]:
                yield

        run_schedule(chunks, SAMPLES, trainers.nemo_rl, capture, forward_only=True)
        before, chosen[:] = Counter(chosen), []
        for router in routers:
            router.weight.data.neg_()
        run_schedule(chunks, SAMPLES, trainers.nemo_rl, lambda chunk, batch: replay.force(captures[chunk, batch[0]]))
        return before + before == Counter(chosen), replay.metrics()["routing/router_mismatch"]

    for is_same_twice, mismatch in on_ranks(capture_and_force, tp=2, pp=2):
        assert is_same_twice
        assert mismatch > 0.9
