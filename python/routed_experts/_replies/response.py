"""From a whole reply to token-aligned routing."""

from typing import Any, Unpack

from .. import _core
from .._model.errors import RoutingError
from .._model.options import DEFAULTS, Options
from .._model.routing import RoutedExperts
from .aligning import routing_of
from .body import BODY_TYPES, parse
from .choices import Choices
from .shortcut import plain_routing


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
    """One choice's routing: a row for each position from `start` on, checked against the token counts.

    For several choices, for the token ids, or for a body that is still arriving, use `read`.

    Args:
        response: A raw body (`bytes` is fastest), parsed JSON, an SDK object or an in-process engine's output.
        choice: The `index` of the choice.
        start: The first position that the request asked for. By default the reply's echo of it, or else 0.
        prompt_len: The number of prompt tokens, if the reply does not state it. One that contradicts the reply
            is accepted only if the number of rows confirms it exactly.
        completion_len: The number of completion tokens, a stop token included, if the reply does not state it.
        required: Whether a reply without routing is an error.
        **options: `layout` (which SGLang's form needs), `dtype`, `max_seq_len`, `pad`, `on_missing`,
            `allow_surplus`, `threads` and `max_bytes`.

    Returns:
        The rows, which end with a filler row for the last token. None only for a reply that has no routing.

    Raises:
        FormatError: `response` is not a reply, is a server's error, or holds routing that cannot be read.
        AlignmentError: The rows do not match the token counts, or a count is unknown.
        MissingRoutingError: Routing is `required` and absent, or the reply holds only another choice's.
        InvalidRoutingError: An expert id is out of range.
        LimitError: The result would be larger than `max_bytes`.

    Example:
        >>> choice = {"token_ids": [7, 8], "routed_experts": [[[0, 1]], [[2, 3]]]}
        >>> from_response({"prompt_token_ids": [6], "choices": [choice]})
        RoutedExperts(shape=(3, 1, 2), dtype='int16', start=0, padding=1)
    """
    settings = _core.Options(**options) if options else DEFAULTS
    asked = (prompt_len, completion_len, start)
    if isinstance(response, BODY_TYPES):
        # Guessing where long routing text ends saves a pass over the body. The outcome, be it a result or an error,
        # stands only if every guess was right.
        guesses: list[_core.Text] = []
        try:
            parsed = parse(response, settings, routing_only=True, guesses=guesses)
            routing = _routing_in(parsed, choice, asked, required, options, settings)
        except RoutingError:
            if _are_right(guesses, settings):
                raise
        else:
            if _are_right(guesses, settings):
                return routing
        response = parse(response, settings, routing_only=True)
    return _routing_in(response, choice, asked, required, options, settings)


def _routing_in(
    parsed: Any,
    choice: int,
    asked: tuple[int | None, int | None, int | None],
    required: bool,
    options: Options,
    settings: _core.Options,
) -> RoutedExperts | None:
    prompt_len, completion_len, start = asked
    is_plain = choice == 0 and prompt_len is None and completion_len is None and not options.get("allow_surplus")
    if is_plain and type(parsed) is dict and (routing := plain_routing(parsed, start, settings)) is not None:
        return routing
    return routing_of(Choices(parsed).pick(choice), asked, required, options, settings)


def _are_right(guesses: list[_core.Text], settings: _core.Options) -> bool:
    for text in guesses:  # noqa: SIM110 (a generator would cost a short reply more than the check does)
        if not text.is_whole(settings):
            return False
    return True
