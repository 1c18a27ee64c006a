"""Which models and settings replay takes, and what it leaves as it was. One rank holds the whole model."""

import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import judge
import numpy as np
import pytest
import torch
import trainers
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import router_replay
from models import FULL_RECOMPUTE, LAYOUT, RECOMPUTES, gpt_chunks, hybrid_chunks, needs_hybrid_model, unguarded
from ranks import as_rank

import routed_experts as rx
from routed_experts.megatron import ForeignRoutingWarning, RouterReplay, UnsupportedModelError

SAMPLES, TABLE = trainers.make_samples([21, 9, 30], LAYOUT)
ROUTINGS = judge.forced_routings(TABLE, SAMPLES, LAYOUT)


@pytest.fixture(autouse=True)
def one_rank():
    with as_rank():
        yield


def call(model, trainer=trainers.slime, **more):
    return model(**trainer(SAMPLES, True) | more)


def own_table(model):
    """The model's own experts for each token of `SAMPLES`, and -1 for their last tokens."""
    with torch.no_grad(), RouterReplay(model, layout=LAYOUT).capture() as seen:
        call(model)
    table = np.full_like(TABLE, -1)
    table[1:61] = seen.ids[0, :60].numpy()
    table[[sample.token_ids[-1] for sample in SAMPLES]] = -1
    return table


def samples_of(table):
    return [rx.Sample(sample.token_ids, table[sample.token_ids[:-1]]) for sample in SAMPLES]


def drifted(model):
    """Moves the routers by as much as makes a few of them choose otherwise."""
    for name, weight in model.named_parameters():
        if name.endswith("router.weight"):
            weight.data.mul_(1 + 0.02 * torch.randn_like(weight))
    return model


def verdicts(counts):
    return counts["forward wrong"] + counts["recompute wrong"], counts["forward forced"], counts["recompute forced"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("moe_router_fusion", True),
        ("moe_router_load_balancing_type", "sinkhorn"),
        ("moe_router_load_balancing_type", ["quantile_balancing"]),
        ("moe_expert_capacity_factor", 1.0),
        ("moe_expert_rank_capacity_factor", 1.0),
        ("mlp_chunks_for_training", 2),
        ("overlap_moe_expert_parallel_comm", True),
        ("cuda_graph_impl", "local"),
    ],
)
def test_a_setting_that_bypasses_replay_is_named(name, value):
    (model,), (attached,) = gpt_chunks(), gpt_chunks()
    replay = unguarded(attached)
    setattr(model.config, name, value)
    setattr(attached.config, name, value)
    with pytest.raises(UnsupportedModelError, match=name):
        unguarded(model)
    with pytest.raises(UnsupportedModelError, match=name), replay.force(SAMPLES, on_missing="fill"):
        call(attached)


def test_cuda_graphs_of_attention_alone_are_allowed():
    (model,) = gpt_chunks()
    scope = "cuda_graph_modules" if hasattr(model.config, "cuda_graph_modules") else "cuda_graph_scope"
    vars(model.config).update({"cuda_graph_impl": "transformer_engine", scope: ["attn"]})
    unguarded(model).remove()
    setattr(model.config, scope, ["attn", "moe_router"])
    with pytest.raises(UnsupportedModelError, match=scope):
        unguarded(model)


def test_a_schedule_plan_is_refused(monkeypatch):
    (model,) = gpt_chunks()
    replay = unguarded(model)
    monkeypatch.setattr(torch.cuda, "Event", Mock())
    monkeypatch.setattr(IdentityOp, "backward_dw", Mock(), raising=False)
    with pytest.raises(rx.RoutingError, match="build_schedule_plan"), replay.force(SAMPLES, on_missing="fill"):
        model.build_schedule_plan(**trainers.slime(SAMPLES, True))


def test_a_router_that_was_replaced_raises():
    (model,) = gpt_chunks()
    replay = unguarded(model)
    model.decoder.layers[3].mlp.router = gpt_chunks()[0].decoder.layers[3].mlp.router
    with pytest.raises(rx.RoutingError, match="layer 3"), replay.force(SAMPLES, on_missing="fill"):
        call(model)


@pytest.mark.parametrize(
    "layout",
    [rx.MoeLayout(5, 2, 8), rx.MoeLayout(8, 3, 8), rx.MoeLayout(8, 2, 16), rx.MoeLayout(8, 2, 8, [0, 1, 2])],
    ids=str,
)
def test_another_models_layout_is_refused(layout):
    with pytest.raises(rx.AlignmentError, match="the layout has"):
        RouterReplay(gpt_chunks(), layout=layout)


def test_bad_arguments():
    (model,) = gpt_chunks()
    with pytest.raises(UnsupportedModelError, match="no Megatron GPTModel"):
        RouterReplay(torch.nn.Linear(2, 2), layout=LAYOUT)
    replay = unguarded(model)
    with pytest.raises(rx.RoutingError, match="another layout"):
        RouterReplay(model, layout=rx.MoeLayout(8, 2, 8))
    with (
        pytest.raises(TypeError, match="whole Samples"),
        replay.force(rx.pack(SAMPLES[1:2], layout=LAYOUT, on_missing="fill")),
    ):
        pass
    for lacking_rows in ([rx.Sample([1, 2], None)], SAMPLES):
        with pytest.raises(rx.MissingRoutingError), replay.force(lacking_rows):
            pass
    with (
        pytest.raises(rx.AlignmentError, match="cut short"),
        replay.force([*SAMPLES[:2], SAMPLES[2][:20]], on_missing="fill"),
    ):
        call(model)
    with pytest.raises(rx.AlignmentError, match="3 unpacked batch rows"), replay.force(SAMPLES[:2], on_missing="fill"):
        call(model, trainers.padded_lines)


def test_a_padded_line_may_be_the_beginning_of_its_sample():
    (model,) = gpt_chunks()
    counts, tokens = judge.watch([model], TABLE), trainers.padded_lines(SAMPLES, True)["input_ids"][:, :20]
    with unguarded(model).force(SAMPLES, on_missing="fill"):
        model(tokens, None, None)
    assert verdicts(counts) == (0, judge.forced_routings(TABLE, [sample[:20] for sample in SAMPLES], LAYOUT), 0)


class VisionModel(torch.nn.Module):
    """Takes uncut lines, and hands its language model only packed embeddings."""

    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model

    def forward(self, input_ids, **more):
        embeddings = self.language_model.embedding(input_ids[input_ids > 0][None], None)
        return self.language_model(None, decoder_input=embeddings, **more)


def test_a_vision_model_inside_a_wrapper():
    (inner,) = gpt_chunks(**FULL_RECOMPUTE)
    model = Float16Module(SimpleNamespace(**vars(inner.config) | {"bf16": True}), VisionModel(inner)).float()
    lines = trainers.padded_lines(SAMPLES, True)["input_ids"]
    given = trainers.arguments(lines, [len(sample) for sample in SAMPLES])
    replay, counts = unguarded([model]), judge.watch([inner], TABLE)
    with torch.no_grad():
        inner.embedding.word_embeddings.weight[:, 0] = torch.arange(trainers.VOCABULARY) / trainers.VOCABULARY
    with replay.force(SAMPLES, on_missing="fill"):
        loss = model(**given).sum()
    loss.backward()
    assert verdicts(counts) == (0, ROUTINGS, ROUTINGS)
    with pytest.raises(rx.AlignmentError, match="sample 0"), replay.force(SAMPLES, on_missing="fill"):
        model(**given | {"input_ids": lines.flip(0)})


def test_multi_token_prediction_keeps_its_own_choice():
    (model,) = gpt_chunks(mtp_num_layers=1, mtp_loss_scaling_factor=0.1, **FULL_RECOMPUTE)
    counts, given = judge.watch([model], TABLE), trainers.padded_lines(SAMPLES, True)
    tokens = given["input_ids"]
    with unguarded(model).force(SAMPLES, on_missing="fill"):
        loss = model(tokens, torch.arange(32).expand(3, -1), None, labels=tokens, loss_mask=torch.ones(3, 32)).sum()
    loss.backward()
    assert verdicts(counts) == (0, ROUTINGS, ROUTINGS)
    assert counts["forward own"] == 6 * tokens.numel() - ROUTINGS


@needs_hybrid_model
def test_hash_routers_keep_their_table_even_if_the_layout_does_not_know_them():
    layout = rx.MoeLayout(3, 2, 8)
    samples, table = trainers.make_samples([21, 9, 30], layout)
    (model,) = hybrid_chunks(layout, "*E*E*E", moe_num_hash_layers=1, hash_moe_vocab_size=trainers.VOCABULARY)
    counts = judge.watch([model], table, lambda number: number // 2 - 1)
    with unguarded(model, layout).force(samples, on_missing="fill"):
        call(model)
    assert verdicts(counts) == (0, ROUTINGS // 5 * 2, 0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"moe_router_pre_softmax": True},
        {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
        {"moe_router_score_function": "sigmoid", "moe_router_num_groups": 4, "moe_router_group_topk": 2},
        {"moe_enable_routing_replay": True},
    ],
    ids=str,
)
def test_forcing_the_models_own_choice_changes_no_gradient(settings):
    def gradients(model):
        model.zero_grad()
        call(model).square().sum().backward()
        return model.decoder.layers[2].mlp.router.weight.grad.clone()

    (model,) = gpt_chunks(**settings)
    plain, replay = gradients(model), RouterReplay(model, layout=LAYOUT)
    with replay.force(samples_of(own_table(model))):
        torch.testing.assert_close(gradients(model), plain)
    assert plain.any()
    assert replay.metrics()["routing/router_mismatch"] == 0


@pytest.mark.parametrize("recompute", RECOMPUTES)
@pytest.mark.parametrize("groups", [{}, {"moe_router_num_groups": 4, "moe_router_group_topk": 2}])
def test_the_guard_rejects_the_shifted_sample_and_a_recompute_repeats_that(recompute, groups):
    def gradients(**settings):
        (model,) = gpt_chunks(**groups, **settings)
        samples = samples_of(own_table(model))
        samples[2] = rx.Sample(samples[2].token_ids, np.roll(samples[2].routing, 1, axis=0))
        replay = RouterReplay(drifted(model), layout=LAYOUT)
        with replay.force(samples):
            loss = call(model).square().sum()
        loss.backward()
        with pytest.warns(ForeignRoutingWarning) as caught:
            assert replay.metrics()["routing/rejected_fraction"] == pytest.approx(29 / 57, abs=0.04)
        assert [warning.message.samples for warning in caught] == [(samples[2],)]
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(gradients(**RECOMPUTES[recompute]), gradients())


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_router_has_a_replay_object_only_in_a_forced_pass_and_its_recompute(is_forced):
    """Without one, Megatron may use its batch-invariant and Triton kernels."""
    (model,) = gpt_chunks(**FULL_RECOMPUTE)
    replay, router, had_one = unguarded(model), model.decoder.layers[2].mlp.router, []
    router.register_forward_pre_hook(lambda *_: had_one.append(router.router_replay is not None))
    with replay.force(SAMPLES, on_missing="fill") if is_forced else nullcontext():
        loss = call(model).sum()
    assert router.router_replay is None
    loss.backward()
    assert (had_one, router.router_replay) == ([is_forced] * 2, None)


def test_a_capture_refuses_other_tokens():
    (model,) = gpt_chunks()
    replay, tokens = unguarded(model), trainers.padded_lines(SAMPLES, True)["input_ids"]
    with replay.capture() as seen:
        model(tokens, None, None)
    assert seen.ids.shape == (3, 32, 8, 2)
    with pytest.raises(rx.AlignmentError), replay.force(seen):
        model(tokens.flip(0), None, None)


@pytest.mark.parametrize("has_own_replay", [False, True])
def test_handles_share_one_attachment_and_remove_leaves_nothing(has_own_replay):
    def state():
        hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
        asked = model.decoder.layers[2].mlp.router.router_replay
        return hooks, asked, asked and set(vars(asked))

    (model,) = gpt_chunks(moe_enable_routing_replay=has_own_replay)
    before, free, first = state(), call(model), unguarded(model)
    attached = state()
    with unguarded([model]).force(SAMPLES, on_missing="fill"):
        assert not torch.equal(call(model), free)
    assert state() == attached != before
    assert torch.equal(call(model), free)
    assert first.metrics()["routing/router_mismatch"] > 0.5
    first.remove()
    assert state() == before
    router_replay.RouterReplay.clear_global_router_replay_instances()


def documented(heading):
    page = (Path(__file__).parents[3] / "docs" / "megatron.md").read_text(encoding="utf-8")
    return re.search(r"^```python\n(.*?)^```", page.partition(heading)[2], re.MULTILINE | re.DOTALL)[1]


def test_the_documented_step_in_a_loop():
    (model,) = gpt_chunks(**FULL_RECOMPUTE)
    table = own_table(model)
    config = {"num_hidden_layers": 8, "num_experts": 8, "num_experts_per_tok": 2, "mlp_only_layers": [0, 1, 5]}
    names = {"model_chunks": [drifted(model)], "hf_config": config, "loss_func": None}
    counts = judge.watch([model], table)
    exec(documented("# Replay in Megatron"), names)
    for _ in range(20):
        names["forward_step"](iter([(samples_of(table), trainers.slime(SAMPLES, True))]), model)[0].sum().backward()
    assert verdicts(counts) == (0, 20 * 57 * 5, 20 * 57 * 5)
    assert names["replay"].metrics()["routing/router_mismatch"] > 0


def test_the_documented_lines_in_slime():
    (model,) = gpt_chunks()
    table = own_table(model)
    counts, samples = judge.watch([drifted(model)], table), samples_of(table)
    batch = {
        "unconcat_tokens": [torch.tensor(sample.token_ids).long() for sample in samples],
        "rollout_routed_experts": [torch.tensor(np.asarray(sample.routing)).int() for sample in samples],
    }
    names = {"rx": rx, "model": model, "replay": RouterReplay(model, layout=LAYOUT), "batch": batch}
    exec(documented("## In slime"), names | {"forward_kwargs": trainers.slime(SAMPLES, True)})
    assert verdicts(counts) == (0, 57 * 5, 0)
