"""What is allocated, and when it is freed. Each scenario runs in a new process, whose memory is its own."""

import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import routed_experts as rx
from wire import SMALL, WHOLE_FORMS, body, chat, rows, split, vllm

MB = 1 << 20
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def status(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def live_objects():
    gc.collect()
    return sys.getallocatedblocks()


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return status()


def cap_memory(headroom):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + headroom, resource.RLIM_INFINITY))


def large(tokens, start=0):
    return rx.RoutedExperts.from_numpy(np.ones((tokens, 48, 8), np.uint8), start=start)


@scenario
def a_body_costs_only_its_result():
    raw = body(chat(32_768, 1, vllm(np.ones((32_768, 48, 8), np.uint8))))
    before = reset_peak()
    routing = rx.from_response(raw)
    assert status("VmHWM") - before <= 1.1 * routing.nbytes


def read_in_pieces(form, size_hint):
    raw = memoryview(body(chat(32_768, 1, WHOLE_FORMS[form](np.ones((32_768, 48, 8), np.uint8)))))
    before = reset_peak()
    pieces = (bytes(raw[at : at + 65_536]) for at in range(0, len(raw), 65_536))
    routing = rx.read(pieces, layout=rx.MoeLayout(48, 8, 8), size_hint=size_hint).routing()
    assert status("VmHWM") - before <= 1.25 * routing.nbytes


@scenario
def vllm_in_pieces_costs_only_its_result():
    read_in_pieces("vllm", None)


@scenario
def sglang_in_pieces_costs_only_its_result():
    read_in_pieces("sglang", None)


@scenario
def a_false_size_hint_costs_nothing():
    read_in_pieces("sglang", 1 << 40)


@scenario
def rows_past_the_window_are_not_held():
    raw = body(chat(32_768, 1, vllm(np.ones((32_768, 48, 8), np.uint8))))
    before = reset_peak()
    assert len(rx.read(raw, max_seq_len=100).routing()) == 100
    assert status("VmHWM") - before < 3 * MB


@scenario
def an_event_in_single_bytes_costs_about_its_size():
    event = b"data: %s\n\n" % body(chat(1_500, 1, vllm(np.ones((1_500, 48, 8), np.uint8))))
    before = reset_peak()
    assert len(rx.from_stream(event[at : at + 1] for at in range(len(event)))) == 1_501
    assert status("VmHWM") - before < 4 * len(event)


@scenario
def reading_near_the_cap_never_aborts():
    raw, outcomes = body(chat(6_000, 1, WHOLE_FORMS["sglang"](np.ones((6_000, 48, 8), np.uint8)))), set()
    for headroom in range(MB, 14 * MB, 128 << 10):
        rx.release_memory()
        cap_memory(headroom)
        try:
            outcomes.add(len(rx.read(raw, layout=rx.MoeLayout(48, 8, 8), size_hint=headroom).routing()))
        except MemoryError:
            outcomes.add(MemoryError)
    assert outcomes == {6_001, MemoryError}


@scenario
def a_reader_leaves_the_hosts_allocator_alone():
    rx.Reader()
    before = status()
    arrays = [np.ones(2 * MB, np.uint8) for _ in range(50)]
    del arrays[:-1]
    assert status() - before < 10 * MB


@scenario
def the_pool_can_be_emptied():
    size = large(20_000).nbytes
    before = status()
    assert rx.release_memory() >= size
    assert before - status() >= 0.9 * size
    assert rx.release_memory() == 0


@scenario
def results_larger_than_the_pool_leave_it_within_its_limit():
    before = status()
    for tokens, fill in [(100_000, 1), (110_000, 2), (130_000, 3), (90_000, 4)]:
        routing = rx.RoutedExperts.from_numpy(np.full((tokens, 48, 8), fill, np.uint8))
        assert (np.asarray(routing).min(), np.asarray(routing).max()) == (fill, fill)
        del routing
        assert status() - before < 64 * MB
    assert rx.release_memory() == 48 * MB
    assert status() - before < 8 * MB


@scenario
def a_few_rows_do_not_keep_a_large_buffer():
    before, trajectory = status(), rx.Trajectory()
    routing = large(100_000)
    assert status() - before > 70 * MB
    kept = routing[:10].copy()
    trajectory.add(routing[:10])
    del routing
    assert status() - before < 8 * MB
    assert len(kept) == len(trajectory) == 10


@scenario
def turns_and_forks_are_not_copied():
    turns, trajectory = [large(600, start) for start in range(0, 60_000, 600)], rx.Trajectory()
    before = reset_peak()
    for turn in turns:
        trajectory.add(turn)
    forks = [trajectory.fork(at=59_000) for _ in range(20)]
    assert status("VmHWM") - before < 4 * MB
    assert len(forks[-1]) == 59_000


@scenario
def limits_and_failed_allocations_raise():
    text, part = vllm(np.ones((100_000, 48, 8), np.uint8)), split(rows(3))
    escaped, numbers = b'{"routed_experts":"\\/%s"}' % text.encode(), b"[%s0]" % (b"1000.5,[]," * 2_000_000)
    cap_memory(30 * MB)
    for error, call in [
        (rx.FormatError, lambda: rx.decode({**part, "shape": [2**40, 48, 8]})),
        (rx.LimitError, lambda: rx.decode(text, max_bytes=MB)),
        (rx.LimitError, lambda: rx.from_response(chat(3, 1, prompt=part), completion_len=2**40, on_missing="fill")),
        (MemoryError, lambda: rx.decode(text)),
        (MemoryError, lambda: rx.encode(text, "sglang")),
        (MemoryError, lambda: rx.decode([[[1] * 100] * 100] * 10_000)),
        (MemoryError, lambda: rx.loads(escaped)),
        (MemoryError, lambda: rx.loads(numbers)),
        (MemoryError, lambda: rx.pack([rows(3)], [3], layout=SMALL, pad_to=2**32)),
    ]:
        with pytest.raises(error):
            call()


@scenario
def a_decode_near_the_cap_never_aborts():
    text, outcomes = vllm(np.ones((6_000, 48, 8), np.uint8)), set()
    for headroom in range(5 * MB, 12 * MB, 32 << 10):
        cap_memory(headroom)
        try:
            kept = rx.decode(text, threads=2)
            outcomes.add(len(kept))
        except MemoryError:
            outcomes.add(MemoryError)
    assert outcomes == {6_000, MemoryError}


@scenario
def a_soak_keeps_memory_flat():
    ids = rows(40)
    good = [body(chat(39, 2, form(ids))) for form in WHOLE_FORMS.values()]
    bodies = [*good, *(raw[:-30] for raw in good), *(raw.replace(b"[7,", b"[") for raw in good)]
    big = body(chat(3_000, 1, vllm(np.ones((3_000, 48, 8), np.uint8))))

    def call(count):
        decoded = 0
        for index in range(count):
            with suppress(rx.RoutingError):
                routing = rx.from_response(bodies[index % len(bodies)], layout=SMALL)
                decoded += rx.check(routing[1:], SMALL).ok and len(rx.pack([routing], [41], layout=SMALL).ids) == 41
            if index % 500 == 0:
                rx.decode(rx.loads(big)["choices"][0]["routed_experts"])
        return decoded

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, [3_000] * 4))
        before, objects = status(), live_objects()
        assert sum(pool.map(call, [25_005] * 4)) == 100_020 // 3
    assert live_objects() - objects < 1_000
    assert status() - before < 12 * MB, "more than one large result for each thread"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", SCENARIOS)
def test_memory(name):
    done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr  # CPython may complain there when it is out of memory itself


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
