import gzip
import subprocess
import sys

import numpy as np
import pytest

from wire import GRANITE, body, chat, rows, vllm

PROGRAM = """
import re, sys
from routed_experts._cli.main import main

main(["inspect", "--json", sys.argv[1]])
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
# Few tokens and many experts, so that holding the output would show as well as holding the input.
REPLY = body(chat(200, 1, vllm(np.resize(rows(50, GRANITE) * 30, (200, 24, 8)), "uint16")))


def peak_megabytes(path, count):
    output = subprocess.run([sys.executable, "-c", PROGRAM, path], capture_output=True, check=True).stdout
    assert output.count(b'"ok": true') == count
    return int(output.splitlines()[-1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "text",
    [
        lambda count: b"\n".join([b'{"choices": [', *[REPLY] * count]),
        lambda count: gzip.compress(b"[%b]" % b",".join([REPLY] * count), compresslevel=0),
    ],
    ids=["lines after a damaged one", "gzipped array"],
)
def test_inspect_streams(tmp_path, text):
    peaks = []
    for count in (30, 230):
        (tmp_path / "in").write_bytes(text(count))
        peaks.append(peak_megabytes(tmp_path / "in", count))
    assert peaks[1] - peaks[0] < 10  # the further replies are 20 MB, and their output is 14 MB
