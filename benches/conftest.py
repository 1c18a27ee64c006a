"""The `race` fixture, and the table of ratios that ends a run."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import pytest

import workload

Contender = Callable[[], Any]
_SUMMARY = pytest.StashKey[list[str]]()


def pytest_sessionstart() -> None:
    workload.age_allocator()


@pytest.fixture
def report(request: pytest.FixtureRequest) -> Callable[[str], None]:
    lines = request.config.stash.setdefault(_SUMMARY, [])
    return lambda text: lines.append(f"{request.node.name.removeprefix('test_'):<38} {text}")


@pytest.fixture
def race(benchmark: Any, report: Callable[[str], None]) -> Callable[..., None]:
    """Times `ours` with pytest-benchmark, and each rival between its rounds, so that all see the same machine."""

    def run(
        ours: Contender,
        rivals: dict[str, Contender],
        *,
        is_right: Callable[[Any], bool],
        nbytes: int,
        rounds: int = 21,
        keep: bool = False,
        lead_in: int = 0,
    ) -> None:
        for name, contender in {"ours": ours, **rivals}.items():
            assert is_right(contender()), name
        seconds: dict[str, list[float]] = {name: [] for name in rivals}
        order, kept = list(rivals), []

        def call(contender: Contender) -> None:
            result = contender()
            if keep:
                kept.append(result)

        def run_rivals() -> None:
            order.append(order.pop(0))
            for name in order:
                for _ in range(lead_in):
                    rivals[name]()
                began = time.perf_counter()
                call(rivals[name])
                seconds[name].append(time.perf_counter() - began)
            for _ in range(lead_in):
                ours()

        benchmark.pedantic(lambda: call(ours), setup=run_rivals, rounds=rounds, warmup_rounds=2)
        median = benchmark.stats.stats.median
        medians = {name: statistics.median(times[-rounds:]) for name, times in seconds.items()}
        benchmark.extra_info["rival_medians"] = medians
        ratios = "  ".join(f"{name} {other * 1e3:.3g} ms = {other / median:.3g}x" for name, other in medians.items())
        report(f"{median * 1e3:8.3f} ms {nbytes / median / 1e9:5.1f} GB/s | {ratios}")

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    terminalreporter.section("medians: ours, GB/s of result | each rival, as a multiple of our time")
    for line in config.stash.get(_SUMMARY, []):
        terminalreporter.write_line(line)
