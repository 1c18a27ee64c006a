"""Draws the 32k-token results of a run. Usage: chart.py BENCH.json OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from workload import FORMS

PANELS = {
    "body": (
        "From body bytes",
        {"jiter": "jiter + pybase64", "orjson": "orjson + pybase64", "json": "json + pybase64"},
    ),
    "parsed": ("From parsed JSON", {"pybase64": "pybase64", "stdlib": "standard library"}),
}


def main(results: Path, picture: Path) -> None:
    runs = {run["name"]: run for run in json.loads(results.read_text())["benchmarks"]}
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle("One reply of 32k tokens x 48 layers x top-8 to an int16 array (shorter is better)")
    for row, (test, (title, rivals)) in zip(figure.subplots(len(PANELS), len(FORMS)), PANELS.items(), strict=True):
        for axes, form in zip(row, FORMS, strict=True):
            run = runs[f"test_{test}[{form}-32768]"]
            seconds = [run["stats"]["median"], *(run["extra_info"]["rival_medians"][name] for name in rivals)]
            colours = ["#d1495b"] + ["#9aa5b1"] * len(rivals)
            bars = axes.barh(["routed-experts", *rivals.values()], [time * 1e3 for time in seconds], color=colours)
            axes.bar_label(bars, fmt="%.1f ms", padding=3)
            axes.set(title=f"{title}: {form}", xticks=[], xlim=(0, max(seconds) * 1.35e3))
            axes.invert_yaxis()
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.tick_params(labelleft=axes is row[0])
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
