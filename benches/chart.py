"""Draws a run's speed-ups over the best peer. Usage: chart.py BENCH.json OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from workload import SIZES

FORMS = {"vllm": "vLLM", "sglang": "SGLang", "split": "split"}


def main(results: Path, picture: Path) -> None:
    runs = {run["name"]: run for run in json.loads(results.read_text())["benchmarks"]}
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    figure.suptitle("From body bytes to an int16 array, 48 layers x top-8: times as fast as the best peer")
    for axes, (form, title) in zip(figure.subplots(1, len(FORMS), sharey=True), FORMS.items(), strict=True):
        default, one_thread = [], []
        for tokens in SIZES:
            run = runs[f"test_body[{form}-{tokens}]"]
            rivals = run["extra_info"]["rival_medians"]
            best = rivals["find"]
            default.append(best / run["stats"]["median"])
            one_thread.append(best / rivals["threads=1"])
        for shift, ratios, label, colour in [
            (-0.2, default, "default", "#d1495b"),
            (0.2, one_thread, "threads=1", "#9aa5b1"),
        ]:
            bars = axes.bar([index + shift for index in range(len(SIZES))], ratios, 0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="%.1f", fontsize=9)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(SIZES)), [f"{tokens // 1024}k" if tokens > 1024 else str(tokens) for tokens in SIZES])
        axes.set(title=title, xlabel="tokens")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
