"""Whichever of Python's allocations fails inside the extension, the call raises, and does not panic or abort.

These call the extension directly, because CPython and numpy have crashes of their own under failed allocations.
"""

import json
import subprocess
import sys

import numpy as np
import pytest

import routed_experts as rx
from routed_experts import _core

_testcapi = pytest.importorskip("_testcapi")

# Python keeps the integers up to 256 ready, so only larger counts need an allocation.
COUNT = 300
IDS = np.tile(np.array([[1, 2], [3, 4]], np.int16), (COUNT, 1, 1))
ROWS = rx.RoutedExperts.from_numpy(IDS, start=COUNT)
SOURCE, OPTIONS = _core.Source.from_rows("rows", ROWS), _core.Options(max_seq_len=10 * COUNT)
BODY = json.dumps({"id": "x" * COUNT, "choices": [{"routed_experts": rx.encode(IDS, "vllm")}]}).encode()

# Each is a function, its arguments, and what it raises when memory is plentiful.
CALLS = [
    *((getattr, (ROWS, name), ()) for name in ("shape", "dtype", "start")),
    *((getattr, (SOURCE, name), ()) for name in ("field", "form", "shape", "start", "wire_dtype")),
    *((getattr, (OPTIONS, name), ()) for name in ("max_seq_len", "dtype")),
    (_core.count, (COUNT, "rows"), ()),
    (_core.loads, (BODY,), ()),
    (_core.decode, (SOURCE, OPTIONS), ()),
    (_core.encode, (SOURCE, "prime", OPTIONS), ()),
    (_core.compare, (SOURCE, SOURCE, OPTIONS), ()),
    (_core.check, (SOURCE, rx.MoeLayout(2, 2, 8)), ()),
    (_core.count, (-COUNT, "rows"), rx.AlignmentError),
    (_core.count, ("many", "rows"), TypeError),
]


def runs_out(function, arguments, usual_error, allocation):
    try:
        _testcapi.set_nomemory(allocation, allocation + 1)
        try:
            function(*arguments)
        finally:
            _testcapi.remove_mem_hooks()
    except MemoryError:
        return True
    except usual_error:
        pass
    return False


def test_a_failed_allocation_is_a_memory_error():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr[-2000:]


if __name__ == "__main__":
    for call in CALLS:
        assert sum(runs_out(*call, allocation) for allocation in range(100)), call
