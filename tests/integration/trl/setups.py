"""A tiny model, a server and a colocated engine with random routing, and trainers over them."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from datasets import Dataset
from mock_vllm import Completion, Server
from tiny import END, EXPERTS, LAYERS, PAD, TOP_K, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback

import trl
from routed_experts.trl import with_replay

RANKS = int(os.environ.get("WORLD_SIZE", 1))
TRAINERS = {"grpo": (trl.GRPOTrainer, trl.GRPOConfig), "rloo": (trl.RLOOTrainer, trl.RLOOConfig)}


def byte_tokenizer():
    bytes_only = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytes_only.pre_tokenizer, bytes_only.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    bytes_only.add_special_tokens(["<|im_end|>", "<|endoftext|>", "<|im_start|>"])
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(
        tokenizer_object=bytes_only, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=template
    )


class RandomServer(Server):
    """Gives every completion routing of its own, and few enough words that many completions are equal."""

    def __init__(self):
        super().__init__(tiny_model())
        self.rng = np.random.default_rng(int(os.environ.get("RANK", 0)))
        self.sampled, self.routes = [], set()

    def write(self, prompt):
        # One is too long to end, and one holds the padding id as a real token.
        return [[5, END], [5, END], [5, PAD, 7, END], [9] * 99][self.rng.integers(4)]

    def sample(self, prompts, max_tokens):
        completions = []
        for prompt in prompts:
            new = self.write(prompt)[:max_tokens]
            routing = self.rng.random((len(prompt) + len(new) - 1, LAYERS, EXPERTS)).argsort()[..., :TOP_K]
            self.sampled.append((prompt + new, routing))
            completions.append(Completion(new, [-5.0] * len(new), routing.astype(np.uint8)))
        return completions

    def answer(self, route, request):
        self.routes.add(route)
        if route != "/inference/v1/generate":
            return super().answer(route, request)
        prompt, options, choices = request["token_ids"], request["sampling_params"], []
        for index, completion in enumerate(self.sample([prompt] * options["n"], options["max_tokens"])):
            # Older releases of vLLM and TRL name the token as text.
            names = [{"token_id": token, "token": f"token_id:{token}"} for token in completion.token_ids]
            content = [name | {"logprob": -1.0, "top_logprobs": []} for name in names]
            candidates = [[token, 1, 2] for token in completion.token_ids]
            choices.append(
                self.choice(index, completion) | {"logprobs": {"content": content}, "sampling_mask": candidates}
            )
        return {"request_id": request["request_id"], "prompt_token_ids": None, "choices": choices}


class ColocatedEngine:
    """Stands for `vllm.LLM`, and samples as the running server does. As in vLLM, routing needs the option."""

    def __init__(self, enable_return_routed_experts=False, **_):
        self.returns_routing, self.is_asleep, self.naps = enable_return_routed_experts, False, 0
        runner = SimpleNamespace(model=SimpleNamespace(load_weights=lambda _: None))
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        self.llm_engine = SimpleNamespace(model_executor=executor, model_config=SimpleNamespace(max_model_len=1000))

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        self.is_asleep, self.naps = True, self.naps + 1

    def wake_up(self, tags):
        self.is_asleep = False

    def generate(self, requests, sampling_params, use_tqdm):
        assert not self.is_asleep
        prompts = [request["prompt_token_ids"] for request in requests]
        return list(map(self._output, prompts, Server.current.sample(prompts, sampling_params.max_tokens)))

    def _output(self, prompt, completion):
        choice = SimpleNamespace(
            index=0,
            token_ids=completion.token_ids,
            logprobs=[{token: SimpleNamespace(rank=1, logprob=-5.0)} for token in completion.token_ids],
            routed_experts=completion.routing if self.returns_routing else None,
            finish_reason="stop",
        )
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[choice], finished=True)


vars(trl.generation.vllm_generation).update(LLM=ColocatedEngine, SamplingParams=SimpleNamespace)


def random_reward(completions, **_):
    return torch.rand(len(completions)).tolist()


def make_trainer(model, server, kind="grpo", trainer_options=None, *, guard=None, **options):
    """A generated batch is 8 rows a rank, in 2 chunks, and serves 4 steps. Any change in a logprob is clipped.

    Given `guard`, the trainer's class comes from `with_replay`.
    """
    trainer_class, config_class = TRAINERS[kind]
    if guard is not None:
        trainer_class = with_replay(trainer_class, guard=guard)
    defaults = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": server.url,
        "max_steps": 8,
        "learning_rate": 0.0,
        "epsilon": 1e-3,
        "beta": 0.0,
        "num_iterations": 2,
        "steps_per_generation": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "max_completion_length": 6,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    prompts = Dataset.from_dict({"prompt": ["a", "bcd", "ef", "ghijk", "lm", "n", "opq", "rs"]})
    arguments = {"train_dataset": prompts, "eval_dataset": prompts.take(2), "processing_class": byte_tokenizer()}
    trainer = trainer_class(
        str(model) if isinstance(model, Path) else model,
        args=config_class(**{"output_dir": tempfile.gettempdir()} | defaults | options),
        **{"reward_funcs": random_reward} | arguments | (trainer_options or {}),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
