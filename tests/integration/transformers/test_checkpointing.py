"""A layer that runs again in backward gets the experts of its own forward pass."""

import gc
import operator
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from training import (
    CHECKPOINTING,
    assert_close,
    assert_identical,
    foreign_batch,
    foreign_samples,
    loss_of,
    on_a_new_thread,
    one_by_one,
    run,
    step,
    take_gradients,
    two_micro_batches,
    unguarded,
)

import routed_experts as rx


@pytest.mark.parametrize("kind", CHECKPOINTING)
@pytest.mark.parametrize("attach_first", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_each_backward_gets_the_routing_of_its_forward(model, kind, attach_first, together):
    expected = one_by_one(model)
    replay = unguarded(model) if attach_first else None
    CHECKPOINTING[kind](model)
    assert_close(two_micro_batches(model, replay or unguarded(model), together), expected)


@pytest.mark.parametrize("kind", CHECKPOINTING)
def test_backward_inside_another_batchs_block(model, replay, kind):
    (tokens, batch), (_, other) = foreign_batch(1, replay.layout), foreign_batch(2, replay.layout)
    with replay.force(batch):
        expected = step(model, tokens)
    CHECKPOINTING[kind](model)
    with replay.force(batch), replay.capture() as seen:
        output = run(model, tokens)
        with replay.force(other):
            loss_of(output).backward()
    assert_identical([output.detach(), *take_gradients(model).values()], list(expected.values()))
    assert len(seen.passes) == 1


def test_a_repeated_pass_that_cannot_be_told_raises(model, replay):
    tokens, batch = foreign_batch(1, replay.layout)
    embeddings = model.model.embed_tokens(tokens)
    with replay.force(batch):
        whole = checkpoint(lambda given: model(inputs_embeds=given)[0], embeddings, use_reentrant=True)
        for kind in ("reentrant", "reentrant wrapper"):
            CHECKPOINTING[kind](model)
        twice = run(model, tokens)
    for output in (whole, twice):
        with pytest.raises(rx.RoutingError, match="its forward pass cannot be told"):
            loss_of(output).backward()


@pytest.mark.parametrize("second_shape", [(2, 9), (1, 5)])
@pytest.mark.parametrize("is_forced", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("has_gradients", [(True, True), (False, True)])
def test_two_calls_in_one_checkpoint_are_refused(model, replay, second_shape, is_forced, has_gradients):
    """Such as a chosen and a rejected answer, or a reference and the policy."""
    batches = [foreign_samples(1, replay.layout), foreign_samples(2, replay.layout, second_shape)]

    def both():
        total = 0
        for (tokens, samples), forces, needs_gradients in zip(batches, is_forced, has_gradients, strict=True):
            with replay.force(samples) if forces else nullcontext(), torch.set_grad_enabled(needs_gradients):
                total = total + loss_of(run(model, tokens))
        return total

    loss = checkpoint(both, use_reentrant=False)
    with pytest.raises(rx.RoutingError, match="one checkpoint holds several calls"):
        loss.backward()


def test_two_calls_in_a_checkpoint_each(model, replay):
    def gradients(call):
        total = 0
        for seed in (1, 2):
            tokens, samples = foreign_samples(seed, replay.layout)
            with replay.force(samples):
                total = total + call(lambda given: loss_of(run(model, given)), tokens)
        total.backward(retain_graph=True)
        total.backward()
        return take_gradients(model)

    assert_close(gradients(partial(checkpoint, use_reentrant=False)), gradients(operator.call))


def test_backward_after_remove_raises(model, replay):
    tokens, batch = foreign_batch(1, replay.layout)
    CHECKPOINTING["reentrant"](model)
    with replay.force(batch):
        loss = loss_of(run(model, tokens))
    replay.remove()
    with pytest.raises(rx.RoutingError, match="between a forced forward pass and its backward"):
        loss.backward()


@pytest.mark.parametrize("kind", CHECKPOINTING)
@pytest.mark.parametrize("together", [False, True])
def test_passes_on_threads_of_their_own(model, replay, kind, together):
    """Autograd numbers each new thread's nodes from 0. On a GPU, backward has a thread of its own too."""

    def forward(seed):
        tokens, samples = foreign_samples(seed, replay.layout)
        with replay.force(samples):
            return loss_of(run(model, tokens))

    (forward(1) + forward(2)).backward()
    expected = take_gradients(model)
    CHECKPOINTING[kind](model)
    losses = [on_a_new_thread(forward, seed) for seed in (1, 2)]
    for loss in [sum(losses)] if together else losses:
        on_a_new_thread(loss.backward)
    assert_close(take_gradients(model), expected)


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_a_row_that_was_not_forced_keeps_its_experts(model, replay, kind):
    """Turning the routers over before backward stands for a near tie that falls the other way."""
    tokens, samples = foreign_samples(1, replay.layout)
    samples[1] = rx.Sample(tokens[1], None)
    CHECKPOINTING[kind](model)
    seen = {layer.mlp.experts: [] for layer in model.model.layers[1:]}
    for experts in seen:
        experts.register_forward_pre_hook(lambda module, args: seen[module].append(args[1]))
    with replay.force(samples, on_missing="fill"):
        loss = loss_of(run(model, tokens))
    for layer in model.model.layers[1:]:
        layer.mlp.gate.weight.data.neg_()
    loss.backward()
    for forward, recompute in seen.values():
        assert_identical(recompute, forward)


@pytest.mark.parametrize(
    ("kind", "hooked"),
    [("reentrant", "2"), *(("not reentrant", name) for name in ("2", "2.mlp", "1.self_attn.q_proj"))],
)
def test_a_loss_from_a_hook_with_the_output_dropped(model, replay, kind, hooked):
    def gradients():
        losses = []
        with model.model.layers.get_submodule(hooked).register_forward_hook(
            lambda *call: losses.append(call[2].pow(2).sum())
        ):
            for seed in (1, 2):
                tokens, samples = foreign_samples(seed, replay.layout)
                with replay.force(samples):
                    run(model, tokens)
            gc.collect()
            # Where the hook runs again in backward, or first runs without gradients, only these two count.
            sum(losses[:2]).backward()
        return take_gradients(model)

    expected = gradients()
    CHECKPOINTING["reentrant wrapper" if kind == "reentrant" else kind](model)
    assert_close(gradients(), expected)


@pytest.mark.parametrize("kind", CHECKPOINTING)
def test_a_pass_that_is_only_captured(model, replay, kind):
    tokens = foreign_samples(1, replay.layout)[0]
    expected = step(model, tokens)
    CHECKPOINTING[kind](model)
    with replay.capture():
        assert_close(step(model, tokens), expected)


def test_the_whole_model_in_a_checkpoint_that_is_not_reentrant(model, replay):
    tokens, samples = foreign_samples(1, replay.layout)
    with replay.force(samples):
        expected = step(model, tokens)
        loss = checkpoint(lambda: loss_of(run(model, tokens)), use_reentrant=False)
    del expected["output"]
    loss.backward()
    assert_close(take_gradients(model), expected)
