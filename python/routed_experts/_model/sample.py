"""A sequence's token ids together with their routing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .errors import AlignmentError, RoutingError
from .routing import RoutedExperts, check_pickle_version
from .row import columns_of, routing_of, verify_checksum
from .token_ids import frozen_token_ids

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_PICKLE_VERSION = 1


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Sample:
    """One sequence's token ids and routing. It cannot be changed, compares by value, and pickles.

    Counts cannot tell a shifted row from a right one, but token ids can. So every later step that is given a
    `Sample` checks its tokens.

    Args:
        token_ids: The whole sequence, prompt and completion. It is kept as a read-only int32 array.
        routing: Its routing, or None if it has none. It may start late, but must end at the last token or at the one
            before. If it has a filler row, that must be the last token's.

    Raises:
        AlignmentError: The routing does not end where the tokens do.
        FormatError: `token_ids` is not a flat sequence of integers from 0 to 2**31 - 1.

    Example:
        >>> sample = Sample([5, 6, 7], RoutedExperts.from_numpy([[[1, 2]], [[3, 4]]]))
        >>> len(sample), len(sample[:1].routing)
        (3, 1)
    """

    token_ids: NDArray[np.int32]
    routing: RoutedExperts | None

    def __init__(self, token_ids: ArrayLike, routing: RoutedExperts | None) -> None:
        ids = frozen_token_ids(token_ids)
        if routing is not None:
            _check_ends_together(routing, len(ids))
        vars(self).update(token_ids=ids, routing=routing)

    @classmethod
    def from_row(cls, row: Any) -> Self:
        """The sample in one row of a file that `save` wrote, as another library read it.

        Args:
            row: A row as pyarrow, pandas, `datasets` or Ray Data give it. Further columns are ignored.

        Returns:
            A sample that equals the saved one, and shares no memory with the row.

        Raises:
            FormatError: A column is absent or malformed, the row is of a newer format version, or it does not match
                its checksum. To edit a row on purpose, drop its `checksum` column.
            AlignmentError: The routing does not end where the tokens do.
            InvalidRoutingError: An expert id is out of range.

        Example:
            >>> import pandas
            >>> save("rollouts.parquet", [Sample([5, 6, 7], None)])
            >>> Sample.from_row(pandas.read_parquet("rollouts.parquet").iloc[0])
            Sample(tokens=3, routing=None)
        """
        columns = columns_of(row)
        sample = cls(columns["token_ids"], routing_of(columns))
        verify_checksum(columns, sample.token_ids, sample.routing)
        return sample

    def __len__(self) -> int:
        """The number of tokens."""
        return len(self.token_ids)

    def __getitem__(self, tokens: slice) -> Self:
        """`sample[:n]` is the first n tokens, with a view of their rows."""
        if not isinstance(tokens, slice):
            raise TypeError(f"a Sample takes a slice such as [:n], got {type(tokens).__name__}")
        first, end, step = tokens.indices(len(self))
        if first != 0 or step != 1:
            raise RoutingError("a token's routing depends on all tokens before it, so a Sample can only be cut as [:n]")
        routing = self.routing
        if routing is not None and end < routing.start:
            routing = RoutedExperts(shape=(0, *routing.shape[1:]), data=b"", dtype=routing.dtype, start=end)
        elif routing is not None:
            routing = routing[: end - routing.start]
        return type(self)(self.token_ids[:end], routing)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample):
            return NotImplemented
        return np.array_equal(self.token_ids, other.token_ids) and self.routing == other.routing

    def __hash__(self) -> int:
        return hash((self.token_ids.tobytes(), self.routing))

    def __repr__(self) -> str:
        return f"Sample(tokens={len(self)}, routing={self.routing})"

    def __getstate__(self) -> tuple[Any, ...]:
        # Bytes and not an array, whose pickle would depend on numpy's version.
        return _PICKLE_VERSION, self.token_ids.tobytes(), self.routing

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version(state[0], _PICKLE_VERSION)
        _, token_ids, routing = state
        Sample.__init__(self, np.frombuffer(token_ids, "<i4"), routing)


def _check_ends_together(routing: RoutedExperts, tokens: int) -> None:
    if not isinstance(routing, RoutedExperts):
        raise TypeError(
            f"routing must be a RoutedExperts or None, got {type(routing).__name__}. "
            "`decode` and `RoutedExperts.from_numpy` make one"
        )
    end = routing.start + len(routing)
    if routing.padding > 1 or (routing.padding and end != tokens):
        raise AlignmentError(
            f"routing: only the last of the {tokens} tokens may have filler, "
            f"but it begins at position {end - routing.padding}",
            field="routing",
            expected=tokens,
            got=end,
            position=end - routing.padding,
        )
    if end not in (tokens, tokens - 1):
        raise AlignmentError(
            f"routing: for {tokens} tokens, expected the rows to cover {tokens} positions or one fewer, got {end}",
            field="routing",
            expected=tokens,
            got=end,
        )
