"""The programs in examples/, with their default options."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import routed_experts as rx

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a program in this process, where the spy sees its model."""

    def run_program(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise

    return run_program


def test_agent_grpo(run, url, model, truth, spy, capsys):
    run("agent_grpo.py", url, model)
    samples = [sample for path in Path("rollouts").iterdir() for sample in rx.load(path)]
    truth.assert_right(samples)
    truth.assert_each_sampled_token_is_trained_once(samples)
    spy.assert_replayed(truth.generations())
    assert spy.overridden > 0

    steps = [dict(re.findall(r"([\w/]+) ([-+.\de]+)(?:,|$)", line)) for line in capsys.readouterr().out.splitlines()]
    assert len(steps) == 2
    for step in steps:
        assert (step["routing/forced_fraction"], step["routing/rejected_fraction"]) == ("1", "0")
        assert float(step["logprob_gap"]) < 0.01


def test_openai_client(run, url, model, truth):
    run("openai_client.py", f"{url}/v1", model, "why is the sky blue?")
    truth.assert_right(list(rx.load("sample.parquet")))


def test_httpx_client(run, url, encode, truth):
    run("httpx_client.py", "vllm", url, *map(str, encode("go on")))
    truth.assert_right(list(rx.load("sample.parquet")))


def test_aiohttp_client(run, url, model, truth, tmp_path):
    (tmp_path / "questions.txt").write_text("why is the sky blue?\nname a river.\n")
    run("aiohttp_client.py", url, model, "questions.txt", "-n", "4")
    samples = list(rx.load("samples.parquet"))
    truth.assert_right(samples)
    truth.assert_each_sampled_token_is_trained_once(samples)
