"""Single payloads, for code that takes replies apart itself, or writes them."""

from contextlib import suppress
from typing import Any, Literal, Unpack

from numpy.typing import DTypeLike

from .. import _core
from .._values.errors import AlignmentError, LimitError, RoutingError
from .._values.layout import MoeLayout
from .._values.options import DecodeKeywords
from .._values.routing import RoutedExperts, wrap
from .sources import Payload, to_source


def decode(
    payload: Payload,
    *,
    layout: MoeLayout | None = None,
    dtype: DTypeLike = "int16",
    threads: int | None = None,
    max_bytes: int = 4 << 30,
) -> RoutedExperts:
    """Decodes one payload to the rows as they were sent. No token count is checked, and no filler is added.

    Args:
        payload: The value of a reply's routing field in any form, an integer array, a `RoutedExperts` or its dump.
        layout: Gives SGLang's form its shape, and bounds the ids of every form.
        dtype: "int16", or "uint8" for half the memory.
        threads: The most threads to use. By default that follows the size and the idle cores.
        max_bytes: The largest result to allocate.

    Returns:
        The rows, with the `start` and `padding` that the payload states.

    Raises:
        FormatError: The payload is in no known form, or is damaged.
        AlignmentError: Its shape does not match `layout`.
        InvalidRoutingError: An expert id is out of range.
        LimitError: The result would be larger than `max_bytes`.

    Example:
        >>> decode({"data": "AQIDBA==", "shape": [2, 1, 2]}).to_numpy().tolist()
        [[[1, 2]], [[3, 4]]]
    """
    options = _core.Options(layout=layout, dtype=dtype, threads=threads, max_bytes=max_bytes)
    return wrap(_core.decode(to_source(payload, "payload", options), options))


def compose_split_routed_experts(
    *,
    prompt_routed_experts: Payload | None,
    completion_routed_experts: Payload | None,
    prompt_len: int,
    completion_len: int,
    **options: Unpack[DecodeKeywords],
) -> RoutedExperts | None:
    """Joins routing that came in two parts, the prompt's and the completion's, and adds the last token's filler.

    Args:
        prompt_routed_experts: A payload with one row for each prompt token.
        completion_routed_experts: A payload with one row for each completion token but the last. It is ignored if
            `completion_len` is 1.
        prompt_len: The number of prompt tokens.
        completion_len: The number of completion tokens.
        **options: As for `from_response`.

    Returns:
        One row for each token, or None if both parts are None.

    Raises:
        AlignmentError: A part has the wrong number of rows, or the two differ in layers or top_k.
        MissingRoutingError: A part that is needed is None, and `on_missing` is not "fill".
        RoutingError: Any error of `decode`.
    """
    checked = _core.Options(**options)
    if prompt_routed_experts is None and completion_routed_experts is None:
        return None
    parts = split_sources(
        prompt_routed_experts, completion_routed_experts, "completion_routed_experts", completion_len, checked
    )
    return wrap(_core.compose(*parts, (prompt_len, completion_len, 0), checked))


def split_sources(
    prompt: Payload | None, completion: Payload | None, field: str, completion_len: int | None, options: _core.Options
) -> tuple[_core.Source | None, _core.Source | None]:
    """The two parts of the split form as the core reads them. `field` is the name of the second."""
    first = None if prompt is None else to_source(prompt, "prompt_routed_experts", options)
    if completion is not None and completion_len != 1:
        return first, to_source(completion, field, options, like=first)
    if first is None:
        # A completion of one token has no rows, so its part may be anything. If it is valid, it at least has a shape.
        with suppress(RoutingError):
            return None, to_source(completion, field, options)
    return first, None


def slice_routed_experts(payload: Payload, end: int, *, layout: MoeLayout | None = None) -> RoutedExperts:
    """The rows of the positions below `end`.

    Args:
        payload: Anything that `decode` takes.
        end: A position in the whole sequence, not a row number: the two differ if the routing starts late.
        layout: As for `decode`.

    Returns:
        A view, if `payload` is a `RoutedExperts`. Otherwise only those rows are decoded.

    Raises:
        AlignmentError: `end` is negative, or past the last row.
        RoutingError: Any error of `decode`.
    """
    options = _core.Options(layout=layout, max_seq_len=_position(end))
    source = to_source(payload, "payload", options)
    last = source.start + source.shape[0]
    if end > last:
        problem = f"end must be at most {last}, where the routing ends, got {end}"
        raise AlignmentError(problem, field="end", expected=last, got=int(end))
    if isinstance(payload, RoutedExperts):
        return payload[: max(0, int(end) - payload.start)]
    return wrap(_core.decode(source, options))


def _position(end: int) -> int:
    try:
        return _core.count(end, "end")
    except LimitError as error:  # such an end is past the last row too
        raise AlignmentError(str(error), field="end", got=int(end)) from None


def encode(
    routing: Payload, form: Literal["int16", "vllm", "prime", "sglang", "nemo"], *, layout: MoeLayout | None = None
) -> Any:
    """Writes routing as one JSON value in a server's form, for servers, proxies and tests.

    Args:
        routing: A `RoutedExperts`, or anything else that `decode` takes.
        form: Only "prime" carries `start`. Filler is left out, except by "nemo", which needs `padding == 1`.
            "int16" is one part of the split form.
        layout: Makes the width of the ids follow the number of experts, and not the largest id.

    Returns:
        A dict for "int16" and "prime", and a str for the others.

    Raises:
        RoutingError: The form is unknown, or cannot hold this routing, as "vllm" cannot hold a missing row.

    Example:
        >>> encode([[[1, 2]], [[3, 4]]], "prime")
        {'data': 'AQIDBA==', 'shape': [2, 1, 2], 'start': 0, 'dtype': 'uint8'}
    """
    options = _core.Options(layout=layout)
    source = to_source(routing, "routing", options)
    text, shape, dtype = _core.encode(source, form, options)
    if form == "int16":
        return {"encoding": "base64", "dtype": dtype, "shape": list(shape), "data": text}
    if form == "prime":
        # The renderers package finds the payload by its first bytes, so `data` comes first.
        return {"data": text, "shape": list(shape), "start": source.start, "dtype": dtype}
    return text
