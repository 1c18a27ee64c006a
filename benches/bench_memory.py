"""Peak memory beyond the input, each in a new process. Linux only."""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import workload
from routed_experts import from_response


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


def peak_over_result(form, tokens, given):
    from_response(workload.Reply(form, 8).body, layout=workload.LAYOUT)
    reply = workload.Reply(form, tokens)
    response = getattr(reply, given)
    before = reset_peak()
    routing = from_response(response, layout=workload.LAYOUT)
    peak = resident_bytes("VmHWM") - before
    assert np.array_equal(routing, reply.expected)
    return peak, routing.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("form", "tokens", "given"),
    [*((form, 32_768, "body") for form in workload.FORMS), ("split", 32_768, "parsed"), ("split", 327_680, "parsed")],
)
def test_peak_memory(report, form, tokens, given):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        peak, result = process.submit(peak_over_result, form, tokens, given).result()
    report(f"{peak / 1e6:8.1f} MB = {peak / result:.3f}x the result")
