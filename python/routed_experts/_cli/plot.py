"""Expert load as a picture. matplotlib is optional."""

from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from routed_experts import RoutingError

from .heatmap import Load
from .terminal import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# On a scale of ratios, half an even share is as far from the centre as twice an even share.
_TICKS = {1 / 8: "≤ 1/8", 1 / 4: "1/4", 1 / 2: "1/2", 1: "even", 2: "2", 4: "4", 8: "≥ 8"}
_UNUSED_COLOUR = "black"
_NO_ROUTING_COLOUR = "0.65"


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise RoutingError("--plot needs matplotlib: install it, or this package's [plot] extra") from None


def write_plot(loads: list[Load], file: BinaryIO, suffix: str) -> None:
    draw(loads).savefig(file, format=suffix[1:].lower() if suffix.lower() in (".svg", ".pdf") else "png", dpi=110)


def draw(loads: list[Load]) -> "Figure":
    from matplotlib.figure import Figure

    # With fewer than a few pixels for each expert, some would not be drawn at all.
    inches = min(24, max(8, 2 + max(load.counts.shape[1] for load in loads) / 32))
    figure = Figure(figsize=(inches, 4.8 * len(loads)), layout="constrained")
    for axes, load in zip(figure.subplots(len(loads), squeeze=False)[:, 0], loads, strict=True):
        _draw_load(axes, load)
    return figure


def _draw_load(axes: "Axes", load: Load) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    shares, low, high = load.shares(), min(_TICKS), max(_TICKS)
    # The darkest ends of the scale are left out, because black marks an unused expert.
    blue_to_red = ListedColormap(colormaps["RdBu_r"](np.linspace(0.08, 0.92, 255)))
    colours = blue_to_red.with_extremes(under=_UNUSED_COLOUR, bad=_NO_ROUTING_COLOUR)
    # Only an expert that was never chosen is put below the scale.
    shown = np.where(shares == 0, low / 2, np.clip(shares, low * 1.001, high))
    image = axes.imshow(shown, aspect="auto", cmap=colours, norm=LogNorm(low, high), interpolation="nearest")
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_title(f"Expert load over {counted(load.tokens, 'token')}", loc="left")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    bar = axes.figure.colorbar(image, ax=axes, label="starved  ←  multiple of an even share  →  overloaded")
    bar.set_ticks(list(_TICKS), labels=list(_TICKS.values()))
    bar.minorticks_off()
    special = [("never chosen", _UNUSED_COLOUR, shares == 0), ("no routing", _NO_ROUTING_COLOUR, np.isnan(shares))]
    if keys := [Patch(color=colour, label=label) for label, colour, cells in special if cells.any()]:
        axes.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
