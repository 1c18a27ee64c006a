"""Refuses the set-ups in which routing would not arrive, or would be ignored."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from accelerate.utils import is_peft_model  # type: ignore[import-untyped]
from packaging.version import Version

from .. import RoutingError

# TRL has no public hook for generating, for scoring or for its averaged metrics.
_PRIVATE_NAMES = (
    "_generate",
    "_generate_single_turn",
    "_generate_and_score_completions",
    "_get_per_token_logps_and_entropies",
    "_buffered_inputs",
    "_metrics",
    "_step",
)


def check_class(given: object) -> None:
    """Raises a `RoutingError` unless it is the class of a GRPO or RLOO trainer."""
    if not isinstance(given, type):
        raise RoutingError("with_replay takes a trainer's class. For a trainer that is built, call install(trainer)")
    if any(base.__name__ == "AsyncGRPOTrainer" for base in given.__mro__):
        raise RoutingError(
            "AsyncGRPOTrainer drops routing in the process that generates, and merges the equal prefixes of samples "
            "that were routed differently: use GRPOTrainer"
        )
    trl = import_module("trl")  # only now, because TRL looks for vLLM as it loads
    if not issubclass(given, (trl.GRPOTrainer, trl.RLOOTrainer)):
        raise RoutingError(f"replay takes a GRPOTrainer or an RLOOTrainer of TRL, not {given.__name__}")


def check_trainer(trainer: Any, *, has_colocated_routing: bool) -> None:
    """Raises a `RoutingError` that says what to change, unless replay works with this trainer's settings."""
    for name in _PRIVATE_NAMES:
        if not hasattr(trainer, name):
            raise RoutingError(f"this trainer has no {name}, which replay needs: use a TRL from 1.11 to 1.20")
    problems = list(_model_problems(trainer))
    if generates_itself(trainer):
        problems += _generation_problems(trainer, has_colocated_routing)
    if problems:
        raise RoutingError("; ".join(problems))


def generates_itself(trainer: Any) -> bool:
    """Whether TRL makes any completion. After a tool call it does, even if `rollout_func` made the first turn."""
    return getattr(trainer, "rollout_func", None) is None or bool(getattr(trainer, "tools", None))


def _model_problems(trainer: Any) -> Iterator[str]:
    trl, model = import_module("trl"), trainer.model
    has_liger_loss = isinstance(trainer, trl.GRPOTrainer) and Version(trl.__version__) < Version("1.15")
    if trainer.args.use_liger_kernel and has_liger_loss:
        yield "before TRL 1.15, Liger's loss bypasses replay: upgrade TRL, or set use_liger_kernel=False"
    if getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1 or trainer.args.n_gpu > 1:
        yield (
            "replay in TRL does not support DataParallel, or tensor or context parallelism: "
            "run one process on each device, with DDP, FSDP or DeepSpeed"
        )
    if is_peft_model(model):
        if not hasattr(model, "has_active_enabled_adapter"):
            yield "this peft does not say when the model acts as the reference: upgrade peft"
        if model.active_peft_config.is_prompt_learning:
            yield "prompt learning adds virtual tokens, which have no routing: use LoRA"


def _generation_problems(trainer: Any, has_colocated_routing: bool) -> Iterator[str]:
    if not trainer.use_vllm:
        for option in ("use_transformers_continuous_batching", "use_transformers_paged"):
            if getattr(trainer.args, option, False):
                yield f"continuous batching does not say which tokens a router saw: set {option}=False"
                return
    elif trainer.vllm_mode == "colocate":
        if not has_colocated_routing:
            yield (
                "the colocated vLLM has already started, and returns no routing: build the trainer from "
                'routed_experts.trl.with_replay(its class), or set vllm_mode="server"'
            )
    elif (
        getattr(trainer, "tools", None)
        and "num_generations" not in inspect.signature(type(trainer)._generate_single_turn).parameters
    ):
        yield "after a tool call, this TRL gives a row the server's reply to another row: upgrade TRL"
