"""Routing as the server sent it: where it sits in a reply, and the type of its ids."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from routed_experts import read

PROMPT_KEY = "prompt_routed_experts"
_WHOLE_KEYS = ("routed_experts", "completion_routed_experts")
_ROUTING_KEYS = (PROMPT_KEY, *_WHOLE_KEYS)


@dataclass(frozen=True)
class Sent:
    """`payload` holds every row, unless the server sends those of the prompt apart, in `prompt`."""

    prompt: Any
    payload: Any

    @classmethod
    def find(cls, *holders: Any) -> "Sent | None":
        """Looks in each dict or SDK object, and in the objects nested in it. The first that has routing wins."""
        objects = [fields for holder in holders for fields in _objects(holder)]
        prompt, payload = _first(objects, (PROMPT_KEY,)), _first(objects, _WHOLE_KEYS)
        return None if prompt is None and payload is None else cls(prompt, payload)

    def wire_dtype(self) -> str:
        """The type that the ids had on the wire. Where that says nothing of their range, int16."""
        if self.prompt is not None or isinstance(self.payload, list):
            return "int16"
        dtype = read({"routed_experts": self.payload}).wire_dtype() or "int16"
        # verifiers reads the prime form without us, and keeps its type. Elsewhere int32 would only waste memory.
        return "int16" if dtype == "int32" and not isinstance(self.payload, dict) else dtype


def _objects(holder: Any) -> Iterator[Mapping[str, Any]]:
    """`holder` and the objects in it, outermost first. Lists are not entered, so no other choice is."""
    queue = [holder]
    for value in queue:
        fields = dict(value) if hasattr(value, "model_extra") else value
        if isinstance(fields, dict):
            yield fields
            queue += [member for key, member in fields.items() if key not in _ROUTING_KEYS]


def _first(objects: list[Mapping[str, Any]], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for fields in objects for key in keys if fields.get(key) is not None), None)
