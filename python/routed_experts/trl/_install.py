"""The two ways to add replay: to a trainer's class, or to a trainer that is already built."""

from functools import wraps
from typing import Any, TypeVar, cast

from ._callback import ReplayCallback
from ._checks import check_class, check_trainer
from ._vllm import colocated_engine_returns_routing

Trainer = TypeVar("Trainer")


def with_replay(trainer_class: type[Trainer], *, guard: bool = True) -> type[Trainer]:
    """Returns a subclass of a TRL trainer that replays the routing that each completion was sampled with.

    Every pass of the policy over a completion is forced, and the reference model keeps its own routing. The
    `routing/` metrics appear in the trainer's logs. A colocated vLLM is started with routing turned on.

    Args:
        trainer_class: `GRPOTrainer`, `RLOOTrainer`, or a subclass of either.
        guard: Whether a router may reject rows that seem to be another token's, as in `RouterReplay`.

    Raises:
        RoutingError: Routing would not arrive, or would be ignored. The constructor raises for settings. `train()`
            raises, before its first optimizer step, for a model without routers or a server that sends no routing.

    Example:
        >>> GRPOTrainer = with_replay(trl.GRPOTrainer)
        >>> GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=dataset).train()
    """
    check_class(trainer_class)

    @wraps(trainer_class.__init__)
    def build_with_replay(self: Any, *args: Any, **kwargs: Any) -> None:
        with colocated_engine_returns_routing():
            super(subclass, self).__init__(*args, **kwargs)
        _add_callback(self, guard, has_colocated_routing=True)

    members = {"__init__": build_with_replay, "__doc__": trainer_class.__doc__}
    subclass: Any = type(trainer_class.__name__, (trainer_class,), members)
    return cast(type[Trainer], subclass)


def install(trainer: Any, *, guard: bool = True) -> None:
    """Does what `with_replay` does, for a trainer that is already built. Call it on every rank, before `train()`.

    It comes too late for a colocated vLLM, which the trainer's constructor starts. A second call only sets `guard`.

    Raises:
        RoutingError: As for `with_replay`.
    """
    check_class(type(trainer))
    _add_callback(trainer, guard, has_colocated_routing=False)


def _add_callback(trainer: Any, guard: bool, *, has_colocated_routing: bool) -> None:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ReplayCallback):
            callback.guard = guard
            return
    check_trainer(trainer, has_colocated_routing=has_colocated_routing)
    trainer.add_callback(ReplayCallback(trainer, guard))
