"""A set-up in which routing would not arrive, or would be ignored, raises before the first optimizer step."""

from contextlib import nullcontext
from importlib import import_module

import pytest
from peft import PromptTuningConfig
from setups import RANKS, ColocatedEngine, make_trainer
from test_policy_is_forced import OLDEST, rollout_from, tool_trainer
from tiny import EXPERTS, tiny_model
from transformers import Qwen3Config, Qwen3ForCausalLM

import routed_experts as rx
import trl
from routed_experts.trl import install, with_replay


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


def test_install_comes_too_late_for_a_colocated_engine(model_folder, server):
    assert_refused(make_trainer(model_folder, server, vllm_mode="colocate"), "with_replay")


@pytest.mark.skipif(RANKS == 1, reason="TRL needs a rank for each part of the engine")
def test_a_colocated_engine_with_tensor_parallelism(model_folder, server):
    with pytest.raises(rx.RoutingError, match="vllm_tensor_parallel_size=1"):
        make_trainer(model_folder, server, vllm_mode="colocate", vllm_tensor_parallel_size=RANKS, guard=True)
    assert trl.generation.vllm_generation.LLM is ColocatedEngine


def test_continuous_batching(model_folder, server):
    trainer = make_trainer(model_folder, server, use_vllm=False, use_transformers_continuous_batching=True)
    assert_refused(trainer, "set use_transformers_continuous_batching=False")


@pytest.mark.parametrize("decoding", [{"num_beams": 2}, {"guidance_scale": 2.0}, {"prefill_chunk_size": 1}], ids=str)
def test_decoding_that_is_not_one_token_a_pass(model_folder, server, decoding):
    trainer = make_trainer(model_folder, server, use_vllm=False, generation_kwargs=decoding)
    assert_refused(trainer, "remove beam search")


def test_liger_only_where_its_loss_bypasses_replay(model_folder, server):
    """Its kernels need a GPU, so only the option is set."""
    grpo, rloo = (make_trainer(model_folder, server, kind) for kind in ("grpo", "rloo"))
    grpo.args.use_liger_kernel = rloo.args.use_liger_kernel = True
    install(rloo)
    with pytest.raises(rx.RoutingError, match="use_liger_kernel=False") if OLDEST else nullcontext():
        install(grpo)


def test_data_parallel_in_one_process(model_folder, server):
    trainer = make_trainer(model_folder, server)
    trainer.args._n_gpu = 2
    assert_refused(trainer, "one process on each device")


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_old_logprobs_that_come_by_another_path(model_folder, server, kind):
    trainer = make_trainer(model_folder, server, kind)
    install(trainer)
    del trainer._get_per_token_logps_and_entropies
    assert_refused(trainer, "old logprobs were computed without replay")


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
    with pytest.raises(rx.RoutingError, match="not DPOTrainer"):
        with_replay(trl.DPOTrainer)
    with pytest.raises(rx.RoutingError, match=r"call install\(trainer\)"):
        with_replay(tiny_model())


@pytest.mark.skipif(OLDEST, reason="importing it there needs aiohttp")
def test_async_grpo():
    with pytest.raises(rx.RoutingError, match="drops routing in the process that generates"):
        with_replay(import_module("trl.experimental.async_grpo").AsyncGRPOTrainer)
