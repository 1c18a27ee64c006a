"""A stand-in for vLLM or SGLang on loopback. It reads each request field only where the real server does."""

import itertools
import json
import threading
import zlib
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from routed_experts import MoeLayout
from wire import body, rows, sglang, vllm

LAYOUT = MoeLayout(4, 2, 16)
CONFIG = {"num_hidden_layers": 4, "num_experts_per_tok": 2, "num_local_experts": 16}
THOUGHT = list(b"<hm>")
ROLES = {"user": 1, "assistant": 2}


def routing_for(tokens):
    """The row of each forward pass. As in a real model, it depends on every token up to its own."""
    seeds = [zlib.crc32(bytes(tokens[: end + 1])) for end in range(len(tokens) - 1)]
    return np.concatenate([rows(1, LAYOUT, seed) for seed in seeds])


def completion_for(prompt, index=0):
    return [ord("a") + (sum(prompt) + index + step) % 26 for step in range(4 + index)]


def template(messages):
    """Like Qwen3's, it leaves out the reasoning of earlier turns."""
    return [token for message in messages for token in (ROLES[message["role"]], *message["content"].encode())] + [2]


def logprob_of(token):
    return -token / 128


def vllm_generate(request, index):
    if (count := request["sampling_params"].get("n", 1)) > 1:
        replies, start = _singly(vllm_generate, request, count)
        choices = [reply["choices"][0] | {"index": number} for number, reply in enumerate(replies)]
        return replies[0] | {"choices": choices}, start
    prompt, start = request["token_ids"], request["sampling_params"].get("routed_experts_prompt_start", 0)
    ids = completion_for(prompt, index)[: request["sampling_params"]["max_tokens"]]
    last = {"index": 0, "finish_reason": "stop", "routed_experts": vllm(routing_for(prompt + ids)[start:])}
    if not request.get("stream"):
        if request["sampling_params"].get("logprobs") is not None:
            last["logprobs"] = _logprobs(ids)
        return {"choices": [{**last, "token_ids": ids}], "usage": {"prompt_tokens": len(prompt)}}, start
    choices = [{"index": 0, "finish_reason": None, "token_ids": ids[:-1]}, {**last, "token_ids": ids[-1:]}]
    return [{"choices": [choice]} for choice in choices], start


def vllm_chat(request, _index):
    prompt, start = template(request["messages"]), request.get("routed_experts_prompt_start", 0)
    choices = _chat_choices(request, prompt)
    for choice, ids in choices:
        choice["routed_experts"] = vllm(routing_for(prompt + ids)[start:])
        choice["token_ids"] = ids if request.get("return_token_ids") else None
    prompt_ids = prompt if request.get("return_token_ids") else None
    return {"choices": [choice for choice, _ in choices], "prompt_token_ids": prompt_ids}, start


def sglang_generate(request, index):
    if (count := request["sampling_params"].get("n", 1)) > 1:
        return _singly(sglang_generate, request, count)
    prompt, start = request["input_ids"], request.get("routed_experts_start_len", 0)
    ids = completion_for(prompt, index)[: request["sampling_params"]["max_new_tokens"]]
    last = {"output_ids": ids, "meta_info": _meta_info(request, prompt, ids)}
    counts = {"prompt_tokens": len(prompt), "completion_tokens": 1, "finish_reason": None}
    return [{"output_ids": ids[:1], "meta_info": counts}, last] if request.get("stream") else last, start


def sglang_chat(request, _index):
    prompt = template(request["messages"])
    choices = _chat_choices(request, prompt)
    for choice, ids in choices:
        if request.get("return_token_ids"):
            choice |= {"prompt_token_ids": prompt, "response_token_ids": ids}
        if request.get("return_meta_info"):
            choice["meta_info"] = _meta_info(request, prompt, ids)
    sglext = {"routed_experts": _meta_info(request, prompt, choices[0][1]).get("routed_experts")}
    return {"choices": [choice for choice, _ in choices], "sglext": sglext}, request.get("routed_experts_start_len", 0)


def _singly(route, request, count):
    single = request | {"sampling_params": request["sampling_params"] | {"n": 1}}
    replies, starts = zip(*(route(single, index) for index in range(count)), strict=True)
    return replies, starts[0]


def _chat_choices(request, prompt):
    completions = [completion_for(prompt, index) for index in range(request.get("n", 1))]
    choices = []
    for index, ids in enumerate(completions):
        message = {"role": "assistant", "content": bytes(ids).decode()}
        if request["model"] == "thinker":
            message["reasoning"], ids = bytes(THOUGHT).decode(), THOUGHT + ids
        logprobs = _logprobs(ids) if request.get("logprobs") else None
        choices.append(({"index": index, "message": message, "logprobs": logprobs}, ids))
    return choices


def _logprobs(ids):
    return {"content": [{"token": chr(token), "logprob": logprob_of(token), "top_logprobs": []} for token in ids]}


def _meta_info(request, prompt, ids):
    meta_info = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "finish_reason": {"type": "stop"}}
    if request.get("return_logprob"):
        meta_info["output_token_logprobs"] = [[logprob_of(token), token, None] for token in ids]
    if request.get("return_routed_experts"):
        meta_info["routed_experts"] = sglang(routing_for(prompt + ids)[request.get("routed_experts_start_len", 0) :])
    return meta_info


ROUTES = {
    "vllm": {"/inference/v1/generate": vllm_generate, "/v1/chat/completions": vllm_chat},
    "sglang": {"/generate": sglang_generate, "/v1/chat/completions": sglang_chat},
}


@contextmanager
def serving(server_name):
    """Gives the base URL, and a list that receives the start of each request."""
    starts, repeats = [], defaultdict(itertools.count)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, route = 200, ROUTES[server_name].get(self.path)
            if self.path == "/tokenize":
                reply = {"tokens": template(request["messages"])}
            elif route is None or "too long" in str(request):
                status, reply = 400, {"error": {"message": "the prompt is too long" if route else "no such route"}}
            else:
                reply, start = route(request, next(repeats[str(request)]))  # the same request gets another answer
                starts.append(start)
            if isinstance(reply, list):
                self.send(status, b"".join(b"data: %s\n\n" % body(chunk) for chunk in reply) + b"data: [DONE]\n\n")
            else:
                self.send(status, body(reply))

        def send(self, status, text):
            self.send_response(status)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for offset in [*range(0, len(text), 97), len(text)]:
                piece = text[offset : offset + 97]
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", starts
        finally:
            server.shutdown()
