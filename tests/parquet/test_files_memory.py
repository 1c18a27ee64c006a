import subprocess
import sys

import pytest

PROGRAM = """
import re, sys
import numpy as np
import routed_experts as rx

action, path, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
if action == "save":
    # Random ids, so that holding the compressed file would show too.
    ids = np.random.default_rng(0).integers(0, 256, (8192, 2, 8))
    rx.save(path, (rx.Sample(np.arange(8192), rx.RoutedExperts.from_numpy(ids ^ n % 256)) for n in range(count)))
else:
    assert sum(len(sample.routing) for sample in rx.load(path)) == count * 8192
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def peak_megabytes(*arguments):
    return int(subprocess.check_output([sys.executable, "-c", PROGRAM, *map(str, arguments)])) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_from_100_to_1000_samples(tmp_path):
    for action in ("save", "load"):
        few, many = (peak_megabytes(action, tmp_path / str(count), count) for count in (100, 1000))
        assert many - few < 40, action  # the 900 further samples hold 140 MB
