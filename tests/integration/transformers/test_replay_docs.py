"""Runs examples/replay.py, and the replay code of the README and of docs/replay.md."""

import cProfile
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from families import tiny_model

from routed_experts.torch import ForeignRoutingWarning

ROOT = Path(__file__).parents[3]
GRANITE_SHAPE = {"num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8, "vocab_size": 49155}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def test_the_example_trains_on_the_recorded_replies(tmp_path, monkeypatch, capsys):
    tiny_model("granitemoe", **GRANITE_SHAPE).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["replay.py", str(tmp_path)])
    with pytest.warns(ForeignRoutingWarning):  # a random model agrees with Granite nowhere
        runpy.run_path(str(ROOT / "examples" / "replay.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, second, third = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert first > second > third
    assert "forced_fraction 1.000" in printed


def test_the_readme_in_a_loop_of_200_steps(monkeypatch):
    """Every step must be forced, with no more calls than the third: a count that no busy machine can disturb."""
    monkeypatch.chdir(ROOT)
    blocks, names = python_blocks("README.md"), {"log": lambda metrics: None, "print": lambda *_: None}
    (to_router,) = (code for code in blocks if "RouterReplay" in code)
    for code in blocks[: blocks.index(to_router)]:
        exec(code, names)
    sample = names["sample"]
    model = tiny_model("granitemoe", **GRANITE_SHAPE | {"hidden_size": 8, "intermediate_size": 4}).requires_grad_(False)
    model.model.norm.requires_grad_(True)
    input_ids = torch.tensor(sample.token_ids)[None].long()
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "labels": input_ids}
    names = {"samples": [sample], "model": model, "inputs": inputs, **inputs} | names
    used = []
    model.model.layers[-1].block_sparse_moe.router.register_forward_hook(lambda *call: used.append(call[2][2][:-1]))

    def calls_in_a_step():
        with cProfile.Profile() as profile:
            exec(to_router, names)
        return sum(entry.callcount for entry in profile.getstats())

    for _ in range(2):
        exec(to_router, names)
    early = calls_in_a_step()
    for _ in range(196):
        exec(to_router, names)
    assert calls_in_a_step() <= early
    recorded = np.load("tests/data/replies/vllm_granite_chat.0.npy")[:, -1].tolist()
    assert [experts.tolist() for experts in used[-200:]] == [recorded] * 200


def test_the_docs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    blocks, names = python_blocks("docs/replay.md"), {}
    assert blocks
    for code in blocks:
        exec(code, names)
        assert capsys.readouterr().out.splitlines() == re.findall(r"^\s*print\(.*\)  # (.*)$", code, re.MULTILINE)
