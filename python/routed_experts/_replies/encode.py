"""Routing as one JSON value, for servers, proxies and tests."""

from typing import Any, Literal

from .. import _core
from .._model.layout import MoeLayout
from .._model.payload import Payload, to_source


def encode(
    routing: Payload, form: Literal["int16", "vllm", "prime", "sglang", "nemo"], *, layout: MoeLayout | None = None
) -> Any:
    """Write `routing` in a wire form: a dict for "int16" and "prime", else a str.

    Only "prime" carries `start`. Filler is left out, except by "nemo", which needs `padding == 1`.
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
