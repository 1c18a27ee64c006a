"""`metrics`, and what replay holds and waits for."""

import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from families import tiny_model
from training import (
    CHECKPOINTING,
    as_samples,
    foreign_samples,
    loss_of,
    on_host,
    own_rows,
    random_ids,
    random_tokens,
    run,
    step,
)
from weight_rules import expected_metrics, experts_used

import routed_experts as rx
from routed_experts._replay.call import Call
from routed_experts.torch import RouterReplay, UnsupportedModelError

FORMS = {
    "samples": lambda samples, layout: samples,
    "stack": lambda samples, layout: rx.stack(samples, layout=layout, on_missing="fill"),
    "shard": lambda s, layout: rx.shard(s, layout=layout, sharding=rx.Sharding(width=9), on_missing="fill"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ids_at_once", [60, 10**6])
def test_metrics_sum_the_passes_since_the_last_call(model, replay, form, ids_at_once, monkeypatch):
    monkeypatch.setattr("routed_experts._replay.metrics._IDS_AT_ONCE", ids_at_once)
    assert replay.metrics() == {}
    cells = []
    for seed, lines in ((1, 2), (2, 3)):
        tokens, ids = random_tokens(seed, (lines, 9)), random_ids(seed, (lines, 9), replay.layout)
        with replay.capture() as seen:
            run(model, tokens)
        ids[:, :3], ids[0, 4:6] = on_host(seen.ids[:, :3])[..., ::-1], -1
        samples = as_samples(tokens, ids)
        samples[1] = rx.Sample(tokens[1], ids[1])  # with a row for its last token
        used, own = experts_used(model, replay, FORMS[form](samples, replay.layout), tokens, on_missing="fill")
        is_forced = ids[:, :, 1, 0] >= 0
        is_forced[:, -1] = np.arange(lines) == 1
        cells.append((used[is_forced], own[is_forced]))
    expected = expected_metrics(*map(np.concatenate, zip(*cells, strict=True)), forced_fraction=36 / 40)
    assert 0 < expected["routing/router_mismatch"] < expected["routing/token_mismatch"] < 1
    metrics = replay.metrics()
    assert {type(value) for value in metrics.values()} == {float}
    assert 0 < metrics.pop("routing/rejected_fraction") <= expected["routing/token_mismatch"]
    assert metrics == pytest.approx(expected)
    assert replay.metrics() == {}


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_a_recompute_is_not_counted(model, replay, kind):
    def metrics():
        for seed, mode in ((1, torch.inference_mode), (2, torch.enable_grad)):
            tokens, samples = foreign_samples(seed, replay.layout)
            with mode(), replay.force(samples):
                (step if mode is torch.enable_grad else run)(model, tokens)
        return replay.metrics()

    expected = metrics()
    CHECKPOINTING[kind](model)
    assert metrics() == expected


def test_a_loop_that_takes_no_metrics_holds_few_passes_and_loses_none(model, replay):
    tokens, samples_held = random_tokens(0), weakref.WeakValueDictionary()
    right, wrong = own_rows(model, tokens), random_ids(0, (2, 9), replay.layout)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for index in range(80):
            samples = as_samples(tokens, wrong if index == 1 else right)
            samples_held[index] = samples[0]
            with torch.no_grad(), replay.force(samples):
                run(model, tokens)
    assert sorted(samples_held) == [1, *range(48, 80)]
    assert [(warning.filename, warning.message.samples[0]) for warning in caught] == [(__file__, samples_held[1])]
    assert replay.metrics()["routing/rejected_fraction"] == pytest.approx(1 / 80, rel=0.1)


@pytest.mark.parametrize(("experts", "width"), [(8, 1), (300, 2)])
def test_the_ids_are_held_narrow_and_only_until_the_graph_is_dropped(experts, width):
    model = tiny_model("qwen3_moe", num_experts=experts, num_local_experts=experts)
    CHECKPOINTING["reentrant"](model)
    replay = RouterReplay(model)
    tokens, samples = foreign_samples(1, replay.layout)
    with replay.force(rx.stack(samples, layout=replay.layout, dtype="int64")):
        loss = loss_of(run(model, tokens))
    (forward_pass,) = loss.grad_fn.next_functions[0][0].next_functions[0][0].metadata.values()
    assert sum(ids.nbytes for ids in forward_pass.experts_used.values()) == tokens.numel() * 4 * 2 * width
    alive = weakref.ref(forward_pass)
    del loss, forward_pass
    assert alive() is None


def test_no_operation_of_a_pass_needs_a_value_from_the_device(model):
    """The meta device stands in for a GPU. Its tensors have no values, so whatever would wait for one raises."""
    replay = RouterReplay(model)
    scores, own = torch.empty(18, 8, device="meta"), torch.empty(18, 2, dtype=torch.long, device="meta")
    for _ in range(3):
        batch = rx.stack(foreign_samples(0, replay.layout)[1], layout=replay.layout)
        with replay.force(batch), replay.capture() as seen:
            replay._attachment.begin(Call((1, 2, 3), (2, 9)))
            chosen = [replay._attachment.choose(layer, scores, own) for layer in (1, 2, 3)]
            replay._attachment.end(chosen)
    assert all(ids.is_meta and ids.dtype == torch.long for ids in (*chosen, seen.ids))
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        replay.metrics()


def test_a_step_reads_only_the_calls_own_arguments(model, monkeypatch):
    """From entering `force` to the end of backward, over several micro-batches, with rejections and recomputes."""
    CHECKPOINTING["not reentrant"](model)
    replay, read = RouterReplay(model), []
    tokens, samples = foreign_samples(1, replay.layout)

    def spying(method):
        def spy(tensor, *args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith("routed_experts"):
                read.append(tuple(tensor.shape))
            return method(tensor, *args, **kwargs)

        return spy

    for name in ("cpu", "numpy", "tolist", "item", "nonzero", "__array__", "__bool__", "__int__", "__float__"):
        monkeypatch.setattr(torch.Tensor, name, spying(getattr(torch.Tensor, name)))
    for _ in range(3):
        with replay.force(samples):
            step(model, tokens, attention_mask=torch.ones_like(tokens))
    # The tokens and the mask; and a router's key of two numbers, which never leaves the host.
    assert set(read) == {(2, 9), (2,)}
    assert replay.metrics()["routing/rejected_fraction"] > 0.9
    assert len(set(read)) == 3


def test_a_private_call_that_torch_lacks_is_named_at_once(model, monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(UnsupportedModelError, match=r"needs torch\._C\._current_autograd_node"):
        RouterReplay(model)
    assert not model._forward_pre_hooks
