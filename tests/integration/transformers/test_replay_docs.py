"""Runs examples/replay.py and the code of docs/replay.md."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from families import tiny_model

from routed_experts.torch import ForeignRoutingWarning

ROOT = Path(__file__).parents[3]
GRANITE_SHAPE = {"num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8, "vocab_size": 49155}


def test_the_example_trains_on_the_recorded_replies(tmp_path, monkeypatch, capsys):
    tiny_model("granitemoe", **GRANITE_SHAPE).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["replay.py", str(tmp_path)])
    with pytest.warns(ForeignRoutingWarning):  # a random model agrees with Granite nowhere
        runpy.run_path(str(ROOT / "examples" / "replay.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, second, third = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert first > second > third
    assert "forced_fraction 1.000, rejected_fraction 1.000" in printed


def test_the_docs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page, names = (ROOT / "docs" / "replay.md").read_text(encoding="utf-8"), {}
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert blocks
    for code in blocks:
        exec(code, names)
        assert capsys.readouterr().out.splitlines() == re.findall(r"^\s*print\(.*\)  # (.*)$", code, re.MULTILINE)
