"""The methods of every `RouterReplay`."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from .. import Batch, MissingRoutingError, MoeLayout, RoutedExperts, RoutingError, Sample, Shard
from .attachment import Attachment
from .blocks import Block
from .capture import Capture
from .rows import Arrange


class Replay(ABC):
    """A handle on a model's attachment. An adapter says how routing is arranged for its model's calls."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    @abstractmethod
    def _prepare(self, routing: Any) -> Arrange:
        """Runs as a `force` block is entered. A list is of `Sample`s, and its missing routing has been allowed."""

    def _report_unused_block(self) -> None:
        warnings.warn("nothing was replayed: the model did not run inside the force() block", stacklevel=4)

    @property
    def layout(self) -> MoeLayout:
        """The layout of the model's routers, to pass to `read`, `stack`, `pack` or `shard`."""
        return self._attachment.layout

    @contextmanager
    def force(
        self,
        batch: Iterable[Sample] | Capture | Batch | Shard | Sample | RoutedExperts,
        *,
        on_missing: Literal["raise", "fill"] = "raise",
    ) -> Iterator[None]:
        """Within the block, each token goes to its recorded experts. Their weights still come from the router.

        A token without a real row keeps the router's own choice. Backward may run after the block, and after other
        blocks, also with gradient checkpointing. The block belongs to the asyncio task that entered it.

        Args:
            batch: The `Sample`s of the model's input, in its order, or a `Capture` of one pass over the same input.
                For transformers, also a `Batch`, a `Shard`, one `Sample` or a `RoutedExperts` in the input's shape.
            on_missing: With "fill", a sample may have no routing at all.

        Raises:
            AlignmentError: The routing has another layout. Or, when the model is called, its tokens are other ones.
            InvalidRoutingError: A real row repeats an id, or names an expert that the model lacks.
            MissingRoutingError: A sample has no routing at all.
            RoutingError: A capture does not hold exactly one pass, or `remove` has been called.
        """
        attachment = self._attached()
        if on_missing not in ("raise", "fill"):
            raise RoutingError(f"on_missing must be 'raise' or 'fill', got {on_missing!r}", field="on_missing")
        for warning in attachment.metrics.fetch():
            warnings.warn(warning, stacklevel=3)
        if isinstance(batch, Capture):
            block = Block(batch._prepare(self.layout))
        else:
            block = Block(self._prepare(_checked(batch, may_be_missing=on_missing == "fill")))
        recomputes = attachment.recomputes
        with self._opened(block):
            yield
        if not block.is_used and attachment.recomputes == recomputes:
            self._report_unused_block()

    @contextmanager
    def capture(self) -> Iterator[Capture]:
        """Record the experts that the routers choose within the block. Inside `force`, those they would have chosen.

        Returns:
            A context manager that gives a `Capture`. Its `ids` are `[samples, tokens, layers, top_k]`.

        Raises:
            RoutingError: `remove` has been called.

        Example:
            >>> with torch.no_grad(), replay.capture() as seen:
            ...     old_logits = model(input_ids=input_ids).logits
            >>> with replay.force(seen):
            ...     logits = model(input_ids=input_ids).logits
        """
        seen = Capture()
        with self._opened(Block(capture=seen)):
            yield seen

    def metrics(self, group: Any = None) -> dict[str, float]:
        """How the forced experts compare with the routers' own choices, over the forced passes since the last call.

        Args:
            group: A `torch.distributed` group to sum over. Every rank of it must call, even one that forced nothing.

        Returns:
            `forced_fraction`, `router_mismatch`, `token_mismatch`, `overlap` and `max_violation`, each after
            "routing/". Nothing if no pass was forced, and only the first if no token had a row.

        Warns:
            ForeignRoutingWarning: A sample's rows seem to be those of other tokens.
        """
        found = self._attachment.metrics.fetch()
        metrics = self._attachment.metrics.take(group)
        # Only now, so that a warning which is made an error leaves no other rank waiting.
        for warning in found:
            warnings.warn(warning, stacklevel=2)
        return metrics

    def remove(self) -> None:
        """Leave the model as it was, for every handle. With checkpointing, a backward that is still to come raises."""
        self._attachment.remove()

    def _attached(self) -> Attachment:
        if self._attachment.is_removed:
            raise RoutingError("this RouterReplay has been removed from its model, or is a copy. Make a new one")
        return self._attachment

    @contextmanager
    def _opened(self, block: Block) -> Iterator[None]:
        attachment = self._attached()
        attachment.abandon_if_idle()
        with attachment.blocks.opened(block):
            try:
                yield
            except BaseException:
                attachment.abandon()
                raise


def _checked(routing: Any, may_be_missing: bool) -> Any:
    if isinstance(routing, Sample):
        samples = [routing]
    elif isinstance(routing, Iterable) and not hasattr(routing, "shape"):
        routing = samples = list(routing)
    else:
        return routing
    for index, sample in enumerate(samples):
        if not isinstance(sample, Sample):
            raise TypeError(f"force takes a list of Samples, but item {index} is of type {type(sample).__name__}")
        if not may_be_missing and _lacks_routing(sample):
            problem = f"sample {index} has no routing to force"
            raise MissingRoutingError(problem, field=f"sample {index}", remedy="fill")
    return routing


def _lacks_routing(sample: Sample) -> bool:
    """A server that captured nothing may also send a missing row for every token."""
    for part in sample.routing_parts:
        ids = np.asarray(part)[: len(part) - part.padding]
        highest_blank = 0 if ids.shape[2] > 1 else -1
        # The first row nearly always settles it.
        if ids.size and (ids[0].max() > highest_blank or ids.max() > highest_blank):
            return False
    return sample.routing_shape is None or len(sample) > 1
