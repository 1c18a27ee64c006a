"""Runs examples/agent_grpo.py against a mock of vLLM's chat route, which samples from a tiny Qwen3-MoE."""

import json
import re
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import routed_experts as rx
from wire import vllm

EXAMPLE = Path(__file__).parents[3] / "examples" / "agent_grpo.py"
USER, ASSISTANT = 1, 2


def template(messages):
    """The last two characters of each message. Like Qwen3's, it drops the reasoning of earlier turns."""
    turns = [[USER if item["role"] == "user" else ASSISTANT, *item["content"][-2:].encode()] for item in messages]
    return [token for turn in turns for token in turn] + [ASSISTANT]


@torch.no_grad()
def complete(model, request):
    prompt = template(request["messages"])
    tokens, logprobs = list(prompt), []
    for _ in range(3):
        output = model(torch.tensor([tokens]), output_router_logits=True)
        distribution = output.logits[0, -1].log_softmax(-1)
        tokens.append(distribution.exp().multinomial(1).item())
        logprobs.append(distribution[tokens[-1]].item())
    rows = torch.stack(output.router_logits, 1).topk(2).indices.numpy()
    choice = {
        "index": 0,
        # 14 and 13 are the example's first two secrets, so that the rewards of a group differ.
        "message": {"role": "assistant", "reasoning": "hm", "content": str(12 + tokens[-1] % 4)},
        "token_ids": tokens[len(prompt) :],
        "logprobs": {"content": [{"token": "", "logprob": value} for value in logprobs]},
        "routed_experts": vllm(rows[request["routed_experts_prompt_start"] :]),
    }
    return {"prompt_token_ids": prompt, "choices": [choice]}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Gives the URL, and a list that receives each logprob that was sampled. The model is saved in `tmp_path`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=128, initializer_range=0.3, **sizes, **experts)).eval()
    model.save_pretrained(tmp_path / "model")
    sampled = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize":
                reply = {"tokens": template(request["messages"])}
            else:
                reply = complete(model, request)
                sampled.extend(entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}", sampled
        listener.shutdown()


def test_every_sampled_token_is_trained_once_with_the_servers_logprob(server, tmp_path, monkeypatch, capsys):
    url, sampled = server
    options = ["--concurrency=4", "--micro-batch-tokens=64", "--learning-rate=1e-3", f"--output={tmp_path}"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), url, str(tmp_path / "model"), *options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    steps = [list(rx.load(tmp_path / f"step-{step}.parquet")) for step in range(2)]
    trained = np.concatenate([sample.logprobs[sample.generated] for samples in steps for sample in samples])
    assert sorted(trained.tolist()) == sorted(sampled)
    advantages = {(sample.extra["group"], sample.extra["episode"]): sample.extra["advantage"] for sample in steps[0]}
    assert len(steps[0]) > len(advantages) == 16
    assert sum(advantages.values()) == pytest.approx(0, abs=1e-9)

    lines = capsys.readouterr().out.splitlines()
    first, second = (
        {name: float(value) for name, value in re.findall(r", ([a-z_/]+) ([^,]+)", line)} for line in lines
    )
    assert (first["routing/forced_fraction"], first["routing/rejected_fraction"]) == (1, 0)
    assert first["gradient_norm"] > 0
    # Packed, the trainer gives the server's logprobs, until a step has moved its weights.
    assert first["logprob_gap"] < 1e-5 < 1e-3 < second["logprob_gap"]
