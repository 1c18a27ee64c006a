"""Every pass of the policy runs on the sampled routing, and no pass of the reference does. On any number of ranks."""

import gc
import json
from collections import Counter
from functools import partial

import pytest
import torch
from accelerate.utils import gather_object
from audit import Audit
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from setups import RANKS, ColocatedEngine, byte_tokenizer, make_trainer
from tiny import END, tiny_model
from transformers import TrainerCallback

import routed_experts as rx
import trl
from routed_experts.torch import ForeignRoutingWarning
from routed_experts.trl import install

OLDEST = trl.__version__ == "1.11.0"
LORA = {"target_modules": ["q_proj"], "init_lora_weights": False}
ROWS = 16 * RANKS  # two generated batches


def train(trainer, server, **options):
    install(trainer, guard=False)  # the routing is random
    audit = Audit(trainer, server.sampled)
    trainer.train(**options)
    return audit


def logged(trainer, name):
    return [log[name] for log in trainer.state.log_history if name in log]


def assert_forced(audit, trainer, *, rows=ROWS, passes=3):
    """Each row ran on its own routing, in the old logprobs' pass and in two passes for the loss."""
    uses = audit.uses()
    assert None not in uses
    assert list(uses.values()) == [passes] * rows
    assert set(logged(trainer, "clip_ratio/region_mean")) == {0}
    assert set(logged(trainer, "routing/forced_fraction")) == {1}


def test_the_audit_fails_a_trainer_without_replay(model_folder, server):
    trainer = make_trainer(model_folder, server, max_steps=4)
    audit = Audit(trainer, server.sampled)
    trainer.train()
    assert set(audit.uses()) == {None}


def test_tokens_are_clipped_if_only_the_loss_is_forced(model_folder, server):
    """So a clip ratio of 0 in the other tests means that a row kept its routing."""
    trainer = make_trainer(model_folder, server, max_steps=2)
    install(trainer, guard=False)
    score = trainer._get_per_token_logps_and_entropies

    def score_again_without_replay(*args, **kwargs):
        forced = score(*args, **kwargs)  # or the step would be refused
        return forced if torch.is_grad_enabled() else score.__wrapped__(*args, **kwargs)

    trainer._get_per_token_logps_and_entropies = score_again_without_replay
    trainer.train()
    assert max(logged(trainer, "clip_ratio/region_mean")) > 0.1


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
@pytest.mark.parametrize("use_vllm", [True, False], ids=["server", "generate"])
def test_old_logprobs_loss_and_recompute(model_folder, server, kind, use_vllm):
    options = {"beta": 0.1, "gradient_checkpointing": True}
    if not use_vllm:
        options["generation_kwargs"] = {"sequence_bias": [[[END], 4.0]]}  # so that lines end at different times
    trainer = make_trainer(model_folder, server, kind, use_vllm=use_vllm, **options)
    audit = train(trainer, server)
    assert_forced(audit, trainer)
    assert audit.recomputes_match()
    assert audit.reference_is_free()
    assert min(logged(trainer, "routing/router_mismatch")) > 0.5
    assert len({len(tokens) for tokens, _ in gather_object(server.sampled)}) > 3


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
@pytest.mark.parametrize("came_with_adapter", [False, True])
def test_the_reference_under_lora_keeps_its_own_routing(server, kind, came_with_adapter):
    if came_with_adapter:
        trainer = make_trainer(get_peft_model(tiny_model(), LoraConfig(**LORA)), server, kind, beta=0.1)
    else:
        trainer = make_trainer(tiny_model(), server, kind, {"peft_config": LoraConfig(**LORA)}, beta=0.1)
    audit = train(trainer, server)
    assert_forced(audit, trainer)
    assert audit.reference_is_free()


def test_a_reference_adapter_under_another_name_keeps_its_own_routing(server, monkeypatch):
    trainer = make_trainer(get_peft_model(tiny_model(), LoraConfig(**LORA)), server, beta=0.1)
    trainer.model.add_adapter("frozen", LoraConfig(**LORA))
    use_adapter = trl.trainer.grpo_trainer.use_adapter
    monkeypatch.setattr(trl.trainer.grpo_trainer, "use_adapter", lambda model, **_: use_adapter(model, "frozen"))
    audit = train(trainer, server)
    assert_forced(audit, trainer)
    assert audit.reference_is_free()


@pytest.mark.parametrize(("kind", "sleeps"), [("grpo", True), ("rloo", False)])
def test_a_colocated_engine(model_folder, server, kind, sleeps):
    options = {"vllm_mode": "colocate", "vllm_enable_sleep_mode": sleeps, "beta": 0.1}
    trainer = make_trainer(model_folder, server, kind, guard=False, **options)
    audit = Audit(trainer, server.sampled)
    trainer.train()
    assert_forced(audit, trainer)
    assert audit.reference_is_free()
    assert trainer.vllm_generation.llm.naps == 3 * sleeps
    assert trl.generation.vllm_generation.LLM is ColocatedEngine


def test_the_guard_is_on_by_default(model_folder, server):
    trainer = make_trainer(model_folder, server, max_steps=1)
    install(trainer)
    with pytest.warns(ForeignRoutingWarning):
        trainer.train()
    assert logged(trainer, "routing/rejected_fraction")[0] > 0.5
    assert logged(trainer, "routing/forced_fraction") == [1]


def test_a_sample_without_routing_among_others_keeps_the_routers_choice(model_folder, server):
    sample = server.sample
    server.sample = lambda *request: [
        one._replace(routing=one.routing * (number > 0)) for number, one in enumerate(sample(*request))
    ]
    trainer = make_trainer(model_folder, server, max_steps=4)
    assert train(trainer, server).uses()[None] == 3
    assert 0.5 < min(logged(trainer, "routing/forced_fraction")) < 1


def test_generate_under_lora_and_without_a_cache(server):
    options = {"use_vllm": False, "beta": 0.1, "generation_kwargs": {"use_cache": False}}
    trainer = make_trainer(tiny_model(), server, "grpo", {"peft_config": LoraConfig(**LORA)}, **options)
    audit = train(trainer, server)
    assert_forced(audit, trainer)
    assert audit.reference_is_free()


def test_masked_and_equal_completions(model_folder, server):
    trainer = make_trainer(model_folder, server, mask_truncated_completions=True)
    assert_forced(train(trainer, server), trainer)
    texts = Counter(tuple(tokens) for tokens, _ in gather_object(server.sampled))
    assert max(texts.values()) > 1
    assert any(tokens[-1] != END for tokens in texts)


def test_trls_defaults_of_bf16_and_one_use_of_a_batch(model_folder, server):
    options = {"num_iterations": 1, "gradient_accumulation_steps": 2, "max_steps": 2, "learning_rate": 1e-3}
    trainer = make_trainer(model_folder, server, bf16=True, epsilon=0.2, **options)
    # The oldest TRL computes old logprobs whenever a server sampled.
    assert_forced(train(trainer, server), trainer, passes=2 if OLDEST else 1)


@pytest.mark.skipif(OLDEST, reason="it takes this route for images only")
def test_the_generate_route(model_folder, server):
    trainer = make_trainer(model_folder, server, top_k=3)
    assert_forced(train(trainer, server), trainer)
    assert "/v1/completions" not in server.routes


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_evaluation_between_two_uses_of_a_batch(model_folder, server, kind):
    trainer = make_trainer(model_folder, server, kind, eval_strategy="steps", eval_steps=3, max_steps=4, beta=0.1)
    audit = train(trainer, server)
    evaluations = len(logged(trainer, "eval_loss"))
    assert Counter(audit.uses().values()) == {3: 8 * RANKS, 2: 8 * evaluations}
    assert None not in audit.uses()
    assert audit.reference_is_free()
    assert logged(trainer, "eval_routing/forced_fraction") == [1] * evaluations
    assert logged(trainer, "routing/forced_fraction") == [1] * 4


def test_metrics_are_summed_over_the_ranks(model_folder, server):
    trainer = make_trainer(model_folder, server, max_steps=2)
    last = train(trainer, server).of_kind("policy")[-1]
    differs = (last.rows(last.used) != last.rows(last.own)).any(-1)
    attended = last.mask.bool().numpy()
    counts = [(int(differs[attended].sum()), differs[attended][: -len(attended)].size)]  # last tokens have no row
    different, routers = map(sum, zip(*gather_object(counts), strict=True))
    assert logged(trainer, "routing/router_mismatch")[-1] == pytest.approx(different / routers)


def rollout_from(server):
    def rollout(prompts, trainer):
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        body = json.dumps(server.answer("/v1/completions", {"prompt": prompt_ids, "n": 1, "max_tokens": 6}))
        reply = rx.read(body)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [reply.completion_token_ids(choice).tolist() for choice in reply.choices],
            "logprobs": None,
            "samples": [reply.sample(choice) for choice in reply.choices],
        }

    return rollout


def test_a_rollout_func(model_folder, server):
    trainer = make_trainer(model_folder, server, "grpo", {"rollout_func": rollout_from(server)}, use_vllm=False)
    assert_forced(train(trainer, server), trainer)


def echo(text: str) -> str:
    """Repeats a text.

    Args:
        text: What to repeat.
    """
    return text


def tool_trainer(model, server, **options):
    chats = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in ["a", "bc", "d", "efg"]]})
    arguments = {"tools": [echo], "train_dataset": chats, "eval_dataset": None}
    return make_trainer(model, server, "grpo", arguments, max_steps=4, max_completion_length=250, **options)


TOKENIZER = byte_tokenizer()
CALL = TOKENIZER.encode('<tool_call>\n{"name": "echo", "arguments": {"text": "x"}}\n</tool_call><|im_end|>')
ANSWER, RAMBLE = [5, END], [9] * 250


@pytest.mark.skipif(OLDEST, reason="refused: it mixes up the server's replies after a tool call")
def test_a_tool_loop_through_the_server(model_folder, server):
    # Rank 0's rows end at once, call a tool once or twice, are cut, or have their last call dropped as too long.
    # The rows of any other rank end at once, so that it joins the later turns without a prompt.
    script = iter(
        [ANSWER, *[CALL] * 7, *[ANSWER] * 8 * (RANKS - 1), ANSWER, RAMBLE, *[CALL] * 5, ANSWER, RAMBLE, *[CALL] * 3]
    )
    server.write = lambda prompt: next(script)
    trainer = tool_trainer(model_folder, server)
    audit = train(trainer, server)
    assert_forced(audit, trainer, rows=8 * RANKS)
    assert len(gather_object(server.sampled)) == 8 * RANKS + 7 + 5


def test_a_tool_loop_through_a_colocated_engine(model_folder, server):
    script = iter([ANSWER, *[CALL] * 7, *[ANSWER] * 7])
    server.write = lambda prompt: next(script)
    trainer = tool_trainer(model_folder, server, vllm_mode="colocate", guard=False)
    assert_forced(train(trainer, server), trainer, rows=8 * RANKS)


def test_a_tool_loop_through_generate(server):
    model, opening = tiny_model(), TOKENIZER.encode("<|im_start|>assistant\n")

    def scripted(line, ids):
        """Odd lines call the tool in their first turn."""
        ids = ids.tolist()
        turns = [
            at + len(opening) for at in range(len(ids)) if ids[at] == opening[0] and ids[at:][: len(opening)] == opening
        ]
        text = CALL if line % 2 and len(turns) == 1 else ANSWER
        return [text[min(len(ids) - turns[-1], len(text) - 1)]]

    model.generate = partial(model.generate, prefix_allowed_tokens_fn=scripted)
    trainer = tool_trainer(model, server, use_vllm=False)
    assert_forced(train(trainer, server), trainer, rows=8 * RANKS)
    assert logged(trainer, "tools/call_frequency") == [0.5]


def test_a_second_install_only_sets_the_guard(model_folder, server):
    trainer = make_trainer(model_folder, server)
    install(trainer)
    assert_forced(train(trainer, server), trainer)


def test_resuming_in_the_middle_of_a_batch(model_folder, server, shared_folder):
    options = {"output_dir": shared_folder / "checkpoints", "save_strategy": "steps", "save_steps": 3}
    train(make_trainer(model_folder, server, max_steps=3, **options), server)
    audit = train(make_trainer(model_folder, server, max_steps=6, **options), server, resume_from_checkpoint=True)
    assert sum(one.with_grad for one in audit.of_kind("policy")) == 3
    assert None not in audit.uses()


def test_no_sample_outlives_its_steps(model_folder, server):
    def count_samples():
        gc.collect()
        return sum(type(item) is rx.Sample for item in gc.get_objects())

    class Counting(TrainerCallback):
        def on_log(self, args, state, control, **_):
            alive[state.global_step] = count_samples() - before

    alive, before = {}, count_samples()
    options = {"logging_steps": 2, "max_steps": 4, "eval_strategy": "steps", "eval_steps": 2}
    trainer = make_trainer(model_folder, server, "grpo", {"callbacks": [Counting()]}, **options)
    install(trainer, guard=False)
    trainer.train()
    assert alive == {2: 8, 4: 0}
