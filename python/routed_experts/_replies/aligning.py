"""From one choice to its token-aligned routing. Every way of reading a reply ends here."""

from functools import partial

from .. import _core
from .._model.errors import AlignmentError, FormatError
from .._model.options import Options
from .._model.payload import Payload, to_source
from .._model.routing import RoutedExperts, wrap
from . import doubts
from .choice import Choice
from .payloads import compose
from .places import PROMPT_PAYLOAD


def routing_of(
    choice: Choice,
    asked: tuple[int | None, int | None, int | None],
    required: bool,
    options: Options,
    settings: _core.Options,
) -> RoutedExperts | None:
    """`asked` is the caller's `(prompt_len, completion_len, start)`, and `settings` is `options` once checked."""
    prompt, (field, payload) = choice.prompt_payload(), choice.payload()
    if prompt is not None or payload is not None:
        try:
            return _align(choice, prompt, field, payload, asked, options, settings)
        except (AlignmentError, FormatError):
            if not choice.is_aborted(payload):
                raise
    choice.explain_absence(required=required)
    return None


def _align(
    choice: Choice,
    prompt: Payload | None,
    field: str,
    payload: Payload | None,
    asked: tuple[int | None, int | None, int | None],
    options: Options,
    settings: _core.Options,
) -> RoutedExperts:
    prompt_len, completion_len, start = asked
    allows_surplus = options.get("allow_surplus", False)
    if prompt_len is None:
        prompt_len = choice.prompt_len()
    # A sum over prompts is too long, so an exact count of every row can confirm that there was only one.
    is_unconfirmed = prompt_len is None and not (start or allows_surplus or options.get("on_missing") == "fill")
    if is_unconfirmed:
        prompt_len = choice.usage_prompt_len()
    source = None
    if prompt is None and prompt_len is not None:
        source = to_source(payload, field, settings)
        choice.match_rows(source, start, prompt_len, completion_len)
    if completion_len is None:
        completion_len = choice.completion_len()
    if prompt_len is None or completion_len is None:
        raise _unknown_lengths(choice.index, prompt_len, completion_len)

    lengths = (prompt_len, completion_len, start)
    if source is None:
        if asked[0] is not None:  # the prompt part has the rows of a reply with one sampled token
            recognise = partial(to_source, prompt, PROMPT_PAYLOAD, settings)
            doubts.check_against_stated_prompt(choice, recognise, (prompt_len, 1, start))
    else:
        if asked[0] is not None:
            doubts.check_against_stated_prompt(choice, lambda: source, lengths)
        if asked[1] is not None:
            doubts.check_against_stated_completion(choice, source, lengths, allows_surplus)
        if allows_surplus:
            doubts.check_shapeless_surplus(choice, source, lengths)
    try:
        if source is None:
            return compose(prompt, payload, field, lengths, settings)
        return wrap(_core.decode_reply(source, lengths, settings))
    except AlignmentError as error:
        if is_unconfirmed:
            raise doubts.advising(
                error, "prompt_len", ". The reply may have summed the lengths of several prompts"
            ) from None
        if source is None:
            raise choice.blame_chunks(field) or error from None
        doubts.check_shapeless_surplus(choice, source, lengths)
        if error.remedy != "allow_surplus":
            raise
        raise doubts.explain_surplus(error, choice, source) from None


def _unknown_lengths(index: int, prompt_len: int | None, completion_len: int | None) -> AlignmentError:
    unknown = "completion_len" if prompt_len is not None else "prompt_len" if completion_len is not None else None
    what = {"prompt_len": "prompt ", "completion_len": "completion ", None: ""}[unknown]
    return AlignmentError(
        f"the reply does not say how many {what}tokens choice {index} has", field=unknown, remedy=unknown or "lengths"
    )
