"""The payload that verifiers passes around: `{data, shape, start, dtype}`, with base64 text in a memoryview."""

from base64 import b64decode, b64encode
from typing import Any

import numpy as np

from routed_experts import MoeLayout, RoutedExperts, encode

PRIME_KEYS = ("data", "shape", "start", "dtype")


def as_view(text: str | bytes | memoryview) -> memoryview:
    return memoryview(text.encode("ascii") if isinstance(text, str) else text)


def to_prime(routing: RoutedExperts, layout: MoeLayout | None) -> dict[str, Any]:
    """The form cannot mark the last token's filler row, so that row is left out."""
    payload: dict[str, Any] = encode(routing, "prime", layout=layout)
    return {**payload, "data": as_view(payload["data"])}


def cut(payload: dict[str, Any], end: int) -> dict[str, Any]:
    """The positions below `end`, in the same type, and in a copy so that the whole text can be freed."""
    held, layers, top_k = payload["shape"]
    rows = max(0, end - payload["start"])
    if rows >= held:
        return payload
    # Four characters hold three bytes. Whole groups are kept as text, and the last bytes are encoded again.
    groups, spare_bytes = divmod(rows * layers * top_k * np.dtype(payload["dtype"]).itemsize, 3)
    text, edge = as_view(payload["data"]), 4 * groups
    last_group = b64encode(b64decode(text[edge : edge + 4])[:spare_bytes])
    return {**payload, "data": memoryview(b"".join([text[:edge], last_group])), "shape": [rows, layers, top_k]}
