"""The public face of replay."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .. import Batch, MoeLayout, RoutedExperts, RoutingError, Sample, Shard
from ._arrange import arrange
from ._capture import Capture
from ._passes import Passes
from ._patches import EntryPatch, Patch, RouterPatch
from ._survey import survey


class RouterReplay:
    """Makes the routers of a transformers model use recorded experts, or reports the experts that they choose.

    The routers are found by one forward pass on a few tokens, so the model must be ready to run. Under FSDP2 every rank
    takes part in that pass. Outside `force`, the model computes what it did before.

    Args:
        model: A mixture-of-experts model, bare or inside wrappers such as `DistributedDataParallel`.

    Raises:
        UnsupportedModelError: The model has no routers, or ones that replay would get wrong.

    Example:
        >>> replay = RouterReplay(model)
        >>> with replay.force(stack(samples, layout=replay.layout)):
        ...     loss = model(input_ids=input_ids, labels=labels).loss
        >>> loss.backward()
    """

    def __init__(self, model: nn.Module) -> None:
        found = survey(model)
        self._passes = Passes(found.layout)
        self._patches: list[Patch] = [EntryPatch(module, self._passes) for module in found.entries]
        for number, router in enumerate(found.routers.values()):
            self._patches.append(RouterPatch(router.module, self._passes, number, router.ordinal))

    @property
    def layout(self) -> MoeLayout:
        """The layout of the model's routers, to pass to `stack`, `pack` or `shard`.

        It is `MoeLayout.from_config(model.config)`, except that layers which look their experts up in a fixed table
        count as dense (DeepSeek-V4), and a router's output for "no expert" counts as an expert (Zaya).
        """
        return self._passes.layout

    @contextmanager
    def force(self, batch: Batch | Shard | Sample | RoutedExperts) -> Iterator[None]:
        """Within the block, each token goes to its experts in `batch`. Their weights still come from the router.

        Rows that are not real, such as padding and each sample's last token, keep the router's own choice. Backward
        may run after the block, and after other blocks, also with gradient checkpointing.

        Args:
            batch: The routing of the model's input. A stacked `Batch` goes with input `[samples, tokens]`. A packed
                one, a `Sample` or a `RoutedExperts` goes with `[1, tokens]`. A `Shard` goes with its rank's tokens.

        Raises:
            AlignmentError: `batch` has another layout. Or, when the model is called, its input has another shape, or
                `input_ids` differ from the tokens that `batch` holds.
            InvalidRoutingError: A real row repeats an id, or names an expert that the model lacks.
            MissingRoutingError: `batch` is a `Sample` without routing.
            RoutingError: `remove` has been called.
        """
        passes = self._attached()
        outer, choices_before = passes.forced, passes.forced_choices
        passes.forced = arrange(batch, self.layout)
        try:
            yield
        finally:
            passes.forced = None if passes.is_removed else outer
        if passes.forced_choices == choices_before:
            warnings.warn("nothing was replayed: the model did not run inside the force() block", stacklevel=3)

    @contextmanager
    def capture(self) -> Iterator[Capture]:
        """Record the experts that the routers choose within the block. Inside `force`, those they would have chosen.

        Returns:
            A context manager that gives a `Capture`. Its `ids` are `[samples, tokens, layers, top_k]`.

        Raises:
            RoutingError: `remove` has been called.

        Example:
            >>> with replay.force(batch), replay.capture() as seen:
            ...     model(input_ids=input_ids)
            >>> diff(batch, seen.ids.cpu().numpy()).router_rate
        """
        passes, seen = self._attached(), Capture()
        passes.captures.append(seen._passes)
        try:
            yield seen
        finally:
            passes.captures = [other for other in passes.captures if other is not seen._passes]

    def remove(self) -> None:
        """Leave the model as it was. Call it after the backward of the last forced pass, which raises otherwise."""
        self._passes.is_removed = True
        self._passes.forced, self._passes.captures = None, []
        while self._patches:
            self._patches.pop().remove()

    def _attached(self) -> Passes:
        if self._passes.is_removed:
            raise RoutingError("this RouterReplay has been removed from its model")
        return self._passes
