"""Replies of any length at 48 layers x top-8, built from Granite's routing without this package."""

import base64
import io
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle, islice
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


def group_body(samples: list[Sample]) -> bytes:
    """vLLM's chat reply with one choice for each sample of a `group`."""
    texts, choices = _token_texts("granite")[:COMPLETION], []
    for index, sample in enumerate(samples):
        assert sample.logprobs is not None
        choice = _chat_choice(index, sample.token_ids[PROMPT:].tolist(), texts, sample.logprobs[PROMPT:].tolist())
        choices.append(choice | {"routed_experts": _npy_text(np.asarray(sample.routing)[:-1])})
    prompt = samples[0].token_ids[:PROMPT].tolist()
    return compact(
        {"id": "chatcmpl-8d2283ea", "object": "chat.completion", "choices": choices, "prompt_token_ids": prompt}
    )


@dataclass
class Reply:
    """With `logprobs`, half of the tokens are sampled, and come with their text. Without, a quarter are."""

    form: str
    tokens: int
    logprobs: bool = False
    script: str = "granite"

    @property
    def prompt_len(self) -> int:
        return self.tokens // 2 if self.logprobs else self.tokens * 3 // 4

    @cached_property
    def expected(self) -> NDArray[np.int16]:
        ids = routing(self.tokens)
        ids[-1] = 0
        return ids

    @cached_property
    def token_ids(self) -> list[int]:
        return np.resize(np.load(_DATA / "granite_token_ids.npy"), self.tokens).tolist()

    @cached_property
    def values(self) -> list[float]:
        """Float32 logprobs from -1e-6 to -10, which spell out as long as a server's do."""
        exponents = np.random.default_rng(0).triangular(-6, -0.5, 1, self.tokens - self.prompt_len)
        return (-(10**exponents)).astype(np.float32).tolist()

    @cached_property
    def body(self) -> bytes:
        prompt_len, rows = self.prompt_len, self.expected[:-1]
        prompt, sampled = self.token_ids[:prompt_len], self.token_ids[prompt_len:]
        texts = list(islice(cycle(_token_texts(self.script)), prompt_len, self.tokens)) if self.logprobs else []
        usage = {"prompt_tokens": prompt_len, "completion_tokens": len(sampled)}
        if self.form == "sglang":
            meta_info = {"id": "b2f5ff47", "finish_reason": {"type": "stop", "matched": 0}, **usage}
            if self.logprobs:
                triples = [[value, token, None] for value, token in zip(self.values, sampled, strict=True)]
                meta_info |= {"output_token_logprobs": triples, "output_token_logprobs_length": len(triples)}
            meta_info |= {"cached_tokens": 0, "routed_experts": _text(rows.astype("<i4").tobytes())}
            return compact({"text": "".join(texts), "output_ids": sampled, "meta_info": meta_info})

        choice = _chat_choice(0, sampled, texts, self.values)
        reply = {"id": "chatcmpl-8d2283ea", "object": "chat.completion", "model": "moe", "choices": [choice]}
        reply |= {"usage": usage, "prompt_token_ids": prompt}
        if self.form == "split":
            reply["prompt_routed_experts"] = _part(rows[:prompt_len])
            choice["routed_experts"] = _part(rows[prompt_len:])
        else:
            choice["routed_experts"] = _npy_text(rows)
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
def reply(form: str, tokens: int, logprobs: bool = False, script: str = "granite") -> Reply:
    return Reply(form, tokens, logprobs, script)


def _token_texts(script: str) -> list[str]:
    """Granite's own tokens, or as many with every letter in Chinese or an escape after every word."""
    texts: list[str] = json.loads((_DATA / "granite_tokens.json").read_bytes())
    if script == "chinese":
        return ["".join(chr(0x4E00 + 37 * ord(letter) % 20_000) for letter in text[::3]) for text in texts]
    if script == "escapes":
        return [text + '\n"\\\x1b'[len(text) % 4] for text in texts]
    return texts


def age_allocator() -> None:
    """Once glibc has seen a large block freed, as in any long-running client, it keeps such blocks for reuse."""
    np.empty(31 << 20, np.uint8)


def pacing(tokens: int) -> dict[str, int]:
    """Caches and vector units take about 0.2 ms to warm, so a short call's time would depend on who ran before it."""
    return {"rounds": 101, "lead_in": 8} if tokens <= 2_048 else {"rounds": 21 if tokens <= 32_768 else 7}


def touch_memory() -> None:
    """A virtual machine is several times slower on memory that it has not touched lately."""
    np.ones(2 << 30, np.uint8)


def compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def _chat_choice(index: int, sampled: list[int], texts: list[str], values: list[float]) -> dict[str, Any]:
    entries = [
        {"token": text, "logprob": value, "bytes": list(text.encode()), "top_logprobs": []}
        for text, value in zip(texts, values, strict=False)
    ]
    choice: dict[str, Any] = {"index": index, "message": {"role": "assistant", "content": "".join(texts)}}
    return choice | {
        "logprobs": {"content": entries} if entries else None,
        "finish_reason": "stop",
        "token_ids": sampled,
    }


def _npy_text(rows: NDArray[np.int16]) -> str:
    file = io.BytesIO()
    np.save(file, rows.astype(np.uint8))
    return _text(file.getvalue())


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _part(rows: NDArray[np.int16]) -> dict[str, Any]:
    return {"encoding": "base64", "dtype": "int16", "shape": list(rows.shape), "data": _text(rows.tobytes())}
