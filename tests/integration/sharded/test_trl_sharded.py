"""TRL's trainers, sharded over two ranks, against one process whose routers are forced by hand."""

import tempfile
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from mock_vllm import Completion
from on_cpu import let_accelerate_shard, zero_config
from oracle import force_by_hand, own_rows, random_rows
from peft import LoraConfig
from ranks import distance, is_sharded, on_ranks, trained_weights
from setups import RandomServer, make_trainer
from tiny import END, PAD

from routed_experts.trl import install


class Run(NamedTuple):
    """What decides the weights. The sharding does not."""

    kind: str = "grpo"
    lora: bool = False
    guard: bool = False  # with the model's own routing. Without the guard, routing is random


class SteadyServer(RandomServer):
    """Gives a prompt the same four completions, whichever rank asks."""

    def __init__(self, rows_of):
        super().__init__()
        self.rows_of = rows_of

    def sample(self, prompts, max_tokens):
        completions = []
        for number, prompt in enumerate(prompts):
            words = np.random.default_rng([*prompt, number % 4]).integers(0, END, max_tokens).tolist()
            new = [words, [words[0], PAD, words[1], END], [*words[:3], END], [words[0], END]][number % 4]
            completions.append(Completion(new, [-5.0] * len(new), self.rows_of(prompt + new)))
        return completions


def settings_of(sharding):
    if sharding.startswith("fsdp"):
        return {"fsdp": True, "fsdp_config": {"version": int(sharding[-1]), "sync_module_states": False}}
    if sharding.startswith("zero"):
        config = zero_config(int(sharding[-1])) | {"gradient_accumulation_steps": "auto"}
        return {"use_cpu": False, "deepspeed": config}
    parallel = transformers.DistributedConfig(fsdp_size=2, ep_size=2)
    return {"model_init_kwargs": {"dtype": "float32", "distributed_config": parallel, "device_map": None}}


def build(folder, server, run, ranks, **changes):
    """Two generated batches of 8 rows. Each serves two steps, so its old logprobs are computed."""
    options = {
        "max_steps": 4,
        "optim": "sgd",
        "learning_rate": 0.002 if run.guard else 0.02,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "epsilon": 0.2,
        "beta": 0.1,
        "router_aux_loss_coef": 0.0,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4 // ranks,
        "steps_per_generation": 4 // ranks,
        "shuffle_dataset": False,
        "gradient_checkpointing": True,
        "model_init_kwargs": {"dtype": "float32"},
        "output_dir": tempfile.gettempdir(),
    }
    if run.kind == "grpo":
        options["vllm_importance_sampling_correction"] = False  # the server's logprobs are made up
    arguments = {
        "reward_funcs": lambda completion_ids, **_: [float(sum(ids) % 5) for ids in completion_ids],
        "train_dataset": Dataset.from_dict({"prompt": ["ab", "cde", "f", "ghij"]}),
        "peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]) if run.lora else None,
    }
    torch.manual_seed(0)
    return make_trainer(folder, server, run.kind, arguments, **options | changes)


@cache
def expected_weights(folder, run, *, is_forced=True):
    def train():
        with SteadyServer(own_rows if run.guard else random_rows) as server:
            trainer = build(folder, server, run, 1, vllm_mode="colocate")
            if is_forced:
                force_by_hand(trainer.model, server.rows_of)
            trainer.train()
        return trained_weights(trainer.model)

    return on_ranks(train, 1)[0]


def case(sharding, engine, *, gate=False, **run):
    words = [sharding, engine, *(name if value is True else value for name, value in run.items())]
    return pytest.param(sharding, engine, Run(**run), id="-".join(words), marks=[pytest.mark.gate] * gate)


@pytest.mark.parametrize(
    ("sharding", "engine", "run"),
    [
        case("fsdp2", "colocate", gate=True),
        case("fsdp2", "server", kind="rloo", lora=True),
        case("fsdp2", "colocate", guard=True, gate=True),
        case("fsdp1", "server"),
        case("fsdp1", "colocate", kind="rloo", lora=True),
        case("fsdp1", "colocate", guard=True),
        case("zero2", "server"),
        case("zero2", "colocate", kind="rloo", lora=True),
        case("zero2", "colocate", guard=True),
        case("zero3", "server"),
        case("zero3", "colocate", kind="rloo", lora=True),
        case("zero3", "colocate", guard=True),
        case("experts", "server"),
        case("experts", "colocate", kind="rloo"),
        case("experts", "colocate", guard=True),
    ],
)
def test_the_weights_are_those_of_one_process_forced_by_hand(model_folder, sharding, engine, run):
    """With a server, replay comes from `install`. With a colocated engine, it comes from `with_replay`."""

    def train():
        let_accelerate_shard()
        with SteadyServer(own_rows if run.guard else random_rows) as server:
            if sharding in ("fsdp1", "experts"):  # TRL does not send these whole to vLLM, with or without replay
                server.model.load_state_dict = lambda _: None
            guard = run.guard if engine == "colocate" else None
            trainer = build(model_folder, server, run, 2, vllm_mode=engine, guard=guard, **settings_of(sharding))
            if engine == "server":
                install(trainer, guard=run.guard)
            trainer.train()
        assert is_sharded(trainer.model)
        return trained_weights(trainer.model), trainer.state.log_history[:-1]

    for weights, logs in on_ranks(train):
        assert distance(weights, expected_weights(model_folder, run)) < 1e-5
        assert [log["routing/forced_fraction"] for log in logs] == [1] * 4
        assert max(log["routing/router_mismatch"] for log in logs) > 0
        assert not run.guard or [log["routing/rejected_fraction"] for log in logs] == [0] * 4


@pytest.mark.parametrize("run", [Run(), Run("rloo", lora=True), Run(guard=True)], ids=str)
def test_without_replay_the_weights_are_others(model_folder, run):
    assert distance(expected_weights(model_folder, run, is_forced=False), expected_weights(model_folder, run)) > 1e-4


@pytest.mark.parametrize("sharding", ["fsdp1", "fsdp2", "zero2", "zero3", "experts"])
def test_the_policys_own_generate_and_evaluation(model_folder, sharding):
    """`generate` samples other tokens on each rank, so there is no oracle. The guard would see a shifted row."""

    def train():
        let_accelerate_shard()
        with RandomServer() as server:
            options = {"use_vllm": False, "max_steps": 2, "learning_rate": 0.0, **settings_of(sharding)}
            trainer = build(model_folder, server, Run(), 2, guard=True, **options)
            trainer.train()
            return trainer.state.log_history[0], trainer.evaluate()

    for log, evaluation in on_ranks(train):
        assert (log["routing/forced_fraction"], log["routing/router_mismatch"]) == (1, 0)
        assert (evaluation["eval_routing/forced_fraction"], evaluation["eval_routing/router_mismatch"]) == (1, 0)
