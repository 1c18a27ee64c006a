"""Routing as one JSON value, for servers, proxies and tests."""

from typing import Any, Literal

from .. import _core
from .._model.layout import MoeLayout
from .._model.payload import Payload, to_source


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
