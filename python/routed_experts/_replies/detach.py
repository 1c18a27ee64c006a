"""Takes what a `Reply` needs out of its source, so that the source can be freed or reused."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from .. import _core
from .._payloads.sources import Payload, to_source
from .._values.errors import LimitError, RoutingError
from .find import Choice, Choices, id_bytes
from .logprobs import holds_routing, join_logprobs
from .places import NamedValue

_IMMUTABLE = (str, float, _core.TokenIds, _core.Logprobs, type(None), int, bytes, range)


def detach(choices: Choices, options: _core.Options) -> Choices:
    """`decode_payloads` for choices whose token ids and logprobs may be the caller's objects too."""
    for choice in _readings(choices):
        choice.prompt_ids, choice.completion_ids = snapshot(choice.prompt_ids), snapshot(choice.completion_ids)
        choice.logprobs = _flat_logprobs(choice)
    return decode_payloads(choices, options)


def decode_payloads(choices: Choices, options: _core.Options) -> Choices:
    """Replaces each payload by its decoded ids. Rows that a choice has in common with an earlier one are held once.

    A payload that cannot be decoded is copied, and raises when its routing is asked for.
    """
    if len(choices) == 1 and type(sole := choices.get(0)) is Choice and not sole.if_incremental:
        sources = [_recognised(sole.prompt_payload, options), _recognised(sole.payload, options)]
        prompt, payload = _core.decode_ahead(sources, True, options)
        sole.prompt_payload, sole.payload = prompt or snapshot(sole.prompt_payload), payload or snapshot(sole.payload)
        return choices
    readings = _readings(choices)
    # By identity, since all choices hold the same prompt part of the split form.
    payloads = {id(part): part for choice in readings for part in (choice.prompt_payload, choice.payload)}
    sources = _core.decode_ahead([_recognised(payload, options) for payload in payloads.values()], False, options)
    held = {key: source or snapshot(payloads[key]) for key, source in zip(payloads, sources, strict=True)}
    for choice in readings:
        choice.prompt_payload, choice.payload = held[id(choice.prompt_payload)], held[id(choice.payload)]
    return choices


def snapshot(value: Any) -> Any:
    """A copy of a parsed value that stays the same when the caller reuses its lists, arrays and buffers."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict):
        return {key: member if isinstance(member, _IMMUTABLE) else snapshot(member) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        return list(value) if not value or type(value[0]) is int else list(map(snapshot, value))
    if isinstance(value, memoryview):
        return value.tobytes() if value.itemsize == 1 else value.tolist()
    if isinstance(value, (array, bytearray)) or hasattr(value, "__array__"):
        return deepcopy(value)
    if isinstance(value, Sequence):
        return snapshot(list(value))
    return value.copy() if isinstance(value, _core.Text) else value


def _readings(choices: Choices) -> list[Choice]:
    found = [choice for choice in choices.values() if type(choice) is Choice]
    return found + [choice.if_incremental for choice in found if choice.if_incremental]


def _flat_logprobs(choice: Choice) -> Sequence[NamedValue]:
    """Logprobs that are damaged, or that hold routing, are copied as they are, and raise when they are asked for."""
    with suppress(RoutingError):
        if choice.payload is not None or not holds_routing(choice.logprobs):
            flat = join_logprobs(choice.logprobs, id_bytes(choice.completion_ids) or b"")
            return [("logprobs", flat)] if flat is not None else []
    return [(field, snapshot(value)) for field, value in choice.logprobs]


def _recognised(payload: Payload, options: _core.Options) -> _core.Source | None:
    if payload is None or (isinstance(payload, (list, tuple)) and not payload):
        return None  # an empty list takes its shape from the other part, later
    try:
        return to_source(payload, "", options)
    except LimitError:
        raise
    except RoutingError:
        return None
