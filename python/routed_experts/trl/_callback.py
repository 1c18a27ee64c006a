"""Carries each completion's sample through the trainer, and forces the policy's passes over it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import cycle, islice
from typing import Any

import torch
from accelerate.utils import gather_object, is_peft_model  # type: ignore[import-untyped]
from transformers import TrainerCallback

from .. import MissingRoutingError, RoutingError, Sample
from ..torch import RouterReplay
from ._checks import generates_itself
from ._generate import watch_policy
from ._rollout import Rollout, Tokens, has_routing, join_rows, samples_of_rollout
from ._vllm import watch_colocated, watch_server

# The samples are one more column of TRL's batch. So TRL itself shuffles and splits them along with their rows.
_COLUMN = "routed_experts_samples"
_OLD_LOGPROBS = ("old_per_token_logps", "old_logps")  # their columns in GRPO and in RLOO

Method = Callable[..., Any]


class ReplayCallback(TrainerCallback):
    """Wraps the methods of one trainer. As a callback, it logs the metrics and drops the samples that are used up."""

    _replay: RouterReplay  # from the first batch on

    def __init__(self, trainer: Any, guard: bool) -> None:
        self.guard, self._trainer = guard, trainer
        self._uses_peft: bool = is_peft_model(trainer.model)
        self._policy_adapters: list[str] | None = None
        self._rollout: Rollout | None = None  # while a batch is generated
        self._unscored: list[Sample] = []  # from then until its old logprobs are computed
        self._old_rows_forced = 0
        self._wrap("_generate_and_score_completions", self._make_batch)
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

    def _make_batch(self, generate_and_score: Method, *args: Any, **kwargs: Any) -> Any:
        # Only now is the model sharded, loaded and on its device. Later batches join the first one's hooks.
        self._replay = RouterReplay(self._trainer.model_wrapped, guard=self.guard)
        self._policy_adapters, self._old_rows_forced = self._active_adapters(), 0
        try:
            batch = generate_and_score(*args, **kwargs)
            if self._old_rows_forced < len(self._unscored) and any(batch.get(key) is not None for key in _OLD_LOGPROBS):
                raise RoutingError(
                    "the old logprobs were computed without replay, so the loss would compare unlike passes: "
                    "compute them with _get_per_token_logps_and_entropies, as TRL 1.11 to 1.20 do"
                )
            return {**batch, _COLUMN: self._unscored}
        finally:
            self._rollout, self._unscored = None, []

    def _collect_samples(self, generate: Method, *args: Any, **kwargs: Any) -> Any:
        self._rollout = rollout = Rollout()
        prompts, completions, *_ = output = generate(*args, **kwargs)
        self._rollout, self._unscored = None, rollout.take(join_rows(prompts, completions))
        if not any(gather_object([any(map(has_routing, self._unscored))])):
            raise MissingRoutingError(
                "the whole batch has no routing: start the server with --enable-return-routed-experts. "
                "If it sent only zeros, its MoE kernel captures nothing: choose another backend"
            )
        return output

    def _watch_turn(self, generate_turn: Method, prompt_ids: list[Tokens], *args: Any, **kwargs: Any) -> Any:
        if self._rollout is None:
            return generate_turn(prompt_ids, *args, **kwargs)
        watch_vllm = watch_server if self._trainer.vllm_mode == "server" else watch_colocated
        watch = watch_vllm if self._trainer.use_vllm else watch_policy
        with watch(self._trainer, self._replay) as get_samples:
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
        with self._forcing(model, self._unscored) as chunks:
            scores = score(model, *args, **kwargs)
        self._old_rows_forced += sum(chunks)
        return scores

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
            # Under PEFT, TRL's reference is the same model, with its adapters off or with a frozen copy of them.
            if self._active_adapters() == self._policy_adapters:
                chunks.append(len(args[0] if args else kwargs["input_ids"]))
                call.enter_context(self._replay.force(list(islice(upcoming, chunks[-1])), on_missing="fill"))

        with (
            ExitStack() as call,
            model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            model.register_forward_hook(lambda *_: call.close()),
        ):
            yield chunks

    def _active_adapters(self) -> list[str] | None:
        model = self._trainer.model
        return list(model.active_adapters) if self._uses_peft and model.has_active_enabled_adapter else None

    def on_step_end(self, *_: object, **__: object) -> None:
        self._log_metrics("train")
        trainer = self._trainer
        # TRL keeps a used-up batch until it has generated the next, which would hold two batches' routing at once.
        if trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations) == 0:
            for micro_batch in trainer._buffered_inputs or ():
                micro_batch.pop(_COLUMN, None)

    def on_prediction_step(self, *_: object, **__: object) -> None:
        self._log_metrics("eval")

    def _log_metrics(self, mode: str) -> None:
        group = torch.distributed.group.WORLD if self._trainer.accelerator.num_processes > 1 else None
        for name, value in self._replay.metrics(group=group).items():
            self._trainer._metrics[mode][name].append(value)
