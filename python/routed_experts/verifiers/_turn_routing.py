"""What carries one turn's routing from the v1 client to the trace."""

from collections.abc import Iterator, Mapping
from typing import Any

from .._model.layout import MoeLayout
from ._aligned import Aligned, Sent
from ._prime import to_prime

_PRIME_KEYS = ("data", "shape", "start", "dtype")


class TurnRouting(Mapping[str, Any]):
    """Stands in `TurnTokens.routed_experts`. Other readers see the prime form there, encoded only if they look."""

    def __init__(self, sent: Sent, prompt_len: int, completion_len: int, start: int, layout: MoeLayout | None) -> None:
        self._state: Sent | Aligned = sent
        self._request = (prompt_len, completion_len, start)
        self._layout = layout
        self._prime: dict[str, Any] | None = None

    def aligned(self) -> Aligned:
        """Decodes on the first call, which also lets go of the reply's body."""
        if isinstance(self._state, Sent):
            self._state = self._state.align(*self._request, self._layout)
        return self._state

    def __getitem__(self, key: str) -> Any:
        if self._prime is None:
            self._prime = to_prime(self.aligned().routing, self._layout)
        return self._prime[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_PRIME_KEYS)

    def __len__(self) -> int:
        return len(_PRIME_KEYS)

    def __getstate__(self) -> dict[str, Any]:
        """Without the memoryviews, which can be neither copied nor pickled."""
        return {**vars(self), "_state": self.aligned(), "_prime": None}
