"""Carries each completion's sample through the trainer, and forces the policy's passes over it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import cycle, islice
from typing import Any

import torch
from accelerate.utils import is_peft_model  # type: ignore[import-not-found]
from transformers import TrainerCallback  # type: ignore[import-not-found]

from .. import RoutingError, Sample
from ..torch import RouterReplay
from ._checks import NO_IMAGES, check_trainer, generates_itself
from ._rollout import Rollout, Tokens, join_rows
from ._sources import samples_of_rollout, watch_policy, watch_server

# The samples are one more column of TRL's batch. So TRL itself shuffles and splits them along with their rows.
_COLUMN = "routed_experts_samples"

Method = Callable[..., Any]


def install(trainer: Any) -> RouterReplay:
    """Makes a TRL trainer replay the routing that each completion was sampled with. Call it on every rank.

    Every pass of the policy over a completion is forced, and the reference model keeps its own routing. The
    `routing/` metrics appear in the trainer's logs. A second call changes nothing.

    Args:
        trainer: A `GRPOTrainer` or an `RLOOTrainer`, before `train()`.

    Returns:
        The replay that is attached to the policy.

    Raises:
        RoutingError: Routing would not arrive, or would be ignored. What only a first batch can show, such as a
            server that sends no routing, is raised by `train()` before its first optimizer step.

    Example:
        >>> trainer = GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=dataset)
        >>> install(trainer)
        >>> trainer.train()
    """
    check_trainer(trainer)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ReplayCallback):
            return callback.replay
    callback = ReplayCallback(trainer, RouterReplay(trainer.model))
    trainer.add_callback(callback)
    return callback.replay


class ReplayCallback(TrainerCallback):  # type: ignore[misc]
    """Wraps the methods of one trainer. As a callback, it logs the metrics and drops the samples that are used up."""

    def __init__(self, trainer: Any, replay: RouterReplay) -> None:
        self.replay, self._trainer = replay, trainer
        self._has_adapters: bool = is_peft_model(trainer.model)
        self._rollout: Rollout | None = None  # while a batch is generated
        self._unscored: list[Sample] = []  # from then until its old logprobs are computed
        self._wrap("_generate_and_score_completions", self._add_column)
        self._wrap("_generate", self._collect_samples)
        self._wrap("_get_per_token_logps_and_entropies", self._force_old_logprobs)
        self._wrap("compute_loss", self._force_loss)
        if generates_itself(trainer):
            self._wrap("_generate_single_turn", self._watch_turn)
        if getattr(trainer, "rollout_func", None) is not None:
            self._wrap("rollout_func", self._watch_rollout_func)

    def _wrap(self, name: str, wrapper: Method) -> None:
        original = getattr(self._trainer, name)
        setattr(self._trainer, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    def _add_column(self, generate_and_score: Method, *args: Any, **kwargs: Any) -> Any:
        try:
            return {**generate_and_score(*args, **kwargs), _COLUMN: self._unscored}
        finally:
            self._rollout, self._unscored = None, []

    def _collect_samples(self, generate: Method, *args: Any, **kwargs: Any) -> Any:
        self._rollout = rollout = Rollout()
        prompts, completions, *_ = output = generate(*args, **kwargs)
        self._rollout, self._unscored = None, rollout.take(join_rows(prompts, completions))
        return output

    def _watch_turn(self, generate_turn: Method, prompt_ids: list[Tokens], *args: Any, **kwargs: Any) -> Any:
        if self._rollout is None:
            return generate_turn(prompt_ids, *args, **kwargs)
        watch = watch_server if self._trainer.use_vllm else watch_policy
        with watch(self._trainer, self.replay) as get_samples:
            output = generate_turn(prompt_ids, *args, **kwargs)
        completions = output[0] if isinstance(output, tuple) else output  # RLOO returns nothing else
        self._rollout.add_turn(get_samples(prompt_ids, completions))
        return output

    def _watch_rollout_func(self, rollout_func: Method, *args: Any, **kwargs: Any) -> Any:
        # Whatever the function generates along the way, only the samples that it returns count.
        rollout, self._rollout = self._rollout, None
        output = rollout_func(*args, **kwargs)
        if rollout is not None:
            rollout.add_turn(samples_of_rollout(output))
        self._rollout = rollout
        return output

    def _force_old_logprobs(self, score: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._unscored or model is self._trainer.ref_model:
            return score(model, *args, **kwargs)
        with self._forcing(model, self._unscored):
            return score(model, *args, **kwargs)

    def _force_loss(self, compute_loss: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _COLUMN not in inputs:
            raise RoutingError("this batch has no routing: call install(trainer) before the trainer generates")
        with self._forcing(model, inputs[_COLUMN]) as chunks:
            loss = compute_loss(model, inputs, *args, **kwargs)
        if not chunks:
            raise RoutingError("routing would be ignored: compute_loss must call the model that it is given")
        return loss

    @contextmanager
    def _forcing(self, model: Any, samples: list[Sample]) -> Iterator[list[int]]:
        """Forces each call of the policy, which takes the next chunk of `samples`. Yields the chunks' sizes."""
        upcoming, chunks = cycle(samples), []

        def enter(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if "pixel_values" in kwargs:
                raise RoutingError(NO_IMAGES)
            if not self._acts_as_reference():
                chunks.append(len(args[0] if args else kwargs["input_ids"]))
                call.enter_context(self.replay.force(list(islice(upcoming, chunks[-1]))))

        with (
            ExitStack() as call,
            model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            model.register_forward_hook(lambda *_: call.close()),
        ):
            yield chunks

    def _acts_as_reference(self) -> bool:
        """Under PEFT, TRL's reference is the policy with its adapters off, or with a frozen copy of them, "ref"."""
        policy = self._trainer.model
        return self._has_adapters and (not policy.has_active_enabled_adapter or policy.active_adapter == "ref")

    def on_step_end(self, *_: object, **__: object) -> None:
        self._log_metrics("train")
        trainer = self._trainer
        if trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations) == 0:
            for micro_batch in trainer._buffered_inputs or ():
                micro_batch.pop(_COLUMN, None)

    def on_prediction_step(self, *_: object, **__: object) -> None:
        self._log_metrics("eval")

    def _log_metrics(self, mode: str) -> None:
        group = torch.distributed.group.WORLD if self._trainer.accelerator.num_processes > 1 else None
        for name, value in self.replay.metrics(group=group).items():
            self._trainer._metrics[mode][name].append(value)
