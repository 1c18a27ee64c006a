"""The settings of Megatron under which a router would not use the experts that it is given."""

from collections.abc import Iterator
from typing import Any

from .._replay.attachment import UnsupportedModelError

_GRAPHS_WITH_ROUTERS = {"full", "full_iteration", "moe", "moe_router"}


def refuse_bypass(config: Any, decoder: Any) -> None:
    for name, reason in _bypasses(config, decoder):
        raise UnsupportedModelError(
            f"cannot replay routing with {name}={getattr(config, name)!r}: {reason}", field=name
        )


def _bypasses(config: Any, decoder: Any) -> Iterator[tuple[str, str]]:
    def setting(name: str, default: Any = None) -> Any:
        """Each release of Megatron has other settings."""
        return getattr(config, name, default)

    if setting("moe_router_fusion"):
        yield "moe_router_fusion", "the fused router never asks for replay. Turn it off"
    if _names(setting("moe_router_load_balancing_type")) & {"sinkhorn", "quantile_balancing"}:
        yield "moe_router_load_balancing_type", "that router never asks for replay. Use an auxiliary loss, or 'none'"
    for capacity in ("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"):
        if setting(capacity) is not None:
            yield capacity, "tokens above the capacity lose the experts that they were given. Set it to None"
    if setting("mlp_chunks_for_training", 1) > 1:
        yield "mlp_chunks_for_training", "a router does not say which chunk it is routing. Set it to 1"
    if setting("overlap_moe_expert_parallel_comm"):
        yield "overlap_moe_expert_parallel_comm", "build_schedule_plan runs the layers after the block. Turn it off"
    if (graphs := setting("cuda_graph_impl", "none")) != "none":
        scope = "cuda_graph_modules" if hasattr(config, "cuda_graph_modules") else "cuda_graph_scope"
        covered = _names(setting(scope)) or {"full"}
        if (covered | {graphs}) & _GRAPHS_WITH_ROUTERS:
            yield "cuda_graph_impl", f"a CUDA graph skips replay's Python code. Keep the router out of {scope}"
    boundary = getattr(decoder, "boundary_layout", None)
    if boundary and config.context_parallel_size > 1 and setting("linear_cp_layout") != boundary:
        yield "linear_cp_layout", f"the routers' tokens are cut in another way than the model's, which is {boundary}"


def _names(value: Any) -> set[str]:
    """A setting may be one name or enum member, or a list of them."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return {str(getattr(item, "name", item)) for item in items if item}
