"""Wraps one method of verl's FSDP engine, after checking that the engine is the one that replay was written for."""

import inspect
from functools import wraps
from importlib import import_module
from typing import Any

from .. import RoutingError
from ._engine import is_policy, run_with_replay

_ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
_METHODS = {
    "forward_backward_batch": ["self", "data", "loss_function", "forward_only"],
    "forward_step": ["self", "micro_batch", "loss_function", "forward_only"],
    "_get_packed_pad_size": ["self", "packed_length"],
}


def install(*, guard: bool = True) -> None:
    """Makes verl's FSDP and FSDP2 engines replay the rollout's routing in every pass of the policy, in this process.

    Importing `routed_experts.verl` calls this. Call it again to change the option. The reference, the critic and
    verl's other engines are left alone.

    Args:
        guard: Whether a router may reject rows that seem to be another token's, as in `RouterReplay`.

    Raises:
        RoutingError: This version of verl does not have the methods that replay wraps.
    """
    engine_class = _checked_engine_class()
    installed = engine_class.forward_backward_batch
    original = getattr(installed, "without_replay", installed)

    @wraps(original)
    def forward_backward_batch(self: Any, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        def run() -> Any:
            return original(self, data, loss_function, forward_only)

        return run_with_replay(self, data, run, guard=guard) if is_policy(self) else run()

    vars(forward_backward_batch)["without_replay"] = original
    engine_class.forward_backward_batch = forward_backward_batch


def _checked_engine_class() -> Any:
    version = import_module("verl").__version__
    try:
        engine_class = import_module(_ENGINE_MODULE).FSDPEngineWithLMHead
    except (ImportError, AttributeError) as error:
        raise RoutingError(f"cannot import the FSDP engine of verl {version}: {error}. Use verl 0.9.1") from error
    for name, arguments in _METHODS.items():
        method = getattr(engine_class, name, None)
        if method is None or list(inspect.signature(method).parameters) != arguments:
            raise RoutingError(
                f"replay needs {engine_class.__name__}.{name}({', '.join(arguments)}), which verl {version} does not "
                "have. Use verl 0.9.1, or a newer routed-experts"
            )
    return engine_class
