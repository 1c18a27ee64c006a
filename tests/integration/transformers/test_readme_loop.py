"""The README's training loop for 60 steps, on a small model and a loopback server that sends a real vLLM reply."""

import json
import re
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from families import tiny_model

from routed_experts.torch import ForeignRoutingWarning

ROOT = Path(__file__).parents[3]
REPLY = ROOT / "tests" / "data" / "logprobs" / "vllm_granite_chat.json"
GRANITE_SHAPE = {"num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8, "vocab_size": 49155}
STEPS = 60


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_right = self.path == "/v1/chat/completions" and request["logprobs"] and request["return_token_ids"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(REPLY.read_bytes() if is_right else b"wrong request")

    def log_message(self, *_):
        pass


@pytest.fixture
def port():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_every_step_is_forced_and_none_piles_up_hooks(port, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    tiny_model("granitemoe", **GRANITE_SHAPE | {"hidden_size": 8, "intermediate_size": 4}).save_pretrained(tmp_path)
    code = re.search(r"-->\n```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)[1]
    code = code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(tmp_path)).replace(":8000", f":{port}")
    code = code.replace("RouterReplay(model)", "RouterReplay(model, guard=False)")  # the rows are the real Granite's
    setup, loop = code.split("\nfor ")
    logged, used, depths = [], [], []
    names = {"print": logged.append}
    exec(setup, names)

    def note(_router, _inputs, outputs):
        used.append(outputs[2][:-1].tolist())
        depths.append(len(traceback.extract_stack()))

    model = names["model"].requires_grad_(False)
    router = model.model.layers[-1].block_sparse_moe.router.requires_grad_(True)
    router.register_forward_hook(note)
    before = router.weight.clone()
    with pytest.warns(ForeignRoutingWarning):  # a random model agrees with Granite nowhere
        exec(f"for {loop}".replace("]:\n", f"] * {STEPS // 2}:\n", 1), names)

    assert used == [np.load(REPLY.with_suffix(".0.npy"))[:, -1].tolist()] * STEPS
    assert [metrics["routing/forced_fraction"] for metrics in logged] == [1] * STEPS
    assert len(set(depths)) == 1
    assert not torch.equal(router.weight, before)
