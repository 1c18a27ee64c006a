"""Replay when layers run again in backward, and when they are compiled."""

from functools import partial

import pytest
import torch
from families import tiny_model
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import routed_experts as rx
from routed_experts.torch import RouterReplay
from training import (
    assert_close,
    assert_identical,
    foreign_batch,
    loss_of,
    run,
    step,
    take_gradients,
    two_micro_batches,
    wrap_layers,
)

SAVE_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.topk.default])
CHECKPOINTING = {
    "reentrant": lambda model: model.activation_checkpointing_enable({"use_reentrant": True}),
    "not reentrant": lambda model: model.activation_checkpointing_enable({"use_reentrant": False}),
    "selective": lambda m: m.activation_checkpointing_enable({"use_reentrant": False, "context_fn": SAVE_PRODUCTS}),
    "reentrant wrapper": partial(wrap_layers, reentrant=True),
    "wrapper": partial(wrap_layers, reentrant=False),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def one_by_one(model):
    """The gradients of `two_micro_batches`, with no checkpoint and no compiler."""
    replay = RouterReplay(model)
    gradients = two_micro_batches(model, replay)
    replay.remove()
    return gradients


@pytest.mark.parametrize("kind", CHECKPOINTING)
@pytest.mark.parametrize("attach_first", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_each_backward_gets_the_routing_of_its_forward(model, kind, attach_first, together):
    expected = one_by_one(model)
    replay = RouterReplay(model) if attach_first else None
    CHECKPOINTING[kind](model)
    assert_close(two_micro_batches(model, replay or RouterReplay(model), together), expected)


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


def test_backward_after_remove_raises(model, replay):
    tokens, batch = foreign_batch(1, replay.layout)
    CHECKPOINTING["reentrant"](model)
    with replay.force(batch):
        loss = loss_of(run(model, tokens))
    replay.remove()
    with pytest.raises(rx.RoutingError, match="between a forced forward pass and its backward"):
        loss.backward()


def traceable(family, layers=2):
    """The default loop over the experts depends on the data, so it does not compile into one graph."""
    model = tiny_model(family, num_hidden_layers=layers, experts_implementation="batched_mm")
    return model, one_by_one(model)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("deepseek_v2", None), ("glm4_moe", None), ("qwen3_moe", "reentrant"), ("qwen3_moe", "not reentrant")],
)
# Without this setting, transformers' own side effects keep a checkpointed layer out of the graph.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_compiled_model(family, kind):
    (model, expected), graphs = traceable(family), []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if kind:
        CHECKPOINTING[kind](model)
    compiled = torch.compile(model, backend=backend)
    replay = RouterReplay(compiled)
    assert_close(two_micro_batches(compiled, replay), expected)
    assert any("routed_experts.choose" in graph for graph in graphs)

    tokens, batch = foreign_batch(4, replay.layout)
    with torch.compiler.set_stance("fail_on_recompile"), replay.force(batch), replay.capture() as seen:
        step(compiled, tokens)
        step(model, tokens)
    assert_identical(*seen.passes)
    with pytest.raises(rx.AlignmentError), replay.force(batch):
        run(compiled, tokens.flip(0))


@pytest.mark.parametrize(("backend", "reentrant"), [("aot_eager", True), ("aot_eager", False), ("inductor", False)])
def test_compiled_layers_inside_checkpoints(backend, reentrant):
    model, expected = traceable("qwen3_moe", layers=4)
    for layer in model.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=True)
    wrap_layers(model, reentrant)
    with torch._dynamo.config.patch(recompile_limit=3):  # too few for a graph for each layer
        assert_close(two_micro_batches(model, RouterReplay(model)), expected)


@pytest.mark.parametrize("kind", [None, "reentrant"])
def test_a_model_that_was_compiled_and_run_before_replay_came(kind):
    model, expected = traceable("qwen3_moe", layers=1)
    if kind:
        CHECKPOINTING[kind](model)
    compiled = torch.compile(model, backend="aot_eager")
    step(compiled, foreign_batch(1, rx.MoeLayout.from_config(model.config))[0])
    assert_close(two_micro_batches(compiled, RouterReplay(compiled)), expected)


def test_one_graph_for_the_whole_model_raises(model, replay):
    tokens, batch = foreign_batch(1, replay.layout)
    with pytest.raises((torch._dynamo.exc.Unsupported, RuntimeError), match="disable"), replay.force(batch):
        run(torch.compile(model, backend="aot_eager", fullgraph=True), tokens)
