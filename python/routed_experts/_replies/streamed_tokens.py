"""The completion's token ids, gathered from the chunks of a stream."""

from typing import Any

from .places import TokenIds

# How many ids of a chunk are compared to see whether it repeats the chunk before.
_COMPARED = 64


class StreamedTokens:
    """Chunks hold either the new tokens or, from an in-process engine, all the tokens so far.

    Nothing in a chunk says which, so both readings are kept while each chunk begins with the one before.
    """

    __slots__ = ("_count", "_ids", "_repeats")

    def __init__(self, *, may_repeat: bool) -> None:
        self._ids: list[Any] | None = []
        """None once a chunk's ids were only counted."""
        self._count = 0
        self._repeats: list[int] | None = [] if may_repeat else None
        """The length of each chunk, while all of them can be heads of `_ids`."""

    def __len__(self) -> int:
        return self._count

    @property
    def is_cumulative(self) -> bool:
        return self._repeats is not None

    def add(self, ids: TokenIds) -> None:
        if self._repeats is not None:
            if self._begins(ids):
                self._repeats.append(len(ids))
                ids = ids[self._count :]
            else:
                self._ids, self._count = self._joined(), sum(self._repeats)
                self._repeats = None
        self._count += len(ids)
        if type(ids) is range:
            self._ids = None
        elif self._ids is not None:
            self._ids += _as_list(ids)

    def likely(self) -> TokenIds:
        """The ids, with chunks that repeat each other read as cumulative."""
        return range(self._count) if self._ids is None else self._ids

    def joined_len(self) -> int:
        return self._count if self._repeats is None else sum(self._repeats)

    def joined(self) -> TokenIds:
        """The ids if every chunk held only new tokens."""
        ids = self._joined()
        return range(self.joined_len()) if ids is None else ids

    def _joined(self) -> list[Any] | None:
        if self._ids is None or self._repeats is None:
            return self._ids
        return [token for length in self._repeats for token in self._ids[:length]]

    def _begins(self, ids: TokenIds) -> bool:
        if len(ids) < self._count:
            return False
        if self._ids is None or type(ids) is range:
            return True
        first = max(0, self._count - _COMPARED)
        return _as_list(ids[first : self._count]) == self._ids[first:]


def _as_list(ids: TokenIds) -> list[Any]:
    return ids if type(ids) is list else ids.tolist() if hasattr(ids, "tolist") else list(ids)
