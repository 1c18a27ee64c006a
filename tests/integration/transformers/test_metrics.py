"""`metrics`, the warning of foreign routing, and what replay holds and waits for."""

import warnings
import weakref

import numpy as np
import pytest
import torch
from families import tiny_model
from training import CHECKPOINTING, as_samples, foreign_samples, loss_of, random_ids, random_tokens, run, step
from weight_rules import expected_metrics, experts_used

import routed_experts as rx
from routed_experts._replay.call import Call
from routed_experts.torch import ForeignRoutingWarning, RouterReplay, UnsupportedModelError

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
        ids[:, :3], ids[0, 4:6] = seen.ids[:, :3].numpy()[..., ::-1], -1
        samples = as_samples(tokens, ids)
        samples[1] = rx.Sample(tokens[1], ids[1])  # with a row for its last token
        used, own = experts_used(model, replay, FORMS[form](samples, replay.layout), tokens)
        is_forced = ids[:, :, 1, 0] >= 0
        is_forced[:, -1] = np.arange(lines) == 1
        cells.append((used[is_forced], own[is_forced]))
    expected = expected_metrics(*map(np.concatenate, zip(*cells, strict=True)), forced_fraction=36 / 40)
    assert 0 < expected["routing/router_mismatch"] < expected["routing/token_mismatch"] < 1
    metrics = replay.metrics()
    assert metrics == pytest.approx(expected)
    assert {type(value) for value in metrics.values()} == {float}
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


def own_rows(model, replay, shape):
    tokens = random_tokens(0, shape)
    with torch.no_grad(), replay.capture() as seen:
        run(model, tokens)
    return tokens, seen.ids.numpy()


FOREIGN = {
    "shifted": lambda ids: np.roll(ids[1], 1, axis=0),
    "another text's": lambda ids: ids[0],
    "another layer's": lambda ids: ids[1][:, [0, 2, 3, 1]],
    "stale in its last third": lambda ids: np.concatenate([ids[1, :140], ids[0, 140:]]),
}


@pytest.mark.parametrize("fault", FOREIGN)
def test_foreign_rows_warn_and_name_their_sample(model, replay, fault):
    tokens, ids = own_rows(model, replay, (3, 210))
    ids[1] = FOREIGN[fault](ids)
    with replay.force(as_samples(tokens, ids)):
        run(model, tokens)
    with pytest.warns(ForeignRoutingWarning, match=r"part of sample 1 \(\d+%\), the routers") as caught:
        replay.metrics()
    assert [warning.filename for warning in caught] == [__file__]


def test_the_warning_also_reaches_a_loop_that_takes_no_metrics(model, replay):
    tokens, samples = foreign_samples(1, replay.layout, (1, 40))
    with replay.force(samples):
        run(model, tokens)
    with pytest.warns(ForeignRoutingWarning) as caught, replay.force(samples):
        run(model, tokens)
    assert [warning.filename for warning in caught] == [__file__]


def test_right_rows_and_very_short_samples_do_not_warn(model, replay):
    tokens, ids = own_rows(model, replay, (4, 70))
    short_tokens, short_samples = foreign_samples(1, replay.layout, (4, 16))
    model.bfloat16()
    with warnings.catch_warnings(action="error"):
        for inputs, samples in ((tokens, as_samples(tokens, ids)), (short_tokens, short_samples)):
            with replay.force(samples):
                run(model, inputs)
            assert 0 < replay.metrics()["routing/overlap"] < 1


@pytest.mark.parametrize(("experts", "width"), [(8, 1), (300, 2)])
def test_the_ids_are_held_narrow_and_only_until_the_graph_is_dropped(experts, width):
    model = tiny_model("qwen3_moe", num_experts=experts, num_local_experts=experts)
    CHECKPOINTING["reentrant"](model)
    replay = RouterReplay(model)
    tokens, samples = foreign_samples(1, replay.layout)
    with replay.force(rx.stack(samples, layout=replay.layout, dtype="int64")):
        loss = loss_of(run(model, tokens))
    (forward_pass,) = loss.grad_fn.next_functions[0][0].next_functions[0][0].metadata.values()
    rows = forward_pass.rows
    held = [*rows.on(torch.device("cpu")).ids, *forward_pass._unforced.values()]
    assert sum(ids.nbytes for ids in held) == tokens.numel() * 4 * 2 * width
    alive = weakref.ref(rows)
    del loss, forward_pass, rows
    assert alive() is None


def test_no_pass_waits_for_its_device(replay):
    """The meta device stands in for a GPU. Its tensors have no values, so waiting for one raises."""
    attachment, own = replay._attachment, torch.empty(18, 2, dtype=torch.long, device="meta")
    with replay.force(rx.stack(foreign_samples(0, replay.layout)[1], layout=replay.layout)), replay.capture() as seen:
        attachment.begin(Call((1, 2, 3), (2, 9)))
        chosen = [attachment.choose(layer, own) for layer in (1, 2, 3)]
        attachment.end(chosen)
    assert all(ids.is_meta and ids.dtype == torch.long for ids in (*chosen, seen.ids))


def test_a_private_call_that_torch_lacks_is_named_at_once(model, monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(UnsupportedModelError, match=r"needs torch\._C\._current_autograd_node"):
        RouterReplay(model)
    assert not model._forward_pre_hooks
