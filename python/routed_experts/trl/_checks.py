"""Refuses the set-ups in which routing would not arrive, or would be ignored."""

import inspect
from collections.abc import Iterator
from typing import Any

from accelerate.utils import is_peft_model  # type: ignore[import-not-found]

from .. import RoutingError

NO_IMAGES = "replay in TRL takes text only: remove the images from the prompts and from the tools' results"

# TRL has no public hook for generating, for scoring or for its averaged metrics.
_NEEDED = (
    "_generate",
    "_generate_single_turn",
    "_generate_and_score_completions",
    "_get_per_token_logps_and_entropies",
    "_buffered_inputs",
    "_metrics",
    "_step",
)


def check_trainer(trainer: Any) -> None:
    """Raises a `RoutingError` that says what to change, unless replay works with this trainer."""
    # Imported late, because TRL looks for vLLM as it loads.
    from trl import GRPOTrainer, RLOOTrainer  # type: ignore[import-not-found]

    if not isinstance(trainer, GRPOTrainer | RLOOTrainer):
        raise RoutingError(f"install takes a GRPOTrainer or an RLOOTrainer of TRL, not {type(trainer).__name__}")
    for name in _NEEDED:
        if not hasattr(trainer, name):
            raise RoutingError(f"this trainer has no {name}, which replay needs: use a TRL from 1.11 to 1.20")
    problems = [*_model_problems(trainer), *(_generation_problems(trainer) if generates_itself(trainer) else ())]
    if problems:
        raise RoutingError("; ".join(problems))


def generates_itself(trainer: Any) -> bool:
    """Whether TRL makes any completion. After a tool call it does, even if `rollout_func` made the first turn."""
    return getattr(trainer, "rollout_func", None) is None or bool(getattr(trainer, "tools", None))


def _model_problems(trainer: Any) -> Iterator[str]:
    accelerator, model = trainer.accelerator, trainer.model
    if trainer.args.use_liger_kernel:
        yield "Liger's kernels can bypass the routers: set use_liger_kernel=False"
    splits_model = getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or splits_model or trainer.args.n_gpu > 1:
        yield (
            "replay in TRL does not support DeepSpeed, FSDP, DataParallel, or tensor or context parallelism: "
            "run one process on each device, with DDP"
        )
    if is_peft_model(model):
        if not hasattr(model, "has_active_enabled_adapter"):
            yield "this peft does not say when the model acts as the reference: upgrade peft"
        if model.active_peft_config.is_prompt_learning:
            yield "prompt learning adds virtual tokens, which have no routing: use LoRA"
    if {"image", "images"} & set(getattr(trainer.train_dataset, "column_names", None) or ()):
        yield NO_IMAGES


def _generation_problems(trainer: Any) -> Iterator[str]:
    if not trainer.use_vllm:
        for option in ("use_transformers_continuous_batching", "use_transformers_paged"):
            if getattr(trainer.args, option, False):
                yield f"continuous batching does not say which tokens a router saw: set {option}=False"
                return
    elif trainer.vllm_mode != "server":
        yield (
            "TRL starts a colocated vLLM that returns no routing: "
            'set vllm_mode="server", and start the server with --enable-return-routed-experts'
        )
    elif (
        getattr(trainer, "tools", None)
        and "num_generations" not in inspect.signature(type(trainer)._generate_single_turn).parameters
    ):
        yield "after a tool call, this TRL gives a row the server's reply to another row: upgrade TRL"
