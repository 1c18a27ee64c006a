"""Runs examples/openai_client.py against a loopback server that replays recorded replies."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

import routed_experts as rx

pytestmark = pytest.mark.native

EXAMPLE = Path(__file__).parents[2] / "examples" / "openai_client.py"
REPLIES = Path(__file__).parents[1] / "data" / "replies"


def run_example(reply_name, folder, *options):
    body = (REPLIES / f"{reply_name}.json").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200 if self.path == "/v1/chat/completions" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        command = [sys.executable, EXAMPLE, f"http://127.0.0.1:{server.server_port}/v1", "moe", "Why?", *options]
        environment = {**os.environ, "OPENAI_API_KEY": "", "no_proxy": "127.0.0.1"}
        try:
            return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
        finally:
            server.shutdown()


def assert_saved_routing(result, reply_name, folder):
    assert result.returncode == 0, result.stderr
    assert "padding=1" in result.stdout
    np.testing.assert_array_equal(np.load(folder / "routing.npy")[:-1], np.load(REPLIES / f"{reply_name}.0.npy"))


@pytest.mark.parametrize("name", ["vllm_granite_chat", "split_granite_chat"])
def test_it_saves_the_routing(tmp_path, name):
    assert_saved_routing(run_example(name, tmp_path), name, tmp_path)
    (sample,) = rx.load(tmp_path / "sample.parquet")
    sent = json.loads((REPLIES / f"{name}.json").read_bytes())
    assert sample.token_ids.tolist() == sent["prompt_token_ids"] + sent["choices"][0]["token_ids"]
    np.testing.assert_array_equal(sample.routing, np.load(tmp_path / "routing.npy"))


def test_sglang_needs_the_models_config(tmp_path):
    name = "sglang_granite_chat"
    refused = run_example(name, tmp_path)
    assert refused.returncode == 1
    assert refused.stderr.startswith("FormatError")

    config = {"num_hidden_layers": 24, "num_experts_per_tok": 8, "num_local_experts": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = run_example(name, tmp_path, "--config", "config.json")
    assert_saved_routing(result, name, tmp_path)
    assert "but not sample.parquet" in result.stderr  # this reply has no token ids
