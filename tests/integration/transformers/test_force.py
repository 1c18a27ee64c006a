"""What `force` takes and what it refuses, `capture`, and `remove`."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from families import DEVICE, tiny_model, tiny_settings
from training import (
    as_samples,
    assert_identical,
    foreign_batch,
    foreign_samples,
    on_device,
    random_ids,
    random_tokens,
    run,
    step,
    uneven_samples,
    unguarded,
)
from transformers import AutoConfig, AutoModelForCausalLM, DiffusionGemmaConfig, DiffusionGemmaModel
from weight_rules import experts_used, watching

import routed_experts as rx
from routed_experts.torch import RouterReplay, UnsupportedModelError


def alone(model, replay, sample):
    with torch.no_grad(), replay.force(sample):
        return run(model, on_device([sample.token_ids]))[0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_gives_each_sample_its_own_result(model, replay, side):
    samples = uneven_samples(replay.layout)
    batch = rx.stack(samples, layout=replay.layout, side=side, pad_to=8)
    tokens = on_device(batch.token_ids)
    mask, tokens = tokens >= 0, tokens.clamp(min=0)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    used, own = experts_used(model, replay, batch, tokens, **inputs)
    assert (used == np.where(batch.mask[..., None, None], batch.ids[:, :, 1:], own)).all()
    with torch.no_grad(), replay.force(batch):
        logits = run(model, tokens, **inputs)
    for row, sample in enumerate(samples):
        torch.testing.assert_close(logits[row][mask[row]], alone(model, replay, sample))


@pytest.mark.parametrize("options", [{}, {"dtype": "uint8", "layers": [1, 2, 3]}])
def test_a_packed_batch_gives_each_sample_its_own_result(model, replay, options):
    samples = uneven_samples(replay.layout)
    batch = rx.pack(samples, layout=replay.layout, **options)
    positions = on_device([position for sample in samples for position in range(len(sample))])
    with torch.no_grad(), replay.force(batch):
        logits = run(model, on_device([batch.token_ids]), position_ids=positions[None])
    torch.testing.assert_close(logits[0], torch.cat([alone(model, replay, sample) for sample in samples]))


def test_each_layer_gets_its_own_column_in_any_order(model, replay):
    tokens, samples = foreign_samples(0, replay.layout)
    expected = experts_used(model, replay, samples, tokens)[0]
    for batch in (
        rx.stack(samples, layout=replay.layout, layers=[3, 2, 1]),
        rx.shard(samples, layout=replay.layout, sharding=rx.Sharding(width=9), layers=[2, 3, 1]),
    ):
        assert (experts_used(model, replay, batch, tokens)[0] == expected).all()
    with (
        pytest.raises(rx.AlignmentError, match="layer 3"),
        replay.force(rx.stack(samples, layout=replay.layout, layers=[1, 2, 2])),
    ):
        pass


@pytest.mark.parametrize("options", [{"align": 4}, {"width": 8}])
def test_a_shard_reaches_its_ranks_tokens(model, replay, options):
    samples = uneven_samples(replay.layout)
    shard = rx.shard(samples, layout=replay.layout, sharding=rx.Sharding(cp=(1, 2), **options))
    lines = len(samples) if "width" in options else 1
    tokens, owners, positions = (a.reshape(-1, lines).T for a in (shard.token_ids, shard.sample, shard.position))
    used, expected = experts_used(model, replay, shard, on_device(tokens.clip(0)))
    for place in np.ndindex(tokens.shape):
        if 0 <= positions[place] < len(samples[owners[place]]) - 1:
            expected[place] = np.asarray(samples[owners[place]].routing)[positions[place], 1:]
    assert (used == expected).all()


@pytest.mark.parametrize(("start", "rows", "padding"), [(0, 9, 0), (0, 8, 0), (0, 9, 1), (3, 5, 0), (3, 6, 1)])
def test_one_sequence_is_forced_where_it_has_real_rows(model, replay, start, rows, padding):
    tokens, ids = random_tokens(0, (1, 9)), random_ids(0, (rows,), replay.layout)
    routing = rx.RoutedExperts.from_numpy(ids, start=start, padding=padding)
    for given in (routing, rx.Sample(tokens[0], routing)):
        used, expected = experts_used(model, replay, given, tokens, on_missing="fill" if start else "raise")
        expected[0, start : start + rows - padding] = ids[: rows - padding, 1:]
        assert (used == expected).all()


def test_a_last_row_of_zeros_is_missing_only_if_another_token_follows(model, replay):
    ids = random_ids(0, (9,), replay.layout)
    ids[-1] = 0
    with replay.force(rx.RoutedExperts.from_numpy(ids)):
        run(model, random_tokens(0, (1, 9)))
        with pytest.raises(rx.MissingRoutingError, match="position 8"):
            run(model, random_tokens(0, (1, 10)))


def test_the_batchs_memory_may_be_reused_at_once(model, replay):
    tokens, batch = foreign_batch(0, replay.layout)
    with replay.force(batch):
        expected = step(model, tokens)
        batch.ids[:] = 0
        assert_identical(step(model, tokens), expected)


@pytest.mark.parametrize("shape", [(2, 8), (9, 2), (1, 18), (3, 9)])
def test_input_of_another_shape_is_refused(model, replay, shape):
    batch = rx.stack(random_ids(0, (2, 9), replay.layout), [9, 9], layout=replay.layout)
    for inputs in ({"input_ids": random_tokens(0, shape)}, {"inputs_embeds": torch.zeros(*shape, 32, device=DEVICE)}):
        with pytest.raises(rx.AlignmentError, match=r"shape \[2, 9\], got"), replay.force(batch):
            model(**inputs)


@pytest.mark.parametrize("other", [rx.MoeLayout(5, 2, 8), rx.MoeLayout(4, 3, 8), rx.MoeLayout(2, 2, 8)])
def test_routing_of_another_layout_is_refused(replay, other):
    samples = uneven_samples(other)
    sharded = rx.shard(samples, layout=other, sharding=rx.Sharding())
    for routing in (samples[0], samples[0].routing, rx.stack(samples, layout=other), sharded):
        with pytest.raises(rx.AlignmentError, match="layer"), replay.force(routing):
            pass


@pytest.mark.parametrize(("cell", "fault"), [([3, 3], "repeat an id"), ([1, 8], "not all among"), ([-1, 2], "not all")])
def test_ids_that_no_router_gives_are_refused_in_real_rows_only(model, replay, cell, fault):
    tokens, batch = foreign_batch(0, replay.layout)
    batch.ids[1, 8, 2] = batch.ids[1, 4, 0] = cell  # a last token, and a dense layer
    with replay.force(batch):
        run(model, tokens)
    batch.ids[1, 4, 2] = cell
    with pytest.raises(rx.InvalidRoutingError, match=f"row 1, position 4, layer 2: .* {fault}"), replay.force(batch):
        pass


@pytest.mark.parametrize("call", [lambda m, t: m(t), lambda m, t: m.forward(input_ids=t), lambda m, t: m.model(t)])
def test_other_tokens_are_refused(model, replay, call):
    tokens = random_tokens(0, (1, 9))
    (sample,) = as_samples(tokens.clone(), random_ids(0, (1, 9), replay.layout))
    tokens[0, 5] = 1
    options = {"layout": replay.layout}
    batches = [rx.stack([sample], **options), rx.pack([sample], **options)]
    for routing in (sample, *batches, rx.shard([sample], sharding=rx.Sharding(), **options)):
        with pytest.raises(rx.AlignmentError) as raised, replay.force(routing):
            call(model, tokens)
        assert (raised.value.position, raised.value.got) == (5, 1)


def test_what_is_no_routing_is_refused(replay):
    with pytest.raises(rx.MissingRoutingError), replay.force(rx.Sample([1, 2], None)):
        pass
    with pytest.raises(TypeError, match="got ndarray"), replay.force(random_ids(0, (9,), replay.layout)):
        pass


def test_what_is_no_moe_model_is_refused():
    dense = AutoConfig.for_model("gpt2", n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    for model, reason in (
        (AutoModelForCausalLM.from_config(dense), "no experts"),
        (torch.nn.Linear(1, 1), "no config"),
    ):
        with pytest.raises(UnsupportedModelError, match=reason):
            RouterReplay(model)


def test_the_routers_that_run_count_for_more_than_the_config(model):
    model.config.mlp_only_layers = [0, 1]
    replay = RouterReplay(model)
    assert replay.layout == rx.MoeLayout(4, 2, 8, [0])
    replay.remove()
    model.config.mlp_only_layers = []
    with pytest.raises(UnsupportedModelError, match="layer 0 has experts, but no top-k"):
        RouterReplay(model)


def test_a_model_that_routes_two_sequences_is_refused():
    config = DiffusionGemmaConfig(**tiny_settings(DiffusionGemmaConfig), canvas_length=4)
    with pytest.raises(UnsupportedModelError, match="routes other rows than input_ids"):
        RouterReplay(DiffusionGemmaModel(config))


def test_hash_layers_are_left_alone():
    model = tiny_model("deepseek_v4")
    replay = unguarded(model)
    assert replay.layout.hash_layers == (0, 1, 2)
    tokens, ids = random_tokens(0), random_ids(0, (2, 9), replay.layout)  # with zeros there, as SGLang sends them
    with watching(model) as own:
        run(model, tokens)
    with replay.force(rx.stack(as_samples(tokens, ids), layout=replay.layout)), watching(model) as forced:
        run(model, tokens)
    same = [torch.equal(first.experts, second.experts) for first, second in zip(own, forced, strict=True)]
    assert same == [True, True, True, False]


def test_a_router_that_is_not_replayed_is_never_passed_over_in_silence(model, replay):
    tokens, batch = foreign_batch(0, replay.layout)
    with pytest.raises(rx.RoutingError, match="nothing was replayed"), replay.force(batch):
        run(copy.deepcopy(model), tokens)
    with pytest.warns(UserWarning, match="several routers in a layer"):
        RouterReplay(tiny_model("jetmoe"))
    model.model.layers[2].mlp = tiny_model("qwen3_moe").model.layers[2].mlp
    with pytest.raises(rx.RoutingError, match="router of layer 2 did not run"), replay.force(batch):
        run(model, tokens)


def test_capture_keeps_each_pass(model, replay):
    tokens = random_tokens(0)
    with replay.capture() as seen:
        with pytest.raises(rx.RoutingError, match="nothing was captured"):
            _ = seen.ids
        with watching(model) as choices:
            model.generate(tokens, max_new_tokens=3, use_cache=True, do_sample=False)
    assert [ids.shape for ids in seen.passes] == [(2, 9, 4, 2), (2, 1, 4, 2), (2, 1, 4, 2)]
    assert seen.ids[:, 0, 1:].tolist() == torch.stack([choice.experts for choice in choices[-3:]], dim=1).tolist()
    assert not seen.passes[0][:, :, 0].any()


def test_attaching_and_removing_leave_the_model_as_it_was(model):
    tokens, signature = random_tokens(0), inspect.signature(model.forward)
    model.lm_head.eval()
    expected = step(model, tokens)

    def state():
        modules = [
            (sorted(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        return modules, list(model.state_dict()), torch.get_rng_state().tolist()

    before = state()
    first, second = unguarded(model), unguarded(model)
    assert inspect.signature(model.forward) == signature
    with first.force(foreign_batch(0, first.layout)[1]):
        assert not torch.equal(step(model, tokens)["output"], expected["output"])
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_identical(step(clone, tokens), expected)
    for replay in (first, second, first):
        replay.remove()
        assert_identical(step(model, tokens), expected)
    assert state() == before
    with pytest.raises(rx.RoutingError, match="removed"), first.capture():
        pass


def test_replay_does_not_need_dynamos_private_call():
    code = "from torch._dynamo import eval_frame; del eval_frame.skip_code; import sys, routed_experts.megatron; "
    code += "assert 'routed_experts.torch' not in sys.modules; import routed_experts.torch"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_package_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, routed_experts; assert 'torch' not in sys.modules"], check=True)
