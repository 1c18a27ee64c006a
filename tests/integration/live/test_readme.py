"""The README's example, with only the model's name and the server's address changed."""

import re
from pathlib import Path

README = Path(__file__).parents[3] / "README.md"


def test_the_trainer_runs_the_servers_experts(url, model, truth, spy):
    blocks = re.findall(r"^```python\n(.*?)^```", README.read_text(), re.MULTILINE | re.DOTALL)
    code = next(block for block in blocks if "http://127.0.0.1:8000" in block)
    code = code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", model).replace("http://127.0.0.1:8000", url)
    printed = []
    names = {"print": printed.append}
    exec(code, names)

    truth.assert_right([names["sample"]])
    spy.assert_replayed(truth.generations())
    assert [metrics["routing/forced_fraction"] for metrics in printed] == [1] * len(truth.generations())
