"""Threads, fork, and buffers that change under a call."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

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
        for value in (good, ord("/"), good, 0, good):
            text[:] = value

    def decode_often():
        for _ in range(100):
            with suppress(rx.RoutingError):
                assert np.asarray(rx.decode(payload, layout=LAYOUT)).max() < 200

    while_repeating(scribble, decode_often)
    assert_rows(rx.decode(payload), IDS)
