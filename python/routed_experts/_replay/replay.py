"""The methods of every `RouterReplay`."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.distributed import ProcessGroup

from .. import Batch, MoeLayout, RoutedExperts, RoutingError, Sample, Shard
from .._values.options import OnMissing, fills_missing
from .attachment import Attachment
from .blocks import Block, Forcing
from .capture import Capture
from .forced import Arrange


class Replay(ABC):
    """A handle on a model's attachment. An adapter says how routing is arranged for its model's calls."""

    _unused_block_advice: str

    def __init__(self, attachment: Attachment, guard: bool) -> None:
        self._attachment, self._guard = attachment, guard

    @abstractmethod
    def _prepare(self, routing: object, on_missing: OnMissing) -> Arrange:
        """Checks the routing as a `force` block is entered. If it is a list, it holds only `Sample`s."""

    @property
    def layout(self) -> MoeLayout:
        """The layout of the model's routers, to pass to `read`, `stack`, `pack` or `shard`."""
        return self._attachment.layout

    @contextmanager
    def force(
        self,
        batch: Iterable[Sample] | Capture | Batch | Shard | Sample | RoutedExperts,
        *,
        on_missing: OnMissing = "raise",
    ) -> Iterator[None]:
        """Within the block, each token goes to its recorded experts. Their weights still come from the router.

        A router chooses for itself where a token has no row, or the guard has rejected it. Backward may run after the
        block, and after other blocks, also with gradient checkpointing. The block belongs to the asyncio task that
        entered it.

        Args:
            batch: The `Sample`s of the model's input, in its order, or a `Capture` of one pass over the same input.
                Outside Megatron, also one `Sample`, or a `Batch`, a `Shard` or a `RoutedExperts` in the input's shape.
            on_missing: With "fill", any token may lack its row. Otherwise only a sample's last token may.

        Raises:
            AlignmentError: The routing has another layout, or starts late. Or, when the model is called, its tokens
                are other ones, or it has tokens that no sample covers.
            InvalidRoutingError: A row repeats an id, or names an expert that the model lacks.
            MissingRoutingError: A row is missing.
            RoutingError: The model did not run in the block, a capture does not hold exactly one pass, or `remove`
                has been called.
        """
        attachment = self._attached()
        fills_missing(on_missing)
        for warning in attachment.metrics.take_warnings():
            warnings.warn(warning, stacklevel=3)
        if isinstance(batch, Capture):
            block = Block(Forcing(batch._prepare(self.layout)))
        else:
            samples = _samples_in(batch)
            arrange = self._prepare(batch if samples is None or isinstance(batch, Sample) else samples, on_missing)
            block = Block(Forcing(arrange, samples or (), is_judged=True, is_guarded=self._guard))
        recomputes = attachment.recomputes
        with self._opened(block):
            yield
        if not block.is_used and attachment.recomputes == recomputes:
            problem = "nothing was replayed: the model did not run inside the force() block"
            raise RoutingError(f"{problem}. {self._unused_block_advice}")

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

    def metrics(self, group: ProcessGroup | None = None) -> dict[str, float]:
        """How the recorded experts compare with the routers' own choices, over the forced passes since the last call.

        This waits for the device, so call it once a step.

        Args:
            group: A `torch.distributed` group to sum over. Every rank of it must call, even one that forced nothing.

        Returns:
            `forced_fraction`, `rejected_fraction`, `router_mismatch`, `token_mismatch`, `overlap` and `max_violation`,
            each after "routing/". Nothing if no pass was forced, and only the first if no token had a row.

        Warns:
            ForeignRoutingWarning: So many of a sample's tokens were rejected that its rows seem to be other tokens'.
        """
        metrics = self._attachment.metrics.take(group)
        # After the sum over the ranks, so that a warning which is turned into an error leaves no other rank waiting.
        for warning in self._attachment.metrics.take_warnings():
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
        attachment.abandon_if_unwatched()
        with attachment.blocks.opened(block):
            try:
                yield
            except BaseException:
                attachment.abandon()
                raise


def _samples_in(routing: object) -> list[Sample] | None:
    """None if the routing is not given as samples."""
    if isinstance(routing, Sample):
        return [routing]
    if not isinstance(routing, Iterable) or hasattr(routing, "shape"):
        return None
    samples = list(routing)
    for index, sample in enumerate(samples):
        if not isinstance(sample, Sample):
            raise TypeError(f"force takes a list of Samples, but item {index} is of type {type(sample).__name__}")
    return samples
