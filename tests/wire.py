"""Payloads and replies built with the standard library and numpy alone: the oracle's side of every test."""

import base64
import io
import json
from pathlib import Path

import numpy as np

from routed_experts import MoeLayout

DATA = Path(__file__).parent / "data"
REPLIES = DATA / "replies"
MANIFEST = json.loads((REPLIES / "manifest.json").read_text())
SMALL = MoeLayout(1, 2, 8)
GRANITE = MoeLayout(24, 8, 32)


def rows(count, layout=SMALL, seed=0):
    """Valid routing: distinct ids in each MoE layer, and zeros in the dense ones."""
    scores = np.random.default_rng(seed).random((count, layout.layers, layout.num_experts))
    ids = scores.argsort(axis=-1)[..., : layout.top_k].astype(np.int16)
    ids[:, list(layout.dense_layers)] = 0
    return ids


def one_layer(*pairs):
    return np.array(pairs, np.int16)[:, None]


def with_filler(ids, value=0):
    return np.concatenate([ids, np.full((1, *ids.shape[1:]), value, ids.dtype)])


def b64(data):
    return base64.b64encode(data).decode()


def split(ids):
    return {"encoding": "base64", "dtype": "int16", "shape": list(ids.shape), "data": b64(ids.astype("<i2").tobytes())}


def vllm(ids, dtype="uint8"):
    file = io.BytesIO()
    np.save(file, ids.astype(dtype))
    return b64(file.getvalue())


def prime(ids, dtype="uint8", **more):
    return {"data": b64(ids.astype(dtype).tobytes()), "shape": list(ids.shape), "dtype": dtype, **more}


def sglang(ids):
    return b64(ids.astype("<i4").tobytes())


def nemo(ids, dtype="int16"):
    ids = with_filler(ids.astype(dtype), 1)
    return f"nrlre1:{dtype}:{'x'.join(map(str, ids.shape))}:{b64(ids.tobytes())}"


WHOLE_FORMS = {"vllm": vllm, "prime": prime, "sglang": sglang, "nemo": nemo, "lists": np.ndarray.tolist}


def chat(prompt_len, completion_len, payload=None, prompt=None):
    reply = {"prompt_token_ids": [7] * prompt_len, "choices": [{"index": 0, "token_ids": [9] * completion_len}]}
    if payload is not None:
        reply["choices"][0]["routed_experts"] = payload
    if prompt is not None:
        reply["prompt_routed_experts"] = prompt
    return reply


def body(reply):
    return json.dumps(reply, separators=(",", ":")).encode()


def saved(name):
    return (REPLIES / name).read_bytes()


def expected(name, choice=0):
    """The rows of a saved reply, with the zero filler."""
    return with_filler(np.load(REPLIES / f"{Path(name).stem}.{choice}.npy"))


def assert_rows(routing, ids, *, start=0, padding=0):
    assert (routing.shape, routing.start, routing.padding) == (ids.shape, start, padding)
    np.testing.assert_array_equal(np.asarray(routing), ids)
