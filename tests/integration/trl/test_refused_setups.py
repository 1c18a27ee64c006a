"""A set-up in which routing would not arrive, or would be ignored, raises before the first optimizer step."""

import pytest
from datasets import Dataset
from peft import PromptTuningConfig
from setups import EXPERTS, make_trainer, tiny_model
from test_policy_is_forced import OLDEST, rollout_from, tool_trainer
from transformers import Qwen3Config, Qwen3ForCausalLM

import routed_experts as rx
import trl
from routed_experts.trl import install


def assert_refused(trainer, advice, error=rx.RoutingError):
    def run():
        install(trainer)
        trainer.train()

    with pytest.raises(error, match=advice):
        run()
    assert trainer.state.global_step == 0


def test_a_server_without_the_flag(model_folder, server):
    server.return_routed_experts = False
    assert_refused(make_trainer(model_folder, server), "--enable-return-routed-experts", rx.MissingRoutingError)


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda rows: rows[:-1], rx.AlignmentError),
        (lambda rows: rows[:, :1], rx.AlignmentError),
        (lambda rows: rows + EXPERTS, rx.InvalidRoutingError),
        (lambda rows: rows * 0, rx.MissingRoutingError),
    ],
    ids=["a row short", "other layers", "other experts", "nothing captured"],
)
def test_a_server_with_bad_routing(model_folder, server, spoil, error):
    sample = server.sample
    server.sample = lambda *request: [one._replace(routing=spoil(one.routing)) for one in sample(*request)]
    assert_refused(make_trainer(model_folder, server), None, error)


def test_colocated_vllm(model_folder, server, monkeypatch):
    monkeypatch.setattr(trl.generation.vllm_generation.VLLMGeneration, "_init_vllm", lambda _: None)
    assert_refused(make_trainer(model_folder, server, vllm_mode="colocate"), 'set vllm_mode="server"')


def test_continuous_batching(model_folder, server):
    trainer = make_trainer(model_folder, server, use_vllm=False, use_transformers_continuous_batching=True)
    assert_refused(trainer, "set use_transformers_continuous_batching=False")


@pytest.mark.parametrize("decoding", [{"num_beams": 2}, {"guidance_scale": 2.0}, {"prefill_chunk_size": 1}], ids=str)
def test_decoding_that_is_not_one_token_a_pass(model_folder, server, decoding):
    trainer = make_trainer(model_folder, server, use_vllm=False, generation_kwargs=decoding)
    assert_refused(trainer, "remove beam search")


@pytest.mark.parametrize(
    ("setting", "advice"),
    [("is_deepspeed_enabled", "with DDP"), ("is_fsdp_enabled", "with DDP"), ("use_liger_kernel", "kernel=False")],
)
def test_modes_that_need_a_gpu(model_folder, server, setting, advice):
    trainer = make_trainer(model_folder, server)
    owner = trainer if setting.startswith("is_") else trainer.args
    assert getattr(owner, setting) is False
    setattr(owner, setting, True)
    assert_refused(trainer, advice)


def test_images(model_folder, server):
    pictures = Dataset.from_dict({"prompt": ["a"] * 8, "image": [None] * 8})
    assert_refused(make_trainer(model_folder, server, "grpo", {"train_dataset": pictures}), "text only")


def test_prompt_learning(server):
    tuning = {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}
    assert_refused(make_trainer(tiny_model(), server, "grpo", tuning, use_vllm=False), "use LoRA")


def test_a_dense_model(server):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    dense = Qwen3ForCausalLM(Qwen3Config(vocab_size=259, num_hidden_layers=1, **sizes))
    assert_refused(make_trainer(dense, server), "dense|router|experts")


@pytest.mark.skipif(not OLDEST, reason="later releases keep each row's reply apart")
def test_tools_with_a_server_in_the_oldest_trl(model_folder, server):
    assert_refused(tool_trainer(model_folder, server), "upgrade TRL")


def without_routing(samples):
    return [rx.Sample(sample.token_ids, None) for sample in samples]


def other_tokens(samples):
    return [rx.Sample(sample.token_ids + 1, sample.routing) for sample in samples]


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (lambda samples: None, 'must also return "samples"'),
        (lambda samples: [sample.routing for sample in samples], "a Sample for each completion"),
        (lambda samples: samples[1:], '8 completions, but 7 "samples"'),
        (other_tokens, "no sample holds the tokens of completion 0"),
        (without_routing, "no routing"),
    ],
)
def test_a_rollout_func_with_bad_samples(model_folder, server, spoil, advice):
    def rollout(prompts, trainer):
        output = rollout_from(server)(prompts, trainer)
        return output | {"samples": spoil(output["samples"])}

    assert_refused(make_trainer(model_folder, server, "grpo", {"rollout_func": rollout}, use_vllm=False), advice)


def test_a_loss_that_goes_round_the_model(model_folder, server):
    trainer = make_trainer(model_folder, server)
    trainer.compute_loss = lambda model, inputs, **_: trainer.model.model(inputs["prompt_ids"])[0].sum()
    assert_refused(trainer, "compute_loss must call the model")


def test_a_trl_that_lacks_a_hook(model_folder, server):
    trainer = make_trainer(model_folder, server)
    del trainer._buffered_inputs
    assert_refused(trainer, "has no _buffered_inputs")


def test_something_that_is_no_trainer():
    with pytest.raises(rx.RoutingError, match="not Qwen3MoeForCausalLM"):
        install(tiny_model())
