"""Expert load, summed over replies and drawn in text."""

import shutil
import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .terminal import counted

_THRESHOLDS = (0, 0.5, 1.5, 3)
_LEGEND = ("unused", "to 0.5x", "to 1.5x", "to 3x", "more")
_MARGINS = len("layer ") + len("  busiest")


@dataclass
class Load:
    """How often each expert of one model was chosen, `[layers, experts]`."""

    counts: NDArray[np.int64]
    top_k: int

    @property
    def tokens(self) -> int:
        """How many tokens were counted. Filler and missing rows are not among them."""
        return -(-int(self.counts.sum(axis=1).max()) // self.top_k)

    def shares(self) -> NDArray[np.float64]:
        """Each count as a multiple of its layer's even share. NaN in a layer without routing."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.counts / self.counts.mean(axis=1, keepdims=True))


class TotalLoad:
    """Sums the load of many replies. Those with the same layers and top_k are taken to be from one model."""

    def __init__(self) -> None:
        self._totals: dict[tuple[int, int], NDArray[np.int64]] = {}

    def add(self, counts: NDArray[np.int64], top_k: int) -> None:
        key = (len(counts), top_k)
        # Without a config, each reply shows only the experts up to its largest id.
        narrow, wide = sorted([self._totals.get(key, counts[:, :0]), counts.copy()], key=lambda each: each.shape[1])
        wide[:, : narrow.shape[1]] += narrow
        self._totals[key] = wide

    def by_model(self) -> list[Load]:
        return [Load(counts, top_k) for (_, top_k), counts in self._totals.items() if counts.any()]


def draw_in_terminal(load: Load) -> str:
    shades = "·░▒▓█" if (sys.stdout.encoding or "").lower().startswith("utf") else ".-+*#"
    experts, room = load.counts.shape[1], max(16, shutil.get_terminal_size().columns - _MARGINS)
    cell_width, group = (2 if 2 * experts <= room else 1), -(-experts // room)
    shares = np.maximum.reduceat(load.shares(), range(0, experts, group), axis=1)
    width = shares.shape[1] * cell_width

    ruler = "".join(f"{column // cell_width * group:<8}" for column in range(0, width, 8))[:width]
    grouping = f"; each column is the busiest of {group} experts" if group > 1 else ""
    lines = [f"Expert load, as a multiple of an even share, over {counted(load.tokens, 'token')}{grouping}"]
    lines.append(f"layer {ruler}  busiest")
    for layer, row in enumerate(shares):
        if np.isnan(row).any():
            lines.append(f"{layer:5} no routing")
        else:
            cells = "".join(shades[level] * cell_width for level in np.searchsorted(_THRESHOLDS, row))
            lines.append(f"{layer:5} {cells}  {row.max():6.1f}x")
    lines.append("      " + "  ".join(f"{shade} {meaning}" for shade, meaning in zip(shades, _LEGEND, strict=True)))
    return "\n".join(lines)
