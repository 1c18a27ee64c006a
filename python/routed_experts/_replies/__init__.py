"""From what a server sends to routing."""

from .body import loads
from .encode import encode
from .payloads import compose_split_routed_experts, decode, slice_routed_experts
from .reader import Reader, aread, read
from .reply import Reply
from .response import from_response
from .stream import from_stream

__all__ = [
    "Reader",
    "Reply",
    "aread",
    "compose_split_routed_experts",
    "decode",
    "encode",
    "from_response",
    "from_stream",
    "loads",
    "read",
    "slice_routed_experts",
]
