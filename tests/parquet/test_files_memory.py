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
    # All samples have one prompt, and the last one needs a new column, so the file is written twice.
    samples = (rx.Sample(np.arange(8192), np.concatenate([ids[:4096], ids[4096:] ^ n % 256])) for n in range(count))
    rx.save(path, (each.with_extra(reward=0.5 if n == count - 1 else 1) for n, each in enumerate(samples)))
else:
    assert sum(len(sample.routing) for sample in rx.load(path)) == count * 8192
"""
LONG_ARRAYS = """
import re, sys
import numpy as np
import routed_experts as rx

samples = [rx.Sample([1], None, extra={"advantages": np.full(2**18, n, np.float32)}) for n in range(64)]
rx.save(sys.argv[1], samples if sys.argv[2] == "list" else iter(samples))
"""
PRINT_PEAK = """print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak_megabytes(program, *arguments):
    return int(subprocess.check_output([sys.executable, "-c", program + PRINT_PEAK, *map(str, arguments)])) / 1024


def test_memory_is_flat_from_300_to_1200_samples(tmp_path):
    for action in ("save", "load"):
        few, many = (peak_megabytes(PROGRAM, action, tmp_path / str(count), count) for count in (300, 1200))
        assert many - few < 40, action  # the 900 further samples hold 140 MB


def test_a_list_with_long_arrays_needs_no_more_than_an_iterator(tmp_path):
    as_list, as_iterator = (peak_megabytes(LONG_ARRAYS, tmp_path / "out", given) for given in ("list", "iterator"))
    assert as_list - as_iterator < 20  # the arrays hold 64 MB
