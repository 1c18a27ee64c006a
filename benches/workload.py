"""Replies of any length at 48 layers x top-8, built from Granite's routing without this package."""

import base64
import io
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routed_experts import MoeLayout, RoutedExperts, Sample

LAYOUT = MoeLayout(48, 8, 32)
FORMS = ("split", "vllm", "sglang")
SIZES = (512, 2_048, 8_192, 32_768, 131_072)
PROMPT, COMPLETION = 8_192, 512
DISTINCT_BYTES = (PROMPT + 16 * COMPLETION) * 48 * 8 * 2
_DATA = Path(__file__).parents[1] / "tests" / "data" / "routing"


def routing(rows: int) -> NDArray[np.int16]:
    granite = np.load(_DATA / "granite.npy").astype(np.int16)
    return np.resize(np.concatenate([granite, granite[::-1]], axis=1), (rows, 48, 8))


def group(count: int = 16) -> list[Sample]:
    """Completions of one prompt, each with its own copy of the prompt's rows, as read from whole replies."""
    prompt, random, samples = routing(PROMPT), np.random.default_rng(0), []
    generated = np.arange(PROMPT + COMPLETION) >= PROMPT
    for index in range(count):
        ids = np.concatenate([prompt, prompt[random.integers(0, PROMPT, COMPLETION)]])
        ids[-1] = 0
        tokens = np.r_[:PROMPT, random.integers(0, 49_000, COMPLETION)]
        values = {"generated": generated, "logprobs": np.where(generated, -random.random(len(tokens)), 0)}
        sample = Sample(tokens, RoutedExperts.from_numpy(ids, padding=1), **values)
        samples.append(sample.with_extra(reward=float(index)))
    return samples


@dataclass
class Reply:
    """Three quarters of the tokens are prompt. Token ids are included, and logprobs are not."""

    form: str
    tokens: int

    @cached_property
    def expected(self) -> NDArray[np.int16]:
        ids = routing(self.tokens)
        ids[-1] = 0
        return ids

    @cached_property
    def body(self) -> bytes:
        prompt_len, rows = self.tokens * 3 // 4, self.expected[:-1]
        token_ids = np.resize(np.load(_DATA / "granite_token_ids.npy"), self.tokens).tolist()
        choice: dict[str, Any] = {"index": 0, "finish_reason": "stop", "token_ids": token_ids[prompt_len:]}
        reply = {"object": "chat.completion", "choices": [choice], "prompt_token_ids": token_ids[:prompt_len]}
        if self.form == "split":
            reply["prompt_routed_experts"] = _part(rows[:prompt_len])
            choice["routed_experts"] = _part(rows[prompt_len:])
        elif self.form == "vllm":
            file = io.BytesIO()
            np.save(file, rows.astype(np.uint8))
            choice["routed_experts"] = _text(file.getvalue())
        else:
            counts = {"prompt_tokens": prompt_len, "completion_tokens": self.tokens - prompt_len}
            meta_info = {**counts, "routed_experts": _text(rows.astype("<i4").tobytes())}
            reply = {"text": "", "output_ids": token_ids[prompt_len:], "meta_info": meta_info}
        return compact(reply)

    @cached_property
    def parsed(self) -> Any:
        return json.loads(self.body)

    @property
    def texts(self) -> list[str]:
        if self.form == "sglang":
            return [self.parsed["meta_info"]["routed_experts"]]
        payload = self.parsed["choices"][0]["routed_experts"]
        return [payload] if self.form == "vllm" else [self.parsed["prompt_routed_experts"]["data"], payload["data"]]


@lru_cache(maxsize=1)
def reply(form: str, tokens: int) -> Reply:
    return Reply(form, tokens)


def touch_memory() -> None:
    """A virtual machine is several times slower on memory that it has not touched lately."""
    np.ones(2 << 30, np.uint8)


def compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _part(rows: NDArray[np.int16]) -> dict[str, Any]:
    return {"encoding": "base64", "dtype": "int16", "shape": list(rows.shape), "data": _text(rows.tobytes())}
