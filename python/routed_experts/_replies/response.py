"""From a whole reply to token-aligned routing."""

from typing import Any, Unpack

from .. import _core
from .._model.errors import AlignmentError, MissingRoutingError
from .._model.options import Options
from .._model.payload import to_source
from .._model.routing import RoutedExperts, wrap
from .body import BODY_TYPES, parse
from .choice import Choice
from .payloads import compose

HOW_TO_ENABLE = (
    "Start the server with --enable-return-routed-experts, set return_routed_experts in an SGLang request, "
    "and check that no proxy or router drops the routed_experts field"
)


def from_response(
    response: Any,
    *,
    choice: int = 0,
    start: int | None = None,
    prompt_len: int | None = None,
    completion_len: int | None = None,
    required: bool = False,
    **options: Unpack[Options],
) -> RoutedExperts | None:
    """One row for each position from `start` to the end of a choice, checked against the token counts.

    `response` is a raw body, parsed JSON, an `openai` SDK object or a renderer result. A reply without
    routing gives None, or `MissingRoutingError` if `required`.
    """
    settings = _core.Options(**options)
    if isinstance(response, BODY_TYPES):
        response = parse(response, settings, routing_only=True)
    found = Choice(response, choice)
    prompt, (field, payload) = found.prompt_payload(), found.payload()
    if prompt is None and payload is None:
        if required:
            raise no_routing(choice)
        return None

    if prompt_len is None:
        prompt_len = found.prompt_len()
    if completion_len is None:
        completion_len = found.completion_len()
    # A sum over prompts is too long, so an exact count of every row can confirm that there was only one.
    is_unconfirmed = prompt_len is None and not (
        start or options.get("allow_surplus") or options.get("on_missing") == "fill"
    )
    if is_unconfirmed:
        prompt_len = found.usage_prompt_len()
    if prompt_len is None or completion_len is None:
        raise _unknown_lengths(choice, prompt_len, completion_len)

    lengths = (prompt_len, completion_len, start)
    try:
        if prompt is not None:
            return compose(prompt, payload, field, lengths, settings)
        return wrap(_core.decode_reply(to_source(payload, field, settings), lengths, settings))
    except AlignmentError as error:
        if is_unconfirmed:
            raise AlignmentError(
                f"{error.problem}. The reply may have summed the lengths of several prompts", remedy="prompt_len"
            ) from None
        raise


def no_routing(choice: int) -> MissingRoutingError:
    return MissingRoutingError(f"the reply has no routing for choice {choice}. {HOW_TO_ENABLE}")


def _unknown_lengths(choice: int, prompt_len: int | None, completion_len: int | None) -> AlignmentError:
    remedy = "completion_len" if prompt_len is not None else "prompt_len" if completion_len is not None else "lengths"
    return AlignmentError(f"the reply does not say how many tokens choice {choice} has", remedy=remedy)
