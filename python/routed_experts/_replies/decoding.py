"""From a `Choice` to its routing. The core checks every count."""

from collections.abc import Iterable
from copy import copy
from typing import Any, TypeAlias

from .. import _core
from .._payloads.api import split_sources
from .._payloads.sources import to_source
from .._values.errors import FormatError, MissingRoutingError
from .._values.parts import Parts, shareable
from .._values.routing import RoutedExperts, wrap
from .find import Choice
from .logprobs import holds_routing
from .places import PER_TOKEN_PAYLOAD

CallerCounts: TypeAlias = tuple[int | None, int | None, int | None]
"""The caller's `prompt_len`, `completion_len` and `start`."""

_HOW_TO_ENABLE = (
    "Start the server with --enable-return-routed-experts, set return_routed_experts in an SGLang request, "
    "and check that no proxy or router drops the routed_experts field"
)


def routing_of(choice: Choice, given: CallerCounts, required: bool, options: _core.Options) -> RoutedExperts | None:
    request = _request(choice, given, required, options)
    return None if request is None else wrap(_core.decode_choice(request, options))


def shared_routing_of(
    choices: Iterable[tuple[Choice, CallerCounts]], required: bool, options: _core.Options
) -> list[Parts]:
    """Each choice's routing in parts, where rows that several choices have in common are one object."""
    requests = [_request(choice, given, required, options) for choice, given in choices]
    decoded, indices = _core.decode_group([request for request in requests if request], options)
    parts = [shareable(wrap(part)) for part in decoded]
    return [tuple(parts[index] for index in indices.pop(0)) if request else () for request in requests]


def _request(choice: Choice, given: CallerCounts, required: bool, options: _core.Options) -> Any:
    """What the core needs to decode the choice, or None if that has no routing."""
    if choice.payload is None and not has_routing(choice, required):
        return None
    if choice.if_incremental:
        choice = resolve_stream_mode(choice, given, options)
    prompt_len, completion_len = _counts(choice, given)
    has_prompt_ids = choice.prompt_ids is not None
    stated = choice.number, prompt_len, completion_len, has_prompt_ids, choice.may_sum_prompts, choice.chunks
    if choice.prompt_payload is None:
        return None, to_source(choice.payload, choice.field, options), stated, given
    sampled = completion_len if given[1] is None else given[1]
    return *split_sources(choice.prompt_payload, choice.payload, choice.field, sampled, options), stated, given


def has_routing(choice: Choice, required: bool) -> bool:
    """False only if the server really sent no routing. Raises if routing was lost, or cannot be used."""
    if choice.refusal is not None:
        raise copy(choice.refusal)
    if choice.payload is not None or choice.prompt_payload is not None:
        return True
    number, field = choice.number, choice.field
    if holds_routing(choice.logprobs):
        field = f"{field.rpartition('.')[0]}.logprobs.content[].{PER_TOKEN_PAYLOAD}".lstrip(".")
        raise FormatError(
            f"{field} is Fireworks' form of routing, which is not read: "
            "its documentation does not say which token's forward pass each matrix belongs to",
            field=field,
        )
    if choice.state == "cut off":  # routing comes last, so a cut would hide it
        raise FormatError(f"the stream is cut off: it ends early, with no routing for choice {number}", field=field)
    if not required:
        return False
    problem = {
        "aborted": f"the server aborted choice {number}, so it has no routing",
        "finished": f"the reply has no routing for choice {number}. {_HOW_TO_ENABLE}",
        "not streamed": "the stream has no routing. On vLLM this endpoint does not stream routing: turn streaming "
        f"off, or use /inference/v1/generate. {_HOW_TO_ENABLE}",
    }
    raise MissingRoutingError(problem[choice.state], field=field)


def resolve_stream_mode(choice: Choice, given: CallerCounts, options: _core.Options) -> Choice:
    """Reads an ambiguous stream's chunks as incremental if the rows fit that exactly, and else as cumulative."""
    other = choice.if_incremental
    if other is None or choice.payload is None:
        return choice
    given_prompt, _, start = given
    prompt_len = choice.own_prompt_len if given_prompt is None else given_prompt
    if prompt_len is None or not isinstance(other.completion_len, int):
        return choice
    source = to_source(choice.payload, choice.field, options)
    return other if _core.fits_exactly(source, (prompt_len, other.completion_len, start)) else choice


def _counts(choice: Choice, given: CallerCounts) -> tuple[int | None, int | None]:
    """The token counts that the reply states. A damaged one is an error unless the caller gave that count."""
    given_prompt, given_completion, _ = given
    prompt_len, completion_len = choice.prompt_len, choice.completion_len
    if isinstance(prompt_len, FormatError):
        if given_prompt is None:
            raise copy(prompt_len)
        prompt_len = None
    if isinstance(completion_len, FormatError):
        if given_completion is None:
            raise copy(completion_len)
        completion_len = None
    return prompt_len, completion_len
