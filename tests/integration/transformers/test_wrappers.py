"""Replay under the libraries that wrap, patch and copy a model."""

import copy
import io

import pytest
import torch
import transformers
from accelerate import Accelerator, cpu_offload
from accelerate.state import AcceleratorState
from families import DEVICE, tiny_model
from peft import LoraConfig, get_peft_model
from training import (
    CHECKPOINTING,
    assert_close,
    assert_identical,
    foreign_samples,
    loss_of,
    one_by_one,
    run,
    two_micro_batches,
    unguarded,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def forced_output(model, replay, seed=1):
    tokens, samples = foreign_samples(seed, replay.layout)
    with torch.no_grad(), replay.force(samples):
        return run(model, tokens)


@pytest.fixture
def expected(model):
    clone = copy.deepcopy(model)
    return forced_output(clone, unguarded(clone))


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=DEVICE.type == "cpu", mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("attach_first", [False, True])
def test_a_loop_under_accelerate_with_a_copy_as_reference(accelerator, attach_first):
    def train(is_checkpointed):
        model = tiny_model("qwen3_moe", experts_implementation="eager")
        if is_checkpointed:
            CHECKPOINTING["not reentrant"](model)
        replay = unguarded(model) if attach_first else None
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-3))
        replay, reference = replay or unguarded(model), copy.deepcopy(model)
        tokens = foreign_samples(0, replay.layout)[0]
        before = run(model, tokens)
        for seed in range(3):
            inputs, samples = foreign_samples(seed, replay.layout)
            with replay.force(samples):
                loss = loss_of(run(model, inputs))
                assert_identical(run(reference, tokens), before)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        assert not torch.equal(run(model, tokens), before)
        assert replay.metrics()["routing/forced_fraction"] == 1
        return model.state_dict()

    assert_close(train(is_checkpointed=True), train(is_checkpointed=False))


@pytest.mark.parametrize("attach_first", [False, True])
def test_offloaded_weights(model, expected, attach_first):
    replay = unguarded(model) if attach_first else None
    cpu_offload(model, DEVICE)
    assert_identical(forced_output(model, replay or unguarded(model)), expected)


def with_lora(model, **options):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return get_peft_model(model, config)


@pytest.mark.parametrize("saved", [None, ["gate"], ["mlp"]])
@pytest.mark.parametrize("attach_first", [False, True])
def test_whichever_router_peft_runs_is_forced(model, expected, saved, attach_first):
    gradients = one_by_one(with_lora(copy.deepcopy(model), modules_to_save=saved))
    replay = unguarded(model) if attach_first else None
    CHECKPOINTING["not reentrant"](model)
    policy = with_lora(model, modules_to_save=saved)
    replay = replay or unguarded(policy)
    assert_close(two_micro_batches(policy, replay), gradients)
    with policy.disable_adapter():
        assert_identical(forced_output(policy, replay), expected)

    policy.add_adapter("later", LoraConfig(target_modules=["q_proj"], modules_to_save=saved))
    policy.set_adapter("later")
    assert_identical(forced_output(policy, replay), expected)
    tokens, samples = foreign_samples(1, replay.layout)
    free = run(policy, tokens)
    with replay.force(samples):
        run(policy, tokens)
        assert_identical(run(copy.deepcopy(policy), tokens), free)


def test_a_class_that_is_patched_later_runs_its_patch(model, replay, expected, monkeypatch):
    ran = []

    def patched(original):
        def forward(self, *args, **kwargs):
            ran.append(type(self))
            return original(self, *args, **kwargs)

        return forward

    for module in (model, model.model, model.model.layers[1].mlp.gate):
        monkeypatch.setattr(type(module), "forward", patched(type(module).forward))
    assert_identical(forced_output(model, replay), expected)
    assert len(set(ran)) == 3


def test_forwards_that_are_set_and_dropped_on_instances(model, replay, expected):
    """As kernels does on each `train()` and `eval()`."""
    for module in model.modules():
        module.forward = module.forward
    assert_identical(forced_output(model, replay), expected)
    for module in model.modules():
        del module.forward
    assert_identical(forced_output(model, replay), expected)


def test_fp32_weights_with_attention_that_takes_only_half_precision():
    def like_flash(module, query, *args, **kwargs):
        if query.dtype == torch.float32 and not torch.is_autocast_enabled(DEVICE.type):
            raise RuntimeError("only fp16 and bf16")
        return sdpa_attention_forward(module, query, *args, **kwargs)

    transformers.AttentionInterface.register("half_only", like_flash)
    outputs = []
    for attention in ("half_only", "sdpa"):
        model = tiny_model("qwen3_moe", attn_implementation=attention, experts_implementation="eager")
        replay = unguarded(model)
        with torch.autocast(DEVICE.type):
            outputs.append(forced_output(model, replay))
    assert_identical(*outputs)


def test_a_wrapper_with_a_config_of_its_own(model, expected):
    """As a DeepSpeed engine has."""
    engine = torch.nn.ModuleDict({"module": model})
    engine.config = {"train_batch_size": 2}
    assert_identical(forced_output(model, unguarded(engine)), expected)


def test_a_saved_model_does_not_need_this_package(model, replay):
    torch.save(model, file := io.BytesIO())
    assert b"routed_experts" not in file.getvalue()
