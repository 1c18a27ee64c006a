"""verl's own `TrainingWorker`, and batches as its trainer makes them."""

import numpy as np
import torch
from tiny import END
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig, TrainingWorkerConfig
from verl.workers.engine_workers import TrainingWorker

SAMPLES = [np.random.default_rng(seed).integers(0, END, 7 + 3 * seed % 7).tolist() for seed in range(8)]
PROMPT_LENGTH = 3
DUMMY = [END] * 9


def make_worker(folder, *, learning_rate=0.5, model=None, **engine):
    """Only `external_lib` turns replay on. `model` and `engine` change verl's settings."""
    model = {"path": str(folder), "external_lib": "routed_experts.verl", "use_remove_padding": True} | (model or {})
    attention = {"attn_implementation": "packed" if model["use_remove_padding"] else "sdpa"}
    engine = {
        "strategy": "fsdp2",
        "mixed_precision": {"param_dtype": "fp32"},
        "use_torch_compile": False,
        "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": 2,
        "infer_micro_batch_size_per_gpu": 2,
        "max_token_len_per_gpu": 24,
        "infer_max_token_len_per_gpu": 40,
    } | engine
    torch.manual_seed(0)
    config = TrainingWorkerConfig(
        model_type="language_model",
        model_config=HFModelConfig(override_config=attention, **model),
        engine_config=FSDPEngineConfig(**engine),
        optimizer_config=FSDPOptimizerConfig(
            optimizer="SGD", lr=learning_rate, weight_decay=0.0, clip_grad=1e9, total_training_steps=10
        ),
        checkpoint_config=CheckpointConfig(),
    )
    worker = TrainingWorker(config)
    worker.reset()
    worker.set_loss_fn(negative_logprobs)
    return worker


def negative_logprobs(model_output, data, dp_group=None):
    """The mean over the whole batch's trained tokens."""
    pairs = zip(model_output["log_probs"].unbind(), data["loss_mask"].unbind(), strict=True)
    total = sum((logprobs[PROMPT_LENGTH - 1 : -1] * mask).sum() for logprobs, mask in pairs)
    return -total * data["dp_size"] / max(data["batch_num_tokens"], 1), {}


def make_batch(samples, rows_of, **settings):
    """`AgentLoopOutput` pads the server's rows with zeros. A dummy, like verl's, has only zeros and trains nothing."""
    columns = {"input_ids": [], "position_ids": [], "loss_mask": [], "routed_experts": []}
    for tokens in samples:
        is_real = int(tokens != DUMMY)
        output = AgentLoopOutput(
            prompt_ids=tokens[:PROMPT_LENGTH],
            response_ids=tokens[PROMPT_LENGTH:],
            response_mask=[is_real] * (len(tokens) - PROMPT_LENGTH),
            routed_experts=rows_of and rows_of(tokens) * is_real,
            metrics=AgentLoopMetrics(),
        ).as_dict()
        values = (
            torch.tensor(tokens),
            torch.arange(len(tokens)),
            output["response_mask"],
            output.get("routed_experts"),
        )
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    jagged = {
        name: torch.nested.as_nested_tensor(column, layout=torch.jagged)
        for name, column in columns.items()
        if column[0] is not None
    }
    return tensordict_utils.get_tensordict(jagged, {"temperature": 1.0, "compute_loss": False} | settings)
