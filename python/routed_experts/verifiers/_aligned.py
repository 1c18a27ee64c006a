"""A reply's routing, checked against its tokens."""

from dataclasses import dataclass
from typing import Any

from .. import _core
from .._model.layout import MoeLayout
from .._model.payload import Payload, to_source
from .._model.routing import RoutedExperts
from .._replies.choice import Choice
from .._replies.response import from_response


@dataclass(frozen=True)
class Aligned:
    """`routing` ends with the last token, whose row repeats the one before. `dtype` is the one to hand out."""

    routing: RoutedExperts
    dtype: str


@dataclass(frozen=True)
class Sent:
    """Routing as the server sent it. `prompt` is the prompt part of the split form."""

    prompt: Payload | None
    payload: Payload | None

    @classmethod
    def find(cls, reply: Any) -> "Sent | None":
        choice = Choice(reply, 0)
        prompt, (_, payload) = choice.prompt_payload(), choice.payload()
        return None if prompt is None and payload is None else cls(prompt, payload)

    def align(self, prompt_len: int, completion_len: int, start: int | None, layout: MoeLayout | None) -> Aligned:
        """Decodes and checks every row. Call it off the event loop."""
        dtype = self._dtype(layout)
        routing = from_response(
            {"prompt_routed_experts": self.prompt, "routed_experts": self.payload},
            prompt_len=prompt_len,
            completion_len=completion_len,
            start=start,
            layout=layout,
            pad="repeat",
            dtype="uint8" if dtype == "uint8" else "int16",
            threads=1,  # rollouts already run side by side
        )
        assert routing is not None
        return Aligned(routing, dtype)

    def _dtype(self, layout: MoeLayout | None) -> str:
        if self.prompt is not None or isinstance(self.payload, list):
            return "int16"
        wire_dtype = to_source(self.payload, "routed_experts", _core.Options(layout=layout)).wire_dtype
        # verifiers reads the prime form without us, and keeps its type. Elsewhere int32 would only waste memory.
        return "int16" if wire_dtype == "int32" and not isinstance(self.payload, dict) else wire_dtype
