"""The guard: right rows are followed, other tokens' rows are rejected, and the warning names their sample."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from families import tiny_model
from training import (
    CHECKPOINTING,
    as_samples,
    assert_close,
    assert_identical,
    foreign_samples,
    loss_of,
    own_rows,
    random_ids,
    random_tokens,
    rejected_fractions,
    run,
    step,
    take_gradients,
    unguarded,
)
from weight_rules import experts_used

import routed_experts as rx
from routed_experts.torch import ForeignRoutingWarning, RouterReplay

SIXTY_FOUR = {"num_experts": 64, "num_local_experts": 64}
ROUTERS = {
    "8 of 64": ("qwen3_moe", SIXTY_FOUR | {"num_experts_per_tok": 8}),
    "1 of 64": ("qwen3_moe", SIXTY_FOUR | {"num_experts_per_tok": 1}),
    "1 of 8": ("qwen3_moe", {"num_experts_per_tok": 1}),
    "2 of 8, on logits": ("gpt_oss", {}),
    "6 of 64, in groups": (
        "deepseek_v3",
        {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3, "first_k_dense_replace": 0},
    ),
}


@pytest.fixture
def model():
    return tiny_model("qwen3_moe", mlp_only_layers=[0], num_experts_per_tok=4, num_experts=32, num_local_experts=32)


@pytest.fixture
def replay(model):
    return RouterReplay(model)


@pytest.mark.parametrize("router", ROUTERS)
def test_a_bf16_twins_rows_are_followed_and_random_ones_are_not(router):
    family, settings = ROUTERS[router]
    right, random = rejected_fractions(tiny_model(family, **settings))
    assert right <= 0.01
    assert random >= 0.98


def test_a_token_is_rejected_from_its_first_wrong_layer_on(model, replay):
    tokens = random_tokens(0, (1, 12))
    ids, scores = own_rows(model, tokens), []
    with model.model.layers[2].mlp.gate.register_forward_hook(lambda _, __, out: scores.append(out[0])):
        run(model, tokens)
    ids = ids[..., ::-1].copy()  # the same experts, in an order that shows whether they were forced
    ids[0, 5, 2] = scores[0][5].argsort()[:4].cpu()
    used, own = experts_used(model, replay, as_samples(tokens, ids), tokens)
    is_forced = (used == ids[:, :, 1:]).all(axis=-1)[0]
    assert np.argwhere(~is_forced[:-1]).tolist() == [[5, 1], [5, 2]]
    assert (used[0, 5, 1:] == own[0, 5, 1:]).all()
    assert replay.metrics()["routing/rejected_fraction"] == 1 / 11


def test_a_near_tie_is_forced_also_across_groups():
    """The router's best group loses by a hair. Judged on its masked scores, the other group would look impossible."""
    model = tiny_model("deepseek_v3", first_k_dense_replace=3)
    gate, tokens = model.model.layers[3].mlp.gate, random_tokens(0)
    gate.weight.data.zero_()
    gate.e_score_correction_bias.copy_(torch.tensor([0.5, 0.5, 0, 0, 0.499, 0.499, 0, 0]))
    replay, ids = RouterReplay(model), np.zeros((2, 9, 4, 2), int)
    for recorded, rejected in (([4, 5], 0), ([6, 7], 1)):
        ids[:, :, 3] = recorded
        with replay.force(as_samples(tokens, ids)):
            run(model, tokens)
        assert replay.metrics()["routing/rejected_fraction"] == rejected


def test_with_every_row_rejected_a_step_is_one_without_replay(model, replay):
    tokens, samples = foreign_samples(1, replay.layout)
    expected = step(model, tokens)
    with replay.force(samples):
        assert_close(step(model, tokens), expected)
    assert replay.metrics()["routing/rejected_fraction"] == 1


def test_the_option_belongs_to_the_handle_and_the_metrics_report_either_way(model, replay):
    tokens, samples = foreign_samples(1, replay.layout)
    recorded = np.stack([np.asarray(sample.routing) for sample in samples])[:, :, 1:]
    for handle, outcome in ((unguarded(model), "forced all the same"), (replay, "The routers chose")):
        used, own = experts_used(model, handle, samples, tokens)
        assert (used[:, :-1] == (own[:, :-1] if handle is replay else recorded)).all()
        with pytest.warns(ForeignRoutingWarning, match=outcome):
            metrics = handle.metrics()
        assert (metrics["routing/rejected_fraction"], metrics["routing/forced_fraction"]) == (1, 1)
        assert metrics["routing/overlap"] < 0.3


def scatter(ids, share):
    is_wrong = np.random.default_rng(0).permutation(ids.shape[1]) < share * ids.shape[1]
    return np.where(is_wrong[:, None, None], ids[0], ids[1])


FOREIGN = {
    "shifted": lambda ids: np.roll(ids[1], 1, axis=0),
    "another text's": lambda ids: ids[0],
    "another layer's": lambda ids: ids[1][:, [0, 2, 3, 1]],
    "a scattered tenth": lambda ids: scatter(ids, 0.1),
    "a scattered half": lambda ids: scatter(ids, 0.5),
    "the last 30 shifted": lambda ids: np.concatenate([ids[1, :-30], ids[1, -31:-1]]),
}


@pytest.mark.parametrize("fault", FOREIGN)
def test_the_warning_holds_the_sample_at_fault(model, replay, fault):
    tokens = random_tokens(0, (3, 200))
    ids = own_rows(model, tokens)
    right = as_samples(tokens, ids)
    ids[1] = FOREIGN[fault](ids)
    samples = [sample.with_extra(request=f"r{index}") for index, sample in enumerate(as_samples(tokens, ids))]
    for micro_batch in (right, samples, right):
        with replay.force(micro_batch):
            run(model, tokens)
    message = r"in sample 1 \(\d+ of 199 tokens, extra=\{'request': 'r1'\}\)\. "
    with pytest.warns(ForeignRoutingWarning, match=message) as caught:
        replay.metrics()
    assert [(warning.filename, *map(id, warning.message.samples)) for warning in caught] == [(__file__, id(samples[1]))]
    assert pickle.loads(pickle.dumps(caught[0].message)).samples == (samples[1],)


@pytest.mark.parametrize(("wrong", "warns"), [(slice(600, 630), True), (slice(0, None, 60), False), (slice(3), False)])
def test_in_a_long_sample_a_short_stretch_warns_and_a_few_tokens_do_not(model, replay, wrong, warns):
    tokens = random_tokens(0, (1, 1000))
    ids = own_rows(model, tokens)
    ids[:, wrong] = random_ids(0, (1, 1000), replay.layout)[:, wrong]
    with replay.force(rx.stack(as_samples(tokens, ids), layout=replay.layout)):
        run(model, tokens)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert 0 < replay.metrics()["routing/rejected_fraction"] < 0.05
    assert [warning.message.samples for warning in caught] == [()] * warns


@pytest.mark.parametrize("kind", CHECKPOINTING)
def test_a_recompute_repeats_the_rejections(model, replay, kind):
    tokens = random_tokens(0, (2, 30))
    ids = own_rows(model, tokens)
    ids[:, ::3, 2:] = random_ids(0, (2, 10), replay.layout)[:, :, 2:]
    for layer in model.model.layers[1:]:  # so that the rows which are followed differ from the routers' own choice
        layer.mlp.gate.weight.data.mul_(1 + 0.05 * torch.randn_like(layer.mlp.gate.weight))

    def gradients():
        with replay.force(as_samples(tokens, ids)):
            loss = loss_of(run(model, tokens))
        (loss + loss_of(run(model, random_tokens(1)))).backward()
        return take_gradients(model), replay.metrics()

    expected, metrics = gradients()
    assert 0.3 < metrics["routing/rejected_fraction"] < metrics["routing/token_mismatch"] < 1
    CHECKPOINTING[kind](model)
    got, same_metrics = gradients()
    assert_close(got, expected)
    assert_identical(same_metrics, metrics)
