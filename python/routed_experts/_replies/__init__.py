"""From what a server sends to routing."""

from .body import loads
from .encode import encode
from .payloads import compose_split_routed_experts, decode, slice_routed_experts
from .response import from_response
from .stream import from_stream

__all__ = [
    "compose_split_routed_experts",
    "decode",
    "encode",
    "from_response",
    "from_stream",
    "loads",
    "slice_routed_experts",
]
