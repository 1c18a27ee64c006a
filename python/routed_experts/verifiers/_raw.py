"""Routing as the server sent it, and the type of its ids."""

from dataclasses import dataclass
from typing import Any

from routed_experts import find_payloads, read

PROMPT_KEY = "prompt_routed_experts"


@dataclass(frozen=True)
class RawRouting:
    """`payload` holds every row, unless the server sends those of the prompt apart, in `prompt`."""

    prompt: Any
    payload: Any

    @classmethod
    def find(cls, reply: Any, index: int | None = 0) -> "RawRouting | None":
        """What `read` would decode for this choice. It raises where `read` would refuse."""
        prompt, payload = find_payloads(reply, choice=index or 0)
        return None if prompt is None and payload is None else cls(prompt, payload)

    def wire_dtype(self) -> str:
        """The type that the ids had on the wire. Where that says nothing of their range, int16."""
        if self.prompt is not None or isinstance(self.payload, list):
            return "int16"
        dtype = read({"routed_experts": self.payload}).wire_dtype() or "int16"
        # verifiers reads the prime form without us, and keeps its type. Elsewhere int32 would only waste memory.
        return "int16" if dtype == "int32" and not isinstance(self.payload, dict) else dtype
