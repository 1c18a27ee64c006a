"""From one choice to its token-aligned routing: which token counts to trust, and what to advise if they fail.

The core checks rows against the counts that it is given. The checks here need to know where those counts came from.
"""

from contextlib import suppress

from .. import _core
from .._core import Source
from .._model.errors import AlignmentError, FormatError
from .._model.options import Options
from .._model.payload import Payload, to_source
from .._model.routing import RoutedExperts, wrap
from .choices import Choice
from .payloads import compose

Lengths = tuple[int, int, int | None]
"""The prompt's length, the completion's length and the requested start."""

# Speculative decoding adds a few rows, and SGLang's Kimi K3 chat leaves 3 prompt tokens out of its count.
_MAX_SURPLUS = 32
_MAX_UNCOUNTED = 3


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


def fits_exactly(source: Source, lengths: Lengths) -> bool:
    """Whether the rows run to the last forward pass, from the start or from position 0, with none to spare."""
    prompt_len, completion_len, start = lengths
    rows, origin = source.shape[0] - source.padding, source.start or start or 0
    ends = (prompt_len + completion_len - 1, prompt_len + max(completion_len - 1, 0))
    return rows in ends or origin + rows in ends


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
    allows_surplus = options.get("allow_surplus")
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
    if source is not None:
        if asked[0] is not None:
            _check_against_stated_prompt(choice, source, lengths)
        if allows_surplus:
            _check_shapeless_surplus(choice, source, lengths)
    try:
        if source is None:
            return compose(prompt, payload, field, lengths, settings)
        return wrap(_core.decode_reply(source, lengths, settings))
    except AlignmentError as error:
        if is_unconfirmed:
            raise _advising(error, "prompt_len", ". The reply may have summed the lengths of several prompts") from None
        if source is None:
            raise choice.blame_chunks(field) or error from None
        _check_shapeless_surplus(choice, source, lengths)
        if error.remedy != "allow_surplus":
            raise
        raise _explain_surplus(error, choice, source) from None


def _check_against_stated_prompt(choice: Choice, source: Source, lengths: Lengths) -> None:
    """The caller may overrule the reply's prompt length only if the rows bear the caller out."""
    try:
        stated = choice.prompt_len()
    except FormatError:  # the caller's length stands in for a damaged one
        return
    given, completion_len = _core.count(lengths[0], "prompt_len"), _core.count(lengths[1], "completion_len")
    if not stated or stated == given:  # some proxies state 0 for a count that they do not know
        return
    start = None if lengths[2] is None else _core.count(lengths[2], "start")
    # With a start, both lengths can fit: one as the rows from the start, the other as a whole reply.
    may_be_understated = stated < given and choice.prompt_ids() is None
    fits_stated = completion_len > 0 and fits_exactly(source, (stated, completion_len, start))
    if not fits_exactly(source, (given, completion_len, start)) or (fits_stated and not may_be_understated):
        raise AlignmentError(
            f"the reply states {stated} prompt tokens, but {given} were given, "
            f"and the {source.shape[0] - source.padding} rows of {source.field} do not confirm {given}",
            field="prompt_len",
            expected=stated,
            got=given,
        )


def _check_shapeless_surplus(choice: Choice, source: Source, lengths: Lengths) -> None:
    """Text without a shape reads as too many rows if the layout is too small, and those rows are scrambled."""
    if source.form != "sglang":
        return
    prompt_len, completion_len = _core.count(lengths[0], "prompt_len"), _core.count(lengths[1], "completion_len")
    with suppress(FormatError):  # a caller may pass a shorter completion_len to cut the routing
        completion_len = max(completion_len, choice.completion_len() or 0)
    start = 0 if lengths[2] is None else _core.count(lengths[2], "start")
    whole = prompt_len + max(completion_len - 1, 0)
    rows, layers, top_k = source.shape
    expected = whole - start
    # A count near the whole one may come from a server that ignored the start. The core judges that.
    if expected >= 0 and rows - expected > _MAX_SURPLUS and not 0 <= rows - whole <= _MAX_SURPLUS:
        raise AlignmentError(
            f"{source.field}: expected {expected} rows, got {rows} when read as {layers} layers and top_k {top_k}. "
            f"Speculative decoding adds at most {_MAX_SURPLUS}, so the layout or the token counts are wrong",
            field=source.field,
            expected=expected,
            got=rows,
            remedy="layout",
        )


def _explain_surplus(error: AlignmentError, choice: Choice, source: Source) -> AlignmentError:
    """Dropping the last rows is right only if they are the ones in excess, so name the other causes."""
    rows, layers, _ = source.shape
    expected = error.expected
    if source.form == "sglang" and rows - expected > _MAX_UNCOUNTED and expected and rows * layers % expected == 0:
        return _advising(error, "layout", f", which is exactly {expected} rows of {rows * layers // expected} layers")
    if rows - expected > _MAX_SURPLUS:
        return _advising(error, None, ", which is more than speculative decoding adds")
    return error if choice.prompt_ids() else _advising(error, "surplus_or_prompt_len")


def _advising(error: AlignmentError, remedy: str | None, more: str = "") -> AlignmentError:
    return AlignmentError(
        error.problem + more, field=error.field, expected=error.expected, got=error.got, remedy=remedy
    )


def _unknown_lengths(index: int, prompt_len: int | None, completion_len: int | None) -> AlignmentError:
    unknown = "completion_len" if prompt_len is not None else "prompt_len" if completion_len is not None else None
    what = {"prompt_len": "prompt ", "completion_len": "completion ", None: ""}[unknown]
    return AlignmentError(
        f"the reply does not say how many {what}tokens choice {index} has", field=unknown, remedy=unknown or "lengths"
    )
