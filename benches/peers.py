"""What a careful Python programmer would write instead. Unlike this package, none of these checks the ids' range."""

import base64
import json
import math
from collections.abc import AsyncIterable, Callable
from typing import Any

import jiter
import msgspec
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


def _plain_routing(form: str, reply: Any) -> Ids:
    """`b64decode` without validation, which is the standard library's default and faster mode."""
    parts = _parts(form, reply, lambda text, validate: base64.b64decode(text))
    return np.concatenate([*parts, np.zeros((1, *ROW), np.int16)], dtype=np.int16, casting="unsafe")


def _cut_texts(form: str, body: bytes, choices: int = 1) -> tuple[list[memoryview], bytes]:
    """Finds the routing texts by their key. Gives them last first, as the split form needs, and the other JSON."""
    key, view = KEYS[form], memoryview(body)
    texts, rest, end = [], [], 0
    for _ in range(choices + (form == "split")):
        start = body.find(key, end) + len(key)
        rest.append(view[end:start])
        end = body.find(b'"', start)
        texts.append(view[start:end])
    return texts[::-1], b"".join([*rest, view[end:]])


def find_and_decode(form: str, body: bytes) -> Ids:
    """Parses only the JSON around the text, and decodes in blocks that stay in cache."""
    texts, rest = _cut_texts(form, body)
    jiter.from_json(rest)
    return decode_in_blocks(form, texts)


def group_routing(body: bytes, outs: list[Ids | None]) -> list[Ids]:
    """The routing of each of vLLM's choices, and nothing else: the JSON is not parsed, and no rows are shared."""
    texts = reversed(_cut_texts("vllm", body, len(outs))[0])
    return [decode_in_blocks("vllm", [text], out) for text, out in zip(texts, outs, strict=True)]


def group_routing_as_sent(body: bytes, choices: int) -> list[Ids]:
    """Less work still: the ids stay uint8, and get no row for the last token."""
    files = [pybase64.b64decode(text, validate=True) for text in reversed(_cut_texts("vllm", body, choices)[0])]
    return [np.frombuffer(file, np.uint8, offset=10 + file[8] + 256 * file[9]).reshape(-1, *ROW) for file in files]


class _Entry(msgspec.Struct, gc=False):
    logprob: float


class _Triple(msgspec.Struct, array_like=True, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Entry]


class _Choice(msgspec.Struct):
    token_ids: list[int]
    logprobs: _Logprobs


class _Chat(msgspec.Struct):
    choices: list[_Choice]
    prompt_token_ids: list[int]


class _MetaInfo(msgspec.Struct):
    output_token_logprobs: list[_Triple]


class _Generated(msgspec.Struct):
    output_ids: list[int]
    meta_info: _MetaInfo


_CHAT, _GENERATED = msgspec.json.Decoder(_Chat), msgspec.json.Decoder(_Generated)


def msgspec_sample(form: str, body: bytes, prompt: Ids | None) -> tuple[Ids, Ids, Ids]:
    """Token ids, logprobs and routing. Only the wanted fields are decoded. SGLang does not repeat the `prompt`."""
    texts, rest = _cut_texts(form, body)
    if prompt is not None:
        generated = _GENERATED.decode(rest)
        sampled, entries = generated.output_ids, generated.meta_info.output_token_logprobs
        tokens = np.concatenate([prompt, np.fromiter(sampled, np.int32, len(sampled))])
    else:
        chat = _CHAT.decode(rest)
        ids, entries = chat.prompt_token_ids + chat.choices[0].token_ids, chat.choices[0].logprobs.content
        tokens = np.fromiter(ids, np.int32, len(ids))
    logprobs = np.fromiter([entry.logprob for entry in entries], np.float32, len(entries))
    return tokens, logprobs, decode_in_blocks(form, texts)


def frameworks_sample(form: str, body: bytes, prompt: Ids | None) -> tuple[Ids, Ids, Ids]:
    """The same job as the frameworks do it today."""
    reply = json.loads(body)
    if prompt is not None:
        tokens = np.concatenate([prompt, reply["output_ids"]])
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    else:
        tokens = np.array(reply["prompt_token_ids"] + reply["choices"][0]["token_ids"])
        logprobs = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    return tokens, np.array(logprobs, np.float32), _plain_routing(form, reply)


def decode_in_blocks(form: str, texts: list[Any], out: Ids | None = None) -> Ids:
    dtype, header = np.dtype(WIRE_TYPES[form]), 0
    if form == "vllm":
        header = 10 + int.from_bytes(pybase64.b64decode(texts[0][:16])[8:10], "little")
    row_ids = math.prod(ROW)
    rows = sum((len(text) // 4 * 3 - header) // dtype.itemsize // row_ids for text in texts)
    out, done = np.empty((rows + 1) * row_ids, np.int16) if out is None else out, 0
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
