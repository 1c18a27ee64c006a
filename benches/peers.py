"""What a careful Python programmer would write instead. Unlike this package, none of these checks the ids' range."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np
import pybase64
from numpy.typing import NDArray

ROW = (48, 8)
Ids = NDArray[Any]


def _parts(form: str, reply: Any, b64decode: Callable[..., bytes]) -> list[Ids]:
    if form == "split":
        payloads = (reply["prompt_routed_experts"], reply["choices"][0]["routed_experts"])
        return [
            np.frombuffer(b64decode(part["data"], validate=True), "<i2").reshape(part["shape"]) for part in payloads
        ]
    if form == "vllm":
        file = b64decode(reply["choices"][0]["routed_experts"], validate=True)
        # Stepping over the header is faster than np.load, which also copies.
        return [np.frombuffer(file, np.uint8, offset=10 + int.from_bytes(file[8:10], "little")).reshape(-1, *ROW)]
    return [np.frombuffer(b64decode(reply["meta_info"]["routed_experts"], validate=True), "<i4").reshape(-1, *ROW)]


def standard_library(form: str, reply: Any) -> Ids:
    # validate=False is the standard library's default, and its faster mode.
    parts = _parts(form, reply, lambda text, validate: base64.b64decode(text))
    return np.concatenate([*parts, np.zeros((1, *ROW), np.int16)], dtype=np.int16, casting="unsafe")


def pybase64_numpy(form: str, reply: Any) -> Ids:
    parts = _parts(form, reply, pybase64.b64decode)
    out = np.empty((sum(map(len, parts)) + 1, *ROW), np.int16)
    row = 0
    for part in parts:
        out[row : row + len(part)] = part
        row += len(part)
    out[row] = 0
    return out


def numpy_pack(samples: list[Ids], out: Ids | None = None) -> Ids:
    if out is None:
        out = np.empty((sum(map(len, samples)), *ROW), np.int32)
    row = 0
    for sample in samples:
        out[row : row + len(sample)] = sample
        row += len(sample)
    return out


def numpy_check(ids: Ids, num_experts: int) -> bool:
    ordered = np.sort(ids, axis=-1)
    return bool(ids.min() >= 0 and ids.max() < num_experts and not (ordered[..., 1:] == ordered[..., :-1]).any())
