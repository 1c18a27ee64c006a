"""Moves verifiers' model clients onto aiohttp, whose HTTP parser is written in C. These hooks only save time."""

import warnings
from functools import partial
from importlib import import_module
from typing import Any

from ._hooks import Function, Hook
from ._v1 import CLIENT

_CHUNK_BYTES = 1 << 20


def hooks(legacy_package: str | None) -> list[Hook]:
    try:
        http_client = import_module("httpx_aiohttp").HttpxAiohttpClient
    except ImportError as error:
        raise ImportError("the aiohttp transport needs one more package: pip install httpx-aiohttp") from error
    v1 = Hook(CLIENT, "TrainClient.__init__", partial(_init_train_client, http_client), positional=2)
    if legacy_package is None:
        return [v1]
    return [v1, Hook(f"{legacy_package}.utils.client_utils", "setup_openai_client", partial(_make_sdk, http_client))]


def _init_train_client(http_client: type, original: Function, train_client: Any, *args: Any, **kwargs: Any) -> None:
    original(train_client, *args, **kwargs)
    # The attribute that holds the SDK client has had several names.
    sdk_type = import_module("openai").AsyncOpenAI
    sdks = {name: value for name, value in vars(train_client).items() if isinstance(value, sdk_type)}
    if not sdks:
        _warn("it holds no AsyncOpenAI")
    for name, sdk in sdks.items():
        setattr(train_client, name, _on_aiohttp(sdk, http_client))


def _make_sdk(http_client: type, original: Function, *args: Any, **kwargs: Any) -> Any:
    return _on_aiohttp(original(*args, **kwargs), http_client)


def _on_aiohttp(sdk: Any, http_client: type) -> Any:
    """A copy of the OpenAI client that uses aiohttp. The old one has not connected yet, so it needs no closing."""
    import httpx

    try:
        old = sdk._client
        if isinstance(old, http_client):
            return sdk
        pool = old._transport._pool
        limits = httpx.Limits(
            max_connections=pool._max_connections,
            max_keepalive_connections=pool._max_keepalive_connections,
            keepalive_expiry=pool._keepalive_expiry,
        )
        hooks = {**old.event_hooks, "response": [_read_in_bulk, *old.event_hooks["response"]]}
        new = http_client(
            timeout=old.timeout,
            headers=old.headers,
            follow_redirects=old.follow_redirects,
            limits=limits,
            event_hooks=hooks,
        )
        return sdk.with_options(http_client=new)
    except (AttributeError, TypeError) as error:
        _warn(repr(error))
        return sdk


def _warn(reason: str) -> None:
    # Python shows a warning from one line once, however many clients are made.
    warnings.warn(f"routed-experts leaves a verifiers client on its own transport: {reason}", RuntimeWarning, 1)


async def _read_in_bulk(response: Any) -> None:
    """httpx-aiohttp reads 16 KiB at a time, which costs a third more CPU on a long reply, and has no setting."""
    stream: Any = getattr(response.stream, "_stream", None)
    if hasattr(stream, "CHUNK_SIZE"):
        stream.CHUNK_SIZE = _CHUNK_BYTES
