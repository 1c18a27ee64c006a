"""A tiny model, a server with random routing, and trainers over the two."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, Qwen3MoeConfig, Qwen3MoeForCausalLM
from vllm_on_cpu import Completion, Server

import trl

LAYERS, EXPERTS, TOP_K = 2, 8, 2
RANKS = int(os.environ.get("WORLD_SIZE", 1))
END, PAD = 256, 257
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


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    # Large weights, so that other experts give clearly other logprobs.
    config = Qwen3MoeConfig(vocab_size=259, eos_token_id=END, initializer_range=0.3, **sizes, **experts)
    return Qwen3MoeForCausalLM(config)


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
            content = [{"token_id": token, "logprob": -1.0, "top_logprobs": []} for token in completion.token_ids]
            candidates = [[token, 1, 2] for token in completion.token_ids]
            choices.append(
                self.choice(index, completion) | {"logprobs": {"content": content}, "sampling_mask": candidates}
            )
        return {"request_id": request["request_id"], "prompt_token_ids": None, "choices": choices}


def random_reward(completions, **_):
    return torch.rand(len(completions)).tolist()


def make_trainer(model, server, kind="grpo", trainer_options=None, **options):
    """A generated batch is 8 rows a rank, in 2 chunks, and serves 4 steps. Any change in a logprob is clipped."""
    trainer_class, config_class = TRAINERS[kind]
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
        reward_funcs=random_reward,
        args=config_class(**{"output_dir": tempfile.gettempdir()} | defaults | options),
        **arguments | (trainer_options or {}),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
