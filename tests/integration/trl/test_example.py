"""Runs examples/trl_grpo.py for a few steps, and the code of docs/trainers.md."""

import re
from pathlib import Path

import trl_grpo
from setups import make_trainer


def test_replay_narrows_the_gap_to_a_bf16_sampler(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trl_grpo, "STEPS", 2)
    trl_grpo.main(str(tmp_path / "gap.png"))
    without, with_replay = map(float, re.findall(r"Largest logprob gap, .*?: ([\d.]+)", capsys.readouterr().out))
    assert 0 < with_replay < without
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")


def test_the_docs(model_folder, server):
    page = (Path(__file__).parents[3] / "docs" / "trainers.md").read_text(encoding="utf-8").partition("## Megatron")[0]
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    trainer = make_trainer(model_folder, server, max_steps=1)
    exec(code, {"trainer": trainer})
    assert trainer.state.log_history[0]["routing/forced_fraction"] == 1
