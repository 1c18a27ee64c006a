"""Threads, fork, and buffers that change under a call."""

import multiprocessing
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import routed_experts as rx
from wire import WHOLE_FORMS, assert_rows, body, chat, prime, vllm, with_filler

IDS = np.random.default_rng(0).integers(0, 200, (6_000, 48, 8), np.int16)
LAYOUT = rx.MoeLayout(48, 8, 200)


@pytest.mark.parametrize("form", ["vllm", "sglang", "nemo"])
def test_any_number_of_threads_from_many_callers(form):
    raw = body(chat(6_000, 1, WHOLE_FORMS[form](IDS)))
    with ThreadPoolExecutor(4) as pool:
        for routing in pool.map(lambda n: rx.from_response(raw, layout=LAYOUT, threads=n), [None, 1, 2, 3, 10**9] * 2):
            assert_rows(routing, with_filler(IDS), padding=1)


def test_the_first_fault_is_reported_whatever_the_threads():
    ids = IDS.copy()
    ids[[2_900, 3_000, 5_999], 0, 0] = 200
    for threads in (1, 2, 4):
        with pytest.raises(rx.InvalidRoutingError, match="position 2900,"):
            rx.decode(vllm(ids), layout=LAYOUT, threads=threads)


def while_repeating(background, work):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            background()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        work()
    finally:
        stop.set()
        thread.join()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_decode_can_decode():
    text = vllm(IDS)

    def fork_children():
        for _ in range(8):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: assert_rows(rx.decode(text, threads=2), IDS)
            )
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0

    while_repeating(lambda: rx.decode(text, threads=2), fork_children)


def test_a_buffer_that_changes_during_a_call_yields_only_checked_ids():
    payload = prime(IDS)
    text = np.frombuffer(bytearray(payload["data"], "ascii"), np.uint8)
    good, payload["data"] = text.copy(), memoryview(text).toreadonly()

    def scribble():
        for value in (ord("/"), 0):
            text[:] = value
            text[:] = good
            time.sleep(random.random() / 100)  # leaves some calls a whole text to read

    def decode_often():
        outcomes = Counter()
        while min(outcomes["decoded"], outcomes["refused"]) < 5:
            assert outcomes.total() < 20_000, f"the race never went both ways: {outcomes}"
            try:
                routing = rx.decode(payload, layout=LAYOUT)
            except (rx.FormatError, rx.InvalidRoutingError):
                outcomes["refused"] += 1
            else:
                assert np.asarray(routing).max() < 200
                outcomes["decoded"] += 1

    while_repeating(scribble, decode_often)
    assert_rows(rx.decode(payload), IDS)


EXITING = """
import threading, time
import numpy as np
import routed_experts as rx

ids, layout = np.ones((40, 2, 2), np.int16), rx.MoeLayout(2, 2, 8)

def work():
    while True:
        try:
            {call}
        except rx.RoutingError:
            pass

for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
"""


@pytest.mark.native
@pytest.mark.parametrize(
    "call",
    [
        "rx.decode(ids, dtype=np.int16)",
        "rx.check(ids, layout).problems",
        "rx.decode('AAAA')",
        "rx.MoeLayout(np.int64(2), 2, 8, (layer for layer in [0]))",
    ],
)
def test_the_interpreter_exits_cleanly_under_a_daemon_thread(call):
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", EXITING.format(call=call)], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
