"""The public face of replay in transformers and other torch models."""

from torch import nn

from .. import MoeLayout, RoutingError
from .._replay.forced import Arrange
from .._replay.replay import Replay
from .._values.options import OnMissing
from ._batches import prepare
from ._hooks import HookedModel
from ._survey import survey, unwrap


class RouterReplay(Replay):
    """Makes the routers of a torch model use recorded experts, or reports the experts that they choose.

    The routers are found by one forward pass on a few tokens, so the model must be ready to run. If it is sharded,
    every rank takes part in that pass. Outside `force`, the model computes what it did before. A second `RouterReplay`
    on the same model costs nothing, and shares the first one's hooks and metrics.

    Args:
        model: A mixture-of-experts model, bare or inside wrappers such as `DistributedDataParallel`.
        guard: Whether a router that finds a token's recorded experts implausible chooses for itself, as do the
            token's later routers. With False every row is forced, and the metrics and the warning still report.
        layout: For a model that is not transformers'. Its first argument must be the token ids, and its routers
            must end in `topk`.

    Raises:
        UnsupportedModelError: The model has no routers, or ones that replay would get wrong.

    Example:
        >>> replay = RouterReplay(model)
        >>> with replay.force(samples):
        ...     loss = model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss
        >>> loss.backward()
    """

    _unused_block_advice = "Call the model that RouterReplay was given, and not a copy of it"

    def __init__(self, model: nn.Module, *, guard: bool = True, layout: MoeLayout | None = None) -> None:
        attachment = HookedModel.of(unwrap(model, layout).modules()) or HookedModel(survey(model, layout), layout)
        if layout is not None and layout not in (attachment.layout, attachment.given_layout):
            raise RoutingError("the model has a RouterReplay with another layout: remove() that first", field="layout")
        super().__init__(attachment, guard)

    def _prepare(self, routing: object, on_missing: OnMissing) -> Arrange:
        return prepare(routing, self.layout, on_missing)
