"""Checks for rows that fit the token counts by accident, and advice that cannot lead to shifted rows.

The core checks rows against the counts that it is given. The checks here need to know where those counts came from.
"""

from collections.abc import Callable
from contextlib import suppress

from .. import _core
from .._core import Source
from .._model.errors import AlignmentError, FormatError
from .choice import Choice

Lengths = tuple[int, int, int | None]
"""The prompt's length, the completion's length and the requested start."""

# Speculative decoding adds a few rows, and SGLang's Kimi K3 chat leaves 3 prompt tokens out of its count.
_MAX_SURPLUS = 32
_MAX_UNCOUNTED = 3


def fits_exactly(source: Source, lengths: Lengths) -> bool:
    """Whether the rows run to the last forward pass, from the start or from position 0, with none to spare."""
    prompt_len, completion_len, start = lengths
    rows, origin = source.shape[0] - source.padding, source.start or start or 0
    ends = (prompt_len + completion_len - 1, prompt_len + max(completion_len - 1, 0))
    return rows in ends or origin + rows in ends


def check_against_stated_prompt(choice: Choice, recognise: Callable[[], Source], lengths: Lengths) -> None:
    """The caller may overrule the reply's prompt length only if the rows, which `recognise` gives, confirm it."""
    try:
        stated = choice.prompt_len()
    except FormatError:  # the caller's length stands in for a damaged one
        return
    given, completion_len, start = _checked(lengths)
    if not stated or stated == given:  # some proxies state 0 for a count that they do not know
        return
    source = recognise()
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


def check_against_stated_completion(choice: Choice, source: Source, lengths: Lengths, allows_surplus: bool) -> None:
    """A `completion_len` below the reply's own cuts the routing. That must not change where the rows seem to begin."""
    try:
        stated = choice.completion_len()
    except FormatError:
        return
    prompt_len, given, start = _checked(lengths)
    if stated is None or given >= stated:
        return
    rows, origin = source.shape[0] - source.padding, source.start or start or 0
    if fits_exactly(source, (prompt_len, given, start)):
        is_shifted = origin > 0 and given > 0 and fits_exactly(source, (prompt_len, stated, start))
    else:
        is_shifted = allows_surplus and source.form != "split" and origin + rows < prompt_len + stated - 1
    if is_shifted:
        raise AlignmentError(
            f"the reply states {stated} completion tokens, but {given} were given, "
            f"and the {rows} rows of {source.field} do not confirm {given}",
            field="completion_len",
            expected=stated,
            got=given,
        )


def check_shapeless_surplus(choice: Choice, source: Source, lengths: Lengths) -> None:
    """Text without a shape reads as too many rows if the layout is too small, and those rows are scrambled."""
    if source.form != "sglang":
        return
    prompt_len, completion_len, start = _checked(lengths)
    with suppress(FormatError):  # a caller may pass a shorter completion_len to cut the routing
        completion_len = max(completion_len, choice.completion_len() or 0)
    whole = prompt_len + max(completion_len - 1, 0)
    rows, layers, top_k = source.shape
    expected = whole - (start or 0)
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


def explain_surplus(error: AlignmentError, choice: Choice, source: Source) -> AlignmentError:
    """Dropping the last rows is right only if they are the ones in excess, so name the other causes."""
    rows, layers, _ = source.shape
    expected = error.expected
    if source.form == "sglang" and rows - expected > _MAX_UNCOUNTED and expected and rows * layers % expected == 0:
        return advising(error, "layout", f", which is exactly {expected} rows of {rows * layers // expected} layers")
    if rows - expected > _MAX_SURPLUS:
        return advising(error, None, ", which is more than speculative decoding adds")
    return error if choice.prompt_ids() else advising(error, "surplus_or_prompt_len")


def advising(error: AlignmentError, remedy: str | None, more: str = "") -> AlignmentError:
    return AlignmentError(
        error.problem + more, field=error.field, expected=error.expected, got=error.got, remedy=remedy
    )


def _checked(lengths: Lengths) -> Lengths:
    prompt_len, completion_len, start = lengths
    start = None if start is None else _core.count(start, "start")
    return _core.count(prompt_len, "prompt_len"), _core.count(completion_len, "completion_len"), start
