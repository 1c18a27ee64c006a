"""verl's FSDP engine on two ranks, against plain transformers in one process with its routers forced by hand."""

import shutil
import sys
from functools import cache
from importlib import import_module
from typing import NamedTuple

import pytest
import torch
from oracle import force_by_hand, own_rows, random_rows
from peft import LoraConfig, get_peft_model
from ranks import distance, is_sharded, on_ranks, trained_weights
from tiny import TOP_K, tiny_model, tiny_vision_model
from verl.utils.metric import reduce_metrics
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from workers import DUMMY, PROMPT_LENGTH, SAMPLES, make_batch, make_worker

import routed_experts as rx

STEPS = 3


class Run(NamedTuple):
    """What decides the weights. verl's other settings do not."""

    lora: bool = False
    guard: bool = False  # with the model's own routing. Without the guard, routing is random

    @property
    def learning_rate(self):
        return 0.003 if self.guard else 0.1

    def rows_of(self, tokens):
        """An episode that ends in a tool's result has no rows for that, here the last 4 tokens of the longest."""
        return (own_rows if self.guard else random_rows)(tokens)[:9]


def logprobs_of(model, tokens):
    ids = torch.tensor([tokens])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None]).flatten()


def set_lora(model):
    """The same weights in the oracle and in every rank's shards, and none that is zero."""
    with torch.no_grad(), torch.distributed.fsdp.FullyShardedDataParallel.summon_full_params(model):
        for name, weight in model.named_parameters():
            if "lora_" in name:
                values = torch.linspace(-1, 1, weight.numel()).mul(40).sin().view(weight.shape) / 8
                if hasattr(weight, "device_mesh"):
                    values = torch.distributed.tensor.distribute_tensor(values, weight.device_mesh, weight.placements)
                weight.copy_(values)


@cache
def expected(run, *, is_forced=True):
    """Each sample's logprobs before training, and the weights after it."""

    def train():
        model = tiny_model()
        if run.lora:
            set_lora(model := get_peft_model(model, LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj"])))
        if is_forced:
            force_by_hand(model, run.rows_of)
        before = {tuple(tokens): logprobs_of(model, tokens).detach() for tokens in SAMPLES}
        optimizer = torch.optim.SGD(model.parameters(), lr=run.learning_rate)
        for _ in range(STEPS):
            (-torch.cat([logprobs_of(model, tokens)[PROMPT_LENGTH - 1 :] for tokens in SAMPLES]).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return before, trained_weights(model)

    return on_ranks(train, 1)[0]


def gap(worker, samples, batch, wanted):
    """The largest difference from the wanted logprobs. Under Ulysses only one rank gets them."""
    if (output := worker.infer_batch(batch)) is None:
        return 0
    pairs = [pair for pair in zip(samples, output["log_probs"].unbind(), strict=True) if pair[0] != DUMMY]
    return max((logprobs[:-1] - wanted[tuple(tokens)]).abs().max().item() for tokens, logprobs in pairs)


def case(name, *, gate=False, dummies=0, lora=False, guard=False, **settings):
    return pytest.param(Run(lora, guard), dummies, settings, id=name, marks=[pytest.mark.gate] * gate)


PADDED, ULYSSES = {"model": {"use_remove_padding": False}}, {"ulysses_sequence_parallel_size": 2}
BUCKETS = {"pad_to_length": True, "pad_to_length_bucket": 15}
FUSED = {"model": {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}}


@pytest.mark.parametrize(
    ("run", "dummies", "settings"),
    [
        case("fsdp2 with the guard", guard=True, dummies=2, gate=True),
        case("fsdp2 lora", lora=True, gate=True),
        case("fsdp1 ulysses in buckets", strategy="fsdp", dummies=2, **ULYSSES, **BUCKETS, gate=True),
        case("fsdp2 padded", dummies=2, **PADDED),
        case("fsdp2 dynamic in buckets", use_dynamic_bsz=True, dummies=2, **BUCKETS),
        case("fsdp2 ulysses dynamic with the guard", guard=True, use_dynamic_bsz=True, **ULYSSES),
        case("fsdp2 offloaded", param_offload=True, optimizer_offload=True),
        case("fsdp1 with the guard", strategy="fsdp", guard=True),
        case("fsdp1 padded dynamic", strategy="fsdp", use_dynamic_bsz=True, **PADDED),
        case("fsdp1 lora", strategy="fsdp", lora=True),
        case("fsdp1 fused", strategy="fsdp", use_fused_kernels=True, **FUSED),
    ],
)
def test_logprobs_and_weights_are_those_of_routers_forced_by_hand(model_folder, run, dummies, settings):
    logprobs, weights = expected(run)
    free_logprobs, free_weights = expected(run._replace(lora=False), is_forced=False)
    if run.lora:
        settings = settings | {"model": {"lora_rank": 4, "lora_alpha": 16, "target_modules": ["q_proj"]}}
    else:
        assert distance(free_weights, weights) > 1e-4

    def train():
        worker = make_worker(model_folder, learning_rate=run.learning_rate, **settings)
        if not run.guard:
            sys.modules["routed_experts.verl"].install(guard=False)
        engine = worker.engine
        samples = SAMPLES[engine.get_data_parallel_rank() :: engine.get_data_parallel_size()]
        samples += [DUMMY] * dummies * (2 if engine.use_ulysses_sp else 1)
        if run.lora:
            set_lora(engine.module)
            reference = make_batch(samples, run.rows_of, no_lora_adapter=True)
            assert gap(worker, samples, reference, free_logprobs) < 1e-4
        assert gap(worker, samples, make_batch(samples, run.rows_of), logprobs) < 1e-4
        output = worker.train_mini_batch(make_batch(samples, run.rows_of, num_mini_batch=1, epochs=STEPS))
        assert is_sharded(engine.module)
        return trained_weights(engine.module), output is not None and reduce_metrics(output["metrics"])

    (first, metrics), (second, _) = on_ranks(train)
    assert max(distance(first, weights), distance(second, weights)) < 1e-5
    needed = sum(len(tokens) - 1 for tokens in SAMPLES + [DUMMY] * 2 * dummies)
    assert metrics["routing/forced_fraction"] == pytest.approx(sum(len(run.rows_of(each)) for each in SAMPLES) / needed)
    assert metrics["routing/router_mismatch"] > 0
    assert not run.guard or metrics["routing/rejected_fraction"] == 0


@pytest.mark.gate
def test_a_policy_batch_without_routing_names_the_setting(model_folder):
    def check():
        worker = make_worker(model_folder)
        before = trained_weights(worker.engine.module)
        for rows_of in (None, lambda tokens: random_rows(tokens) * 0):
            for call in (worker.infer_batch, worker.train_batch):
                with pytest.raises(rx.MissingRoutingError, match=r"rollout\.enable_rollout_routing_replay=True"):
                    call(make_batch(SAMPLES, rows_of))
        worker.train_batch(make_batch([DUMMY] * 2, random_rows))
        assert distance(trained_weights(worker.engine.module), before) == 0

    on_ranks(check)


def test_the_guard_is_on_by_default(model_folder):
    def check():
        worker = make_worker(model_folder)
        with pytest.warns(import_module("routed_experts.torch").ForeignRoutingWarning):
            output = worker.train_mini_batch(make_batch(SAMPLES, random_rows, num_mini_batch=1))
        assert reduce_metrics(output["metrics"])["routing/rejected_fraction"] > 0.5

    on_ranks(check)


def test_the_reference_the_critic_and_other_engines_are_left_alone(model_folder):
    free_logprobs, _ = expected(Run(), is_forced=False)

    def check():
        reference = make_worker(model_folder, forward_only=True)
        for rows_of in (None, random_rows):
            assert gap(reference, SAMPLES, make_batch(SAMPLES, rows_of), free_logprobs) < 1e-4
        # The critic's engine and VeOmni's inherit from this one, but need a GPU. So only their settings are made.
        for config, setting in [
            ("model_config", {"model_type": "value_model"}),
            ("engine_config", {"strategy": "veomni"}),
        ]:
            other = make_worker(model_folder)
            vars(getattr(other.engine, config)).update(setting)
            assert gap(other, SAMPLES, make_batch(SAMPLES, random_rows), free_logprobs) < 1e-4

    on_ranks(check)


def test_a_vision_model_is_forced_but_refused_under_ulysses(model_folder, tmp_path):
    """Its position ids have four rows, and verl replaces its `forward`."""
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    tiny_vision_model().save_pretrained(tmp_path)

    def check():
        worker, used = make_worker(tmp_path), []
        sys.modules["routed_experts.verl"].install(guard=False)
        experts = worker.engine.module.model.language_model.layers[-1].mlp.experts
        experts.register_forward_pre_hook(lambda _, args: used.append(args[1]))
        first, second = SAMPLES[:2]
        batch = make_batch([first, second], random_rows)
        positions = [torch.arange(len(tokens)).expand(4, -1).T for tokens in (first, second)]
        batch["position_ids"] = torch.nested.as_nested_tensor(positions, layout=torch.jagged).transpose(1, 2)
        worker.infer_batch(batch.clone())
        for tokens, rows in zip(
            (first, second), used[-1].view(-1, TOP_K).split([len(first), len(second)]), strict=True
        ):
            assert rows[:-1].tolist() == random_rows(tokens)[:, -1].tolist()
        with pytest.raises(rx.RoutingError, match="ulysses_sequence_parallel_size=1"):
            make_worker(tmp_path, **ULYSSES).infer_batch(batch)

    on_ranks(check)


@pytest.mark.gate
@pytest.mark.parametrize("method", ["forward_backward_batch", "forward_step", "_get_packed_pad_size"])
@pytest.mark.parametrize("replacement", [None, lambda self, other: None], ids=["absent", "other arguments"])
def test_a_verl_whose_methods_do_not_fit(method, replacement):
    def check():
        setattr(FSDPEngineWithLMHead, method, replacement)
        with pytest.raises(rx.RoutingError, match=f"{method}.*Use verl 0.9.1"):
            import_module("routed_experts.verl")

    on_ranks(check, 1)
