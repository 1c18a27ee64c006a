"""What a careful Python programmer would write instead. Unlike this package, none of these checks the ids' range."""

import base64
import json
import math
from collections.abc import AsyncIterable, Callable
from typing import Any

import jiter
import numpy as np
import pybase64
from numpy.typing import NDArray

ROW = (48, 8)
BLOCK = 256 << 10
KEYS = {"split": b'"data":"', "vllm": b'"routed_experts":"', "sglang": b'"routed_experts":"'}
WIRE_TYPES = {"split": "<i2", "vllm": "u1", "sglang": "<i4"}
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


def frameworks_today(form: str, body: bytes) -> Ids:
    """`json.loads` and `b64decode`, without validation, which is the standard library's default and faster mode."""
    parts = _parts(form, json.loads(body), lambda text, validate: base64.b64decode(text))
    return np.concatenate([*parts, np.zeros((1, *ROW), np.int16)], dtype=np.int16, casting="unsafe")


def find_and_decode(form: str, body: bytes) -> Ids:
    """Finds the text by its key, parses only the rest, and decodes in blocks that stay in cache."""
    key, view = KEYS[form], memoryview(body)
    texts, rest, end = [], [], 0
    for _ in range(2 if form == "split" else 1):
        start = body.find(key, end) + len(key)
        rest.append(view[end:start])
        end = body.find(b'"', start)
        texts.append(view[start:end])
    jiter.from_json(b"".join([*rest, view[end:]]))
    return decode_in_blocks(form, texts[::-1])  # the body has the split form's completion part first


def decode_in_blocks(form: str, texts: list[Any]) -> Ids:
    dtype, header = np.dtype(WIRE_TYPES[form]), 0
    if form == "vllm":
        header = 10 + int.from_bytes(pybase64.b64decode(texts[0][:16])[8:10], "little")
    row_ids = math.prod(ROW)
    rows = sum((len(text) // 4 * 3 - header) // dtype.itemsize // row_ids for text in texts)
    out, done = np.empty((rows + 1) * row_ids, np.int16), 0
    for text in texts:
        for at in range(0, len(text), BLOCK):
            block = pybase64.b64decode(text[at : at + BLOCK], validate=True)
            ids = np.frombuffer(block, dtype, offset=0 if at else header)
            out[done : done + len(ids)] = ids
            done += len(ids)
    out[done:] = 0
    return out.reshape(-1, *ROW)


async def decode_pieces(form: str, pieces: AsyncIterable[bytes], content_length: int) -> Ids:
    """Decodes each piece as it arrives, into an array that is sized by the Content-Length. One text, no escapes."""
    dtype, key, row_ids = np.dtype(WIRE_TYPES[form]), KEYS[form], math.prod(ROW)
    out, done = np.empty(content_length // 4 * 3 // dtype.itemsize + row_ids, np.int16), 0
    rest, carry, state = bytearray(), b"", "before"
    async for piece in pieces:
        if state != "within":
            rest += piece
            if state == "after" or (at := rest.find(key)) < 0 or len(rest) < at + 1024:
                continue
            piece, state = bytes(rest[at + len(key) :]), "within"
            del rest[at + len(key) :]
        text = memoryview(piece)
        if (end := piece.find(b'"')) >= 0:
            rest += text[end:]
            text, state = text[:end], "after"
        # 16 characters hold whole ids of any type. Only the few around a cut are copied.
        lacking = -len(carry) % 16
        if len(text) < lacking and state == "within":
            carry += text
            continue
        whole = len(text) if state == "after" else len(text) - (len(text) - lacking) % 16
        for part in (carry + text[:lacking], text[lacking:whole]):
            data = pybase64.b64decode(part, validate=True)
            header = 10 + int.from_bytes(data[8:10], "little") if form == "vllm" and data and not done else 0
            ids = np.frombuffer(data, dtype, offset=header)
            out[done : done + len(ids)] = ids
            done += len(ids)
        carry = bytes(text[whole:])
    jiter.from_json(bytes(rest))
    out[done : done + row_ids] = 0
    return out[: done + row_ids].reshape(-1, *ROW)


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
