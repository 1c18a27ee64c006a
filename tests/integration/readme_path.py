"""Runs the README's path on the installed package, with the extras named. Usage: readme_path.py [EXTRA ...]"""

import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import routed_experts as rx

ROOT = Path(__file__).parents[2]
os.chdir(ROOT)
to_batch, to_router = re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text(), re.MULTILINE | re.DOTALL)
names = {}
exec(to_batch, names)
batch = names["batch"]
assert np.array_equal(batch.ids[batch.mask], np.load("tests/data/replies/vllm_granite_chat.0.npy"))

with tempfile.TemporaryDirectory() as folder:
    try:
        rx.save(Path(folder, "samples.parquet"), [names["sample"]])
    except ImportError as error:
        if "parquet" in sys.argv or "[parquet]" not in str(error):
            raise
    else:
        assert list(rx.load(Path(folder, "samples.parquet"))) == [names["sample"]]

if "torch" in sys.argv:
    import torch
    from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

    sizes = {"vocab_size": 49_155, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = GraniteMoeConfig(num_hidden_layers=24, num_local_experts=32, num_experts_per_tok=8, **sizes)
    names.update(model=GraniteMoeForCausalLM(config), input_ids=torch.tensor(batch.token_ids).long())
    exec(to_router, names)
    names["loss"].backward()
    assert names["loss"].isfinite()
print("the README's path works with", ", ".join(sys.argv[1:]) or "numpy alone")
