"""The public face of replay in Megatron."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from .. import MoeLayout, RoutingError, Sharding, shard
from .._replay.forced import Arrange
from .._replay.replay import Replay
from .._values.options import OnMissing
from ._chunks import find_language_model, read_chunk
from ._hooks import HookedChunks
from ._samples import arrange


class RouterReplay(Replay):
    """Makes the routers of a megatron-core model use recorded experts, or reports the experts that they choose.

    Give `force` the micro-batch's whole samples, on every rank. This rank's layers and tokens are read from the model
    and its call. Hash routers and those of multi-token prediction keep their own choice. A second `RouterReplay` on
    the same model shares the first one's hooks and metrics.

    Args:
        model_or_chunks: A `GPTModel` or a `HybridModel`, bare or wrapped, or the list of this rank's virtual stages.
        layout: The whole model's layout, as the inference server has it.
        guard: Whether a router that finds a token's recorded experts implausible chooses for itself, as do the
            token's later routers on this stage. With False every row is forced, and the metrics still report.

    Raises:
        AlignmentError: The model has other layers, experts or `top_k` than the layout.
        UnsupportedModelError: A setting, which the message names, would bypass replay.

    Example:
        >>> replay = RouterReplay(chunks, layout=MoeLayout.from_config(checkpoint))
        >>> with replay.force(samples):  # in the trainer's forward_step
        ...     output = model(input_ids, None, None, packed_seq_params=packed_seq_params)
    """

    _unused_block_advice = (
        "A plan from build_schedule_plan runs after the block: turn overlap_moe_expert_parallel_comm off"
    )

    def __init__(
        self, model_or_chunks: nn.Module | Sequence[nn.Module], *, layout: MoeLayout, guard: bool = True
    ) -> None:
        if not isinstance(layout, MoeLayout):
            raise TypeError(f"layout must be a MoeLayout, got {type(layout).__name__}. See MoeLayout.from_config")
        given = list(model_or_chunks) if isinstance(model_or_chunks, (Sequence, nn.ModuleList)) else [model_or_chunks]
        if not given:
            raise RoutingError("model_or_chunks: expected at least one model, got an empty list")
        paths = [find_language_model(chunk) for chunk in given]
        attachment, *others = {HookedChunks.of(path[-1:]) for path in paths}
        if others or (attachment and attachment.layout != layout):
            raise RoutingError("the model has a RouterReplay with other chunks or another layout: remove() that first")
        super().__init__(attachment or HookedChunks(layout, [read_chunk(path, layout) for path in paths]), guard)

    def _prepare(self, routing: object, on_missing: OnMissing) -> Arrange:
        if not isinstance(routing, list):
            got = type(routing).__name__
            raise TypeError(f"force takes the list of the micro-batch's whole Samples, or a Capture, got {got}")
        if on_missing == "raise":  # with no layers, this copies no ids and only looks for missing rows
            shard(routing, layout=self.layout, sharding=Sharding(), layers=())
        return partial(arrange, routing, self.layout)
