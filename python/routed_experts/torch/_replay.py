"""The public face of replay in transformers."""

from typing import Any

from torch import nn

from .._replay.replay import Replay
from .._replay.rows import Arrange
from ._batches import prepare_batch
from ._hooks import HookedModel
from ._lines import prepare_samples
from ._survey import survey, unwrap


class RouterReplay(Replay):
    """Makes the routers of a transformers model use recorded experts, or reports the experts that they choose.

    The routers are found by one forward pass on a few tokens, so the model must be ready to run. Under FSDP every rank
    takes part in that pass. Outside `force`, the model computes what it did before. A model has one attachment: a
    second `RouterReplay` joins it at no cost, and shares its metrics.

    Args:
        model: A mixture-of-experts model, bare or inside wrappers such as `DistributedDataParallel`.

    Raises:
        UnsupportedModelError: The model has no routers, or ones that replay would get wrong.

    Example:
        >>> replay = RouterReplay(model)
        >>> with replay.force(samples):
        ...     loss = model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss
        >>> loss.backward()
    """

    def __init__(self, model: nn.Module) -> None:
        inner = unwrap(model)
        super().__init__(HookedModel.of(inner.modules()) or HookedModel(survey(inner)))

    def _prepare(self, routing: Any) -> Arrange:
        prepare = prepare_samples if isinstance(routing, list) else prepare_batch
        return prepare(routing, self.layout)
