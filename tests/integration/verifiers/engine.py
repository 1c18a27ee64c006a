"""A loopback inference server with known routing. It encodes with numpy alone, so it checks our codec too."""

import base64
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import wire

SHAPED_FORMS = ["vllm", "prime", "dynamo", "split", "split_lists", "lists", "nemo"]
FORMS = [*SHAPED_FORMS, "sglang"]
CHAT_PROMPT = list(range(300, 311))


@dataclass
class Engine:
    """Tests change these fields between requests."""

    completion: list
    form: str | None = "vllm"
    layers: int = 5
    top_k: int = 2
    num_experts: int = 256
    narrow_below: int = 0  # positions below it use only experts that fit uint8
    missing: tuple = ()  # positions whose row is -1
    honours_start: bool = True
    extra_rows: int = 0
    older_logprobs: bool = False
    rewrite: object = None  # from the body's bytes to those that are sent
    url: str = ""
    requests: list = field(default_factory=list)
    headers: dict = field(default_factory=dict)

    def routing(self, token_ids):
        """A row depends on its token and its position, so that any shift shows."""
        positions = np.arange(len(token_ids))
        seeds = np.array(token_ids, np.int64) * 7 + positions * 13
        ids = seeds[:, None, None] + np.arange(self.layers)[:, None] * 101 + np.arange(self.top_k) * 31
        ids %= self.num_experts
        ids[: self.narrow_below] %= 256
        ids[np.isin(positions, self.missing)] = -1
        return ids

    def reply(self, path, request):
        prompt = request.get("token_ids") or request.get("tokens") or CHAT_PROMPT
        reply, choice = self._envelope(path, prompt)
        settings = request.get("sampling_params", request)
        start = settings.get("routed_experts_prompt_start") or settings.get("routed_experts_start_len") or 0
        start = len(prompt) - 1 if start == -1 else start
        first = start if self.honours_start else 0
        tokens = [*prompt, *self.completion]
        forwarded = len(prompt) + max(0, len(self.completion) - 1)
        rows = self.routing([*tokens, 0, 0, 0])[first : forwarded + self.extra_rows]
        self._add_routing(reply, choice, rows, len(prompt) - first, start)
        body = json.dumps({**reply, "choices": [choice]}, separators=(",", ":")).encode()
        return self.rewrite(body) if self.rewrite else body

    def _envelope(self, path, prompt):
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(self.completion)}
        reply = {"id": "1", "created": 0, "model": "moe", "usage": {**counts, "total_tokens": sum(counts.values())}}
        choice = {"index": 0, "finish_reason": "stop", "token_ids": self.completion, "routed_experts": None}
        if path.endswith("/generate"):
            choice["logprobs"] = {"content": [self._logprob(token, self.older_logprobs) for token in self.completion]}
        elif "/chat/" in path:
            reply |= {"object": "chat.completion", "prompt_token_ids": prompt}
            choice["message"] = {"role": "assistant", "content": "Hello"}
            choice["logprobs"] = {"content": [self._logprob(token, True) for token in self.completion]}
        else:
            reply["object"] = "text_completion"
            choice |= {"text": "Hello", "prompt_token_ids": prompt}
            choice["logprobs"] = {"token_logprobs": [-0.5] * len(self.completion)}
        return reply, choice

    @staticmethod
    def _logprob(token, as_text):
        entry = {"token": f"token_id:{token}"} if as_text else {"token_id": token, "rank": 1}
        entry["logprob"] = -0.5
        return {**entry, "top_logprobs": [entry]}

    def _add_routing(self, reply, choice, rows, prompt_rows, start):
        match self.form:
            case "vllm":
                choice["routed_experts"] = wire.vllm(rows, "uint8" if self.num_experts <= 256 else "uint16")
            case "prime":
                choice["routed_experts"] = _prime(rows, start)
            case "dynamo":
                reply["nvext"] = {"routed_experts": _prime(rows, start)}
            case "split":
                reply["prompt_routed_experts"] = wire.split(rows[:prompt_rows])
                choice["routed_experts"] = wire.split(rows[prompt_rows:])
            case "split_lists":
                reply["prompt_routed_experts"] = rows[:prompt_rows].tolist()
                choice["routed_experts"] = rows[prompt_rows:].tolist() or None
            case "lists":
                choice["routed_experts"] = rows.tolist()
            case "nemo":
                choice.setdefault("message", {})["routed_experts"] = wire.nemo(rows)
            case "sglang":
                reply["sglext"] = {"routed_experts": wire.sglang(rows)}


def _prime(rows, start):
    dtype = "int16" if rows.min(initial=0) < 0 else "uint8" if rows.max(initial=0) < 256 else "uint16"
    return wire.prime(rows, dtype, start=start)


def read_prime(payload):
    """As verifiers' consumers read it."""
    return np.frombuffer(base64.b64decode(payload["data"], validate=True), payload["dtype"]).reshape(payload["shape"])


@contextmanager
def serving(engine):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            self.send(b'{"object":"list","data":[]}')

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            engine.requests.append(request)
            engine.headers = {name.lower(): value for name, value in self.headers.items()}
            self.send(engine.reply(self.path, request))

        def send(self, body):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        engine.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield engine
        finally:
            server.shutdown()
