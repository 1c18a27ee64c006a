"""Runs the TRL code of docs/trainers.md as it stands, on two CPU ranks, with a tiny model in place of the large one."""

import re
from pathlib import Path

import datasets
from on_cpu import let_accelerate_shard
from ranks import is_sharded, on_ranks
from setups import byte_tokenizer
from test_trl_sharded import SteadyServer, own_rows

import trl

PAGE = (Path(__file__).parents[3] / "docs" / "trainers.md").read_text(encoding="utf-8")


def test_the_complete_run(model_folder, tmp_path, monkeypatch):
    on_a_cpu = {"use_cpu": True, "bf16": False, "max_steps": 2, "logging_steps": 1, "max_completion_length": 6}
    on_a_cpu |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    prompts = datasets.Dataset.from_dict({"prompt": ["ab", "cde", "f", "ghij"]})
    byte_tokenizer().save_pretrained(model_folder)
    monkeypatch.chdir(tmp_path)

    def run():
        let_accelerate_shard()
        config_class = trl.GRPOConfig
        trl.GRPOConfig = lambda **settings: config_class(**settings | on_a_cpu)
        datasets.load_dataset = lambda *_, **__: prompts
        names = {}
        with SteadyServer(own_rows):
            for code in re.findall(r"needs: trl -->\n```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
                exec(code.replace("Qwen/Qwen3-30B-A3B", str(model_folder)), names)
        assert is_sharded(names["trainer"].model)
        return [log["routing/forced_fraction"] for log in names["trainer"].state.log_history[:-1]]

    assert on_ranks(run) == [[1, 1]] * 2
