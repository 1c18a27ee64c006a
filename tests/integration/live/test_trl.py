"""TRL's trainers, with the server and with a colocated `vllm.LLM`."""

import pytest
import requests
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl.generation.vllm_client import VLLMClient
from vllm import SamplingParams

import routed_experts as rx
import trl
from routed_experts.trl import with_replay

STEPS = 3
QUESTIONS = ["why is the sky blue?", "name a river.", "go on", "higher", "lower", "is the river blue?"]


@pytest.fixture
def weights_through_a_file(url, model, tmp_path, monkeypatch):
    """TRL sends weights over NCCL, which needs GPUs. Nothing else of TRL is replaced."""

    def send(named_weights):
        path = str(tmp_path / "weights.pt")
        torch.save(dict(named_weights), path)
        requests.post(f"{url}/collective_rpc", json={"method": "load_weights_from", "args": [path]}).raise_for_status()

    monkeypatch.setattr(VLLMClient, "init_communicator", lambda _client, device: None)
    monkeypatch.setattr(VLLMClient, "update_named_params", lambda _client, _metadata, weights: send(weights))
    yield
    send(AutoModelForCausalLM.from_pretrained(model).named_parameters())
    requests.post(f"{url}/reset_prefix_cache").raise_for_status()


def brevity(completion_ids, **_):
    return [-float(len(ids)) for ids in completion_ids]


def train(trainer_class, config_class, model, folder, **engine):
    config = config_class(
        folder,
        use_vllm=True,
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        learning_rate=1e-3,  # enough for the routing to change from step to step
        per_device_train_batch_size=16,
        max_completion_length=24,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **engine,
    )
    dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": question}] for question in QUESTIONS * 4]})
    trainer = trainer_class(model, reward_funcs=brevity, args=config, train_dataset=dataset)
    trainer.train()
    return trainer


def assert_every_step_was_replayed(trainer, truth, spy):
    assert len(truth.generations()) == STEPS * 16
    spy.assert_replayed(truth.generations())
    assert spy.overridden > 0
    steps = trainer.state.log_history[:STEPS]
    assert [(step["routing/forced_fraction"], step["routing/rejected_fraction"]) for step in steps] == [(1, 0)] * STEPS


@pytest.mark.usefixtures("weights_through_a_file")
@pytest.mark.parametrize("classes", [(trl.GRPOTrainer, trl.GRPOConfig), (trl.RLOOTrainer, trl.RLOOConfig)])
def test_server_mode(url, model, truth, spy, tmp_path, classes):
    trainer_class, config_class = classes
    trainer = train(
        with_replay(trainer_class), config_class, model, tmp_path, vllm_mode="server", vllm_server_base_url=url
    )
    assert_every_step_was_replayed(trainer, truth, spy)


@pytest.mark.usefixtures("weights_through_a_file")
def test_without_replay_the_trainer_runs_other_experts(url, model, truth, spy, tmp_path):
    train(trl.GRPOTrainer, trl.GRPOConfig, model, tmp_path, vllm_mode="server", vllm_server_base_url=url)
    assert spy.overridden == 0
    with pytest.raises(AssertionError):
        spy.assert_replayed(truth.generations())


# Last, because the engine leaves this process in a process group of torch.distributed.
def test_colocate_mode(model, encode, truth, spy, tmp_path):
    trainer = train(with_replay(trl.GRPOTrainer), trl.GRPOConfig, model, tmp_path)
    assert_every_step_was_replayed(trainer, truth, spy)

    # The engine's own objects, read directly.
    sampling = SamplingParams(n=3, logprobs=0, max_tokens=24)
    (output,) = trainer.vllm_generation.llm.generate({"prompt_token_ids": encode("blue")}, sampling, use_tqdm=False)
    truth.assert_right(rx.read(output).samples())
