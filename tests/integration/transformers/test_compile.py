"""Replay under torch.compile."""

import copy

import pytest
import torch
from families import tiny_model
from training import (
    CHECKPOINTING,
    assert_close,
    assert_identical,
    foreign_batch,
    one_by_one,
    run,
    step,
    two_micro_batches,
    unguarded,
    wrap_layers,
)

import routed_experts as rx


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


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
    replay = unguarded(compiled)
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
        assert_close(two_micro_batches(model, unguarded(model)), expected)


@pytest.mark.parametrize("kind", [None, "reentrant"])
def test_a_model_that_was_compiled_and_run_before_replay_came(kind):
    model, expected = traceable("qwen3_moe", layers=1)
    if kind:
        CHECKPOINTING[kind](model)
    compiled = torch.compile(model, backend="aot_eager")
    step(compiled, foreign_batch(1, rx.MoeLayout.from_config(model.config))[0])
    assert_close(two_micro_batches(compiled, unguarded(compiled)), expected)


def test_one_graph_for_the_whole_model_raises(model, replay):
    tokens, batch = foreign_batch(1, replay.layout)
    with pytest.raises((torch._dynamo.exc.Unsupported, RuntimeError), match="disable"), replay.force(batch):
        run(torch.compile(model, backend="aot_eager", fullgraph=True), tokens)


def test_attaching_leaves_other_compiled_code_alone(model):
    other = torch.compile(lambda values: values.sin(), backend="eager")
    other(torch.ones(2))
    unguarded(model)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(other(torch.ones(2)), torch.ones(2).sin())


def test_a_copy_compiles_into_one_graph():
    model, tokens = traceable("qwen3_moe", layers=1)[0], foreign_batch(1, rx.MoeLayout(1, 2, 8))[0]
    unguarded(model)
    reference = torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)
    assert_identical(run(reference, tokens), run(model, tokens))
