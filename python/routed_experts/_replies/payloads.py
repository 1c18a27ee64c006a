"""Decoding payloads that the caller has already taken out of a reply."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Unpack

from .. import _core
from .._model.errors import AlignmentError, LimitError, RoutingError
from .._model.layout import MoeLayout
from .._model.options import Options
from .._model.payload import Payload, to_source
from .._model.routing import RoutedExperts, wrap

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def decode(
    payload: Payload,
    *,
    layout: MoeLayout | None = None,
    dtype: DTypeLike = "int16",
    threads: int | None = None,
    max_bytes: int = 4 << 30,
) -> RoutedExperts:
    """Decode one payload to the rows as sent. No token count is checked."""
    options = _core.Options(layout=layout, dtype=dtype, threads=threads, max_bytes=max_bytes)
    return wrap(_core.decode(to_source(payload, "payload", options), options))


def compose_split_routed_experts(
    *,
    prompt_routed_experts: Payload | None,
    completion_routed_experts: Payload | None,
    prompt_len: int,
    completion_len: int,
    **options: Unpack[Options],
) -> RoutedExperts | None:
    """Join P prompt rows, C - 1 completion rows and the last token's filler. None if both parts are None."""
    settings = _core.Options(**options)
    if prompt_routed_experts is None and completion_routed_experts is None:
        return None
    lengths = (prompt_len, completion_len, 0)
    return compose(prompt_routed_experts, completion_routed_experts, "completion_routed_experts", lengths, settings)


def compose(
    prompt: Payload | None,
    completion: Payload | None,
    completion_field: str,
    lengths: tuple[int, int, int | None],
    options: _core.Options,
) -> RoutedExperts:
    first = None if prompt is None else to_source(prompt, "prompt_routed_experts", options)
    second = None
    if completion is not None and lengths[1] != 1:
        second = to_source(completion, completion_field, options, like=first)
    elif first is None:
        # The part is ignored, but it may still lend its shape to a filled prompt.
        with suppress(RoutingError):
            second = to_source(completion, completion_field, options)
    return wrap(_core.compose(first, second, lengths, options))


def slice_routed_experts(payload: Payload, end: int, *, layout: MoeLayout | None = None) -> RoutedExperts:
    """The positions below `end`: a view of a `RoutedExperts`, or just those rows of any other payload."""
    options = _core.Options(layout=layout, max_seq_len=_position(end))
    source = to_source(payload, "payload", options)
    last = source.start + source.shape[0]
    if end > last:
        raise AlignmentError(f"end must be at most {last}, where the routing ends, got {end}")
    if isinstance(payload, RoutedExperts):
        return payload[: max(0, int(end) - payload.start)]
    return wrap(_core.decode(source, options))


def _position(end: int) -> int:
    try:
        return _core.count(end, "end")
    except LimitError as error:  # such an end is past the last row too
        raise AlignmentError(str(error)) from None
