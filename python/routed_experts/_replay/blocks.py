"""The open `force` and `capture` blocks, and which of them apply to the code that is running."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from .. import RoutingError, Sample
from .capture import Capture
from .forced import Arrange


@dataclass(frozen=True, eq=False)
class Forcing:
    """What a `force` block asks of each pass inside it."""

    arrange: Arrange
    samples: Sequence[Sample] = ()  # for a warning to name, if samples are what is forced
    is_judged: bool = False  # whether the routers look for implausible rows
    is_guarded: bool = False  # whether they also reject those


@dataclass(eq=False)
class Block:
    forcing: Forcing | None = None
    capture: Capture | None = None
    is_used: bool = False


@dataclass(frozen=True)
class _Opened:
    """Where a block was opened, and inside which other blocks."""

    thread: int
    is_in_task: bool
    outer: tuple[Block, ...]


# The blocks that this asyncio task, or this thread, is inside. A task inherits those of the code that created it.
_entered: ContextVar[tuple[Block, ...]] = ContextVar("routed_experts_blocks", default=())


class Blocks:
    """The open blocks of one model."""

    def __init__(self) -> None:
        self._open: dict[Block, _Opened] = {}

    @contextmanager
    def opened(self, block: Block) -> Iterator[None]:
        outer = _entered.get()
        self._open[block] = _Opened(threading.get_ident(), _is_in_task(), outer)
        _entered.set((*outer, block))
        try:
            yield
        finally:
            del self._open[block]
            # A task that outlives the block still lists it, and must not keep its ids alive.
            block.forcing = block.capture = None
            _entered.set(tuple(other for other in _entered.get() if other is not block))

    def current(self) -> list[Block]:
        """The blocks that apply here, outermost first."""
        all_open = self._open.copy()  # other threads may open and close blocks meanwhile
        own = [block for block in _entered.get() if block in all_open]
        if len(own) == len(all_open) or any(block.forcing for block in own):
            return own
        # A worker thread does not inherit the context of the code that gave it work, so it joins the blocks that are
        # open elsewhere. Blocks of other asyncio tasks on this thread are left out: those tasks did not call us.
        thread = threading.get_ident()
        others = [
            block
            for block, opened in all_open.items()
            if block not in own and not (opened.thread == thread and opened.is_in_task)
        ]
        forcing = [block for block in others if block.forcing]
        if not others or (own and not forcing):
            return own
        # Nested blocks leave no doubt, since the innermost wins. Blocks side by side do.
        deciding = forcing or others
        if any(block not in all_open[deciding[-1]].outer for block in deciding[:-1]):
            raise RoutingError(
                "the model was called on a thread without a block of its own, while several other threads or tasks "
                "have one open. Open the block on this thread, or call the model through asyncio.to_thread"
            )
        chosen = deciding[-1]
        nested = [b for b in others if b is chosen or b in all_open[chosen].outer or chosen in all_open[b].outer]
        return [*nested, *own]


def _is_in_task() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:  # no event loop is running
        return False
