"""Replay on a tiny model of every family."""

import re
from collections import defaultdict
from functools import cache

import pytest
import torch
from families import EXPERTS, FAMILIES, in_dtype, tiny_model
from training import (
    as_samples,
    assert_close,
    assert_identical,
    checkpoint_layers,
    foreign_batch,
    on_device,
    random_ids,
    random_tokens,
    rejected_fractions,
    run,
    step,
    two_micro_batches,
    unguarded,
    wrap_layers,
)
from weight_rules import ROUTER, find_rule, follows, watching

import routed_experts as rx
from routed_experts.torch import RouterReplay, UnsupportedModelError

REFUSED = {
    "doge": "picks something other than expert ids",
    "inkling2_loop": "a router runs several times",
    "nllb_moe": "encoder-decoder",
    "phimoe": "no module picks the top 2 of 8 experts by a top-k",
    "switch_transformers": "encoder-decoder",
}
# JetMoE's attention has routers of its own, and DeepSeek-V4's hash routers look their experts up by token.
NOT_REPLAYED = "attention|HashRouter"
WORKING = [family for family in FAMILIES if family not in REFUSED]
# Routers with code unlike the rest. In the first two, the compiler's graph breaks while replay is watching.
UNUSUAL = ["dbrx", "jetmoe", "afmoe", "ernie4_5_moe", "gemma4", "inkling", "llama4", "longcat_flash", "zaya"]
every_family = pytest.mark.parametrize("family", WORKING)


@cache
def own_rule(family):
    model = tiny_model(family)
    with torch.no_grad(), watching(model, skip=NOT_REPLAYED) as choices:
        run(model, random_tokens(0))
    return find_rule(choices)


@pytest.mark.parametrize("family", REFUSED)
def test_a_router_that_would_be_wrong_is_refused(family):
    model = tiny_model(family)
    with pytest.raises(UnsupportedModelError, match=REFUSED[family]):
        unguarded(model)
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


@every_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_its_own_routing_changes_no_bit(family, dtype):
    model, tokens = in_dtype(tiny_model(family), dtype), random_tokens(0)
    expected = step(model, tokens)
    replay = RouterReplay(model)
    with replay.capture() as seen:
        assert_identical(step(model, tokens), expected)
    with replay.force(rx.stack(as_samples(tokens, seen.ids), layout=replay.layout)):
        assert_identical(step(model, tokens), expected)


@every_family
def test_the_guard_follows_a_bf16_twin_and_rejects_random_rows(family):
    model = tiny_model(family)
    right, random = rejected_fractions(model)
    # JetMoE's attention routers are not replayed. Where one of those flips, the token really is another one.
    assert right <= (0.08 if family == "jetmoe" else 0.03)
    # To one router that picks 2 of 8, a fair share of all pairs is as good as its own. Two routers rarely both agree.
    assert random >= (0.95 if len(RouterReplay(model).layout.moe_layers) > 1 else 0.8)


@every_family
def test_foreign_experts_are_weighed_by_the_familys_rule(family):
    model = tiny_model(family)
    replay = unguarded(model)
    tokens, batch = foreign_batch(1, replay.layout)
    with torch.no_grad(), replay.force(batch), watching(model, skip=NOT_REPLAYED) as choices:
        run(model, tokens)
    assert follows(*own_rule(family), choices)
    for layer, choice in zip(replay.layout.moe_layers, choices, strict=True):
        used = choice.experts.view(*tokens.shape, -1)[:, :-1].sort().values
        assert used.tolist() == on_device(batch.ids[:, :-1, layer]).sort().values.tolist()


@every_family
def test_only_the_forced_experts_and_the_routers_learn(family):
    model, tokens, forced = tiny_model(family), random_tokens(0, (1, 16)), [1, 2, 6]
    replay = unguarded(model)
    with replay.force(rx.RoutedExperts.from_numpy(random_ids(0, (16,), replay.layout, forced))):
        gradients = step(model, tokens)
    for layer in replay.layout.moe_layers:
        in_layer = {
            name: gradient
            for name, gradient in gradients.items()
            if re.search(rf"(layers|blocks)\.{layer}\.", name) and not re.search("attention|attn\\.[^n]|shared", name)
        }
        experts = [
            g for name, g in in_layer.items() if re.search(r"\.experts\.(?!.*norm)|mlp\.(in|out)put_linear", name)
        ]
        learnt = {int(expert) for gradient in experts for expert in by_expert(gradient).any(dim=1).nonzero()}
        assert learnt == set(forced)
        assert any(g.any() for name, g in in_layer.items() if re.search(r"\.(gate|router)\.", name))


def by_expert(gradient):
    """DBRX keeps its experts' matrices end to end, in one matrix."""
    return gradient.flatten(1) if gradient.ndim == 3 else gradient.reshape(EXPERTS, -1)


@every_family
def test_checkpointing_repeats_the_forced_routing(family):
    model = tiny_model(family)
    replay = unguarded(model)
    expected = two_micro_batches(model, replay)
    # Reentrant checkpointing fails on these two even without replay.
    for reentrant in (False,) if family in ("diffusion_gemma", "mistral_large4") else (False, True):
        model = tiny_model(family)
        replay = unguarded(model)
        if family in ("diffusion_gemma", "jetmoe"):  # transformers has no checkpointing for them
            wrap_layers(model, reentrant)
        else:
            checkpoint_layers(model, use_reentrant=reentrant)
        assert_close(two_micro_batches(model, replay), expected)


def test_every_family_is_replayed_or_refused(capsys):
    by_rule = defaultdict(list)
    for family in WORKING:
        by_rule[f"Replayed, with weights by {own_rule(family)[0]}"].append(family)
    with capsys.disabled():
        for result, names in [*sorted(by_rule.items()), ("Refused", REFUSED)]:
            print(f"\n{result} ({len(names)}): {', '.join(names)}")
    assert len(WORKING) >= 73


@pytest.mark.parametrize("family", UNUSUAL)
def test_compiled_routers_give_the_same_gradients(family):
    """Only the routers, since a whole model takes long to compile. test_compile.py does that for a few."""
    torch.compiler.reset()
    model = tiny_model(family)
    replay = unguarded(model)
    tokens, batch = foreign_batch(1, replay.layout)
    with replay.force(batch):
        expected = step(model, tokens)
        for module in model.modules():
            if ROUTER.search(type(module).__name__):
                module.compile(backend="aot_eager")
        assert_close(step(model, tokens), expected)
