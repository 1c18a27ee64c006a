"""Runs the README's example that needs only numpy, on the installed package. Usage: readme_path.py [parquet]"""

import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import routed_experts as rx

os.chdir(Path(__file__).parents[2])
(code,) = re.findall(r"(?<! -->\n)^```python\n(.*?)^```", Path("README.md").read_text(), re.MULTILINE | re.DOTALL)
names = {}
exec(code, names)
sample = names["sample"]
assert np.array_equal(np.asarray(sample.routing)[:-1], np.load("tests/data/logprobs/vllm_granite_chat.0.npy"))

with tempfile.TemporaryDirectory() as folder:
    try:
        rx.save(Path(folder, "samples.parquet"), [sample])
    except ImportError as error:
        if "parquet" in sys.argv or "[parquet]" not in str(error):
            raise
    else:
        assert list(rx.load(Path(folder, "samples.parquet"))) == [sample]
print("the README's path works with", ", ".join(sys.argv[1:]) or "numpy alone")
