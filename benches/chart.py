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
    figure.suptitle(
        "From body bytes to token ids, logprobs and routing, 48 layers x top-8: times as fast as the best peer"
    )
    for axes, (form, title) in zip(figure.subplots(1, len(FORMS), sharey=True), FORMS.items(), strict=True):
        sized = [runs[f"test_sample[{form}-{tokens}]"] for tokens in SIZES]
        ratios = [run["extra_info"]["rival_medians"]["peer"] / run["stats"]["median"] for run in sized]
        axes.bar_label(axes.bar(range(len(SIZES)), ratios, 0.6, color="#d1495b"), fmt="%.1f", fontsize=9)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(SIZES)), [f"{tokens // 1024}k" if tokens > 1024 else str(tokens) for tokens in SIZES])
        axes.set(title=title, xlabel="tokens")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
