"""A reply's routing, checked against its tokens."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from routed_experts import InvalidRoutingError, MoeLayout, RoutedExperts, from_response

from ._prime import PRIME_KEYS, as_view, to_prime
from ._raw import RawRouting

_UINT8_EXPERTS = 256


class Aligned(Mapping[str, Any]):
    """`routing` ends with the last token, whose row repeats the one before. `dtype` is the type to hand out.

    It can stand where verifiers expects the prime form: read as a dict it shows that form, which is encoded only then.
    """

    def __init__(self, routing: RoutedExperts, dtype: str, layout: MoeLayout | None) -> None:
        self.routing = routing
        self.dtype = dtype
        self._layout = layout
        self._prime: dict[str, Any] | None = None

    def prime(self, sent: RawRouting | None = None) -> dict[str, Any]:
        """The prime form. It reuses the text of `sent` where that holds just these rows in this type."""
        if self._prime is None:
            self._prime = (sent and self._reusing_text(sent)) or to_prime(self.routing, self._layout)
        return self._prime

    def _reusing_text(self, sent: RawRouting) -> dict[str, Any] | None:
        routing = self.routing
        shape = [len(routing) - routing.padding, *routing.shape[1:]]
        wanted = shape[0], self.dtype
        match sent:
            case RawRouting(None, {"data": text, "shape": [rows, *_]}) if (rows, sent.wire_dtype()) == wanted:
                return {"data": as_view(text), "shape": shape, "start": routing.start, "dtype": self.dtype}
        return None

    def __getitem__(self, key: str) -> Any:
        return self.prime()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(PRIME_KEYS)

    def __len__(self) -> int:
        return len(PRIME_KEYS)

    def __getstate__(self) -> dict[str, Any]:
        """Without the memoryview, which can be neither copied nor pickled."""
        return {**vars(self), "_prime": None}


def align(
    sent: RawRouting, prompt_len: int, completion_len: int, start: int | None, layout: MoeLayout | None
) -> Aligned:
    """Decodes and checks every row. Call it off the event loop."""

    def decode(dtype: str) -> RoutedExperts:
        routing = from_response(
            {"prompt_routed_experts": sent.prompt, "routed_experts": sent.payload},
            prompt_len=prompt_len,
            completion_len=completion_len,
            start=start,
            layout=layout,
            pad="repeat",
            dtype="uint8" if dtype == "uint8" else "int16",
            threads=1,  # rollouts already run side by side
        )
        assert routing is not None
        return routing

    dtype = wire_dtype = sent.wire_dtype()
    if layout is not None:
        dtype = "uint8" if layout.num_experts <= _UINT8_EXPERTS else "uint16"
    if layout is None or wire_dtype.startswith("uint"):
        return Aligned(decode(dtype), dtype, layout)

    # A signed form marks a missing row with -1, which the layout's type cannot hold. Only such a reply gets int16.
    try:
        routing = decode(dtype)
    except InvalidRoutingError:  # raised again on the next line, unless -1 was the cause
        routing = decode("int16")
    has_missing_rows = routing.dtype == "int16" and np.asarray(routing).min(initial=0) < 0
    return Aligned(routing, "int16" if has_missing_rows else dtype, layout)
