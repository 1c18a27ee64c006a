"""Takes routing from what a server sent to the one form that verifiers knows.

That is the prime form: `{data, shape, start, dtype}`, with base64 text in a memoryview.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from routed_experts import InvalidRoutingError, MoeLayout, RoutedExperts, encode, find_payloads, from_response

from .._core import Options
from .._payloads.sources import to_source
from .._replies.places import PROMPT_PAYLOAD

_PRIME_KEYS = ("data", "shape", "start", "dtype")
_UINT8_EXPERTS = 256


@dataclass(frozen=True)
class SentRouting:
    """Routing as the server sent it. `prompt` is None unless the prompt's rows came apart from `payload`."""

    prompt: Any
    payload: Any

    @classmethod
    def find(cls, reply: Any, index: int | None = 0) -> "SentRouting | None":
        prompt, payload = find_payloads(reply, choice=index or 0)
        return None if prompt is None and payload is None else cls(prompt, payload)

    def as_fields(self) -> dict[str, Any]:
        return {PROMPT_PAYLOAD: self.prompt, "routed_experts": self.payload}

    def dtype(self, layout: MoeLayout | None) -> str:
        """The type in which the ids were sent, or int16 if that type says nothing about their range."""
        if self.prompt is not None or isinstance(self.payload, list):
            return "int16"
        dtype = to_source(self.payload, "routed_experts", Options(layout=layout)).wire_dtype or "int16"
        # Without the drop-in, verifiers keeps the prime form's int32. In other forms it would only waste memory.
        return "int16" if dtype == "int32" and not isinstance(self.payload, dict) else dtype


class CheckedRouting(Mapping[str, Any]):
    """Decoded rows that fit their tokens, and the type in which verifiers is to get them.

    The last token's row repeats the one before it. To code that expects the prime form, this object is a dict of that
    form, which is encoded only if someone reads it.
    """

    def __init__(self, routing: RoutedExperts, dtype: str, layout: MoeLayout | None) -> None:
        self.routing = routing
        self.dtype = dtype
        self._layout = layout
        self._prime: dict[str, Any] | None = None

    def __getitem__(self, key: str) -> Any:
        if self._prime is None:
            self._prime = to_prime(self.routing, self._layout)
        return self._prime[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_PRIME_KEYS)

    def __len__(self) -> int:
        return len(_PRIME_KEYS)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the memoryview, which can be neither copied nor pickled."""
        return {**vars(self), "_prime": None}


def check(
    sent: SentRouting, prompt_len: int, completion_len: int, start: int | None, layout: MoeLayout | None
) -> CheckedRouting:
    """Decodes and checks every row. A long reply takes milliseconds, so call this off the event loop."""

    def decode(dtype: str) -> RoutedExperts:
        routing = from_response(
            sent.as_fields(),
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

    dtype = sent_dtype = sent.dtype(layout)
    if layout is not None:
        dtype = "uint8" if layout.num_experts <= _UINT8_EXPERTS else "uint16"
    if layout is None or sent_dtype.startswith("uint"):
        return CheckedRouting(decode(dtype), dtype, layout)

    # A signed form marks a missing row with -1, which an unsigned type cannot hold. Only such a reply gets int16.
    try:
        routing = decode(dtype)
    except InvalidRoutingError:
        routing = decode("int16")  # raises the error again, unless -1 was its cause
    has_missing_rows = routing.dtype == "int16" and np.asarray(routing).min(initial=0) < 0
    return CheckedRouting(routing, "int16" if has_missing_rows else dtype, layout)


def to_prime(routing: RoutedExperts, layout: MoeLayout | None) -> dict[str, Any]:
    """The prime form cannot mark the last token's filler row, so that row is left out."""
    payload: dict[str, Any] = encode(routing, "prime", layout=layout)
    return {**payload, "data": as_view(payload["data"])}


def as_view(text: str | bytes | memoryview) -> memoryview:
    return memoryview(text.encode("ascii") if isinstance(text, str) else text)
