"""From what a server sends to routing."""

from .api import Reader, aread, find_payloads, from_response, from_stream, read
from .body import loads
from .payloads import compose_split_routed_experts, decode, encode, slice_routed_experts
from .reply import Reply

__all__ = [
    "Reader",
    "Reply",
    "aread",
    "compose_split_routed_experts",
    "decode",
    "encode",
    "find_payloads",
    "from_response",
    "from_stream",
    "loads",
    "read",
    "slice_routed_experts",
]
