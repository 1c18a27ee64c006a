"""Runs examples/trl_grpo.py for a few steps."""

import re

import trl_grpo


def test_replay_narrows_the_gap_to_a_bf16_sampler(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trl_grpo, "STEPS", 2)
    trl_grpo.main(str(tmp_path / "gap.png"))
    without, with_replay = map(float, re.findall(r"Largest logprob gap, .*?: ([\d.]+)", capsys.readouterr().out))
    assert 0 < with_replay < without
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")
