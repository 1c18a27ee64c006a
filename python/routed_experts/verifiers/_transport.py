"""Moves verifiers' model clients onto aiohttp, whose HTTP parser is written in C."""

from functools import partial
from importlib import import_module
from typing import Any

from ._hooks import Function, Hook

_LEGACY_UTILS = "verifiers.legacy.utils.client_utils"
_CHUNK_BYTES = 1 << 20


def hooks(has_legacy_clients: bool) -> list[Hook]:
    try:
        http_client = import_module("httpx_aiohttp").HttpxAiohttpClient
    except ImportError as error:
        raise ImportError("transport='aiohttp' needs one more package: pip install httpx-aiohttp") from error
    v1 = Hook("verifiers.v1.clients.train", "TrainClient.__init__", ("(self, config)",), partial(_init, http_client))
    legacy = Hook(_LEGACY_UTILS, "setup_openai_client", ("(config)",), partial(_setup_openai_client, http_client))
    return [v1, legacy] if has_legacy_clients else [v1]


def _init(http_client: Function, original: Function, train_client: Any, config: Any) -> None:
    original(train_client, config)
    limits = import_module("verifiers.v1.clients.base").DEFAULT_LIMITS
    train_client.client = _moved(train_client.client, http_client, limits)


def _setup_openai_client(http_client: Function, original: Function, config: Any) -> Any:
    import httpx

    endpoint = import_module(_LEGACY_UTILS).resolve_client_config(config)
    limits = httpx.Limits(
        max_connections=endpoint.max_connections, max_keepalive_connections=endpoint.max_keepalive_connections
    )
    return _moved(original(config), http_client, limits)


def _moved(sdk: Any, http_client: Function, limits: Any) -> Any:
    """The same SDK client on another HTTP client. The old one has opened no connection, so needs no closing."""
    old = sdk._client
    new = http_client(
        timeout=old.timeout, headers=old.headers, limits=limits, event_hooks={"response": [_read_in_bulk]}
    )
    return sdk.with_options(http_client=new)


async def _read_in_bulk(response: Any) -> None:
    """httpx-aiohttp hands over 16 KiB at a time, which makes a long reply a third dearer, and has no setting for it."""
    stream: Any = getattr(response.stream, "_stream", None)
    if hasattr(stream, "CHUNK_SIZE"):
        stream.CHUNK_SIZE = _CHUNK_BYTES
