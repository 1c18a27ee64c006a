"""Expert load as a picture. matplotlib is optional."""

from typing import BinaryIO

from .._model.errors import RoutingError
from .heatmap import Load, relative


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise RoutingError("--plot needs matplotlib: install it, or this package's [plot] extra") from None


def write_plot(loads: list[Load], file: BinaryIO, suffix: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5 * len(loads)), layout="constrained")
    for axes, load in zip(figure.subplots(len(loads), squeeze=False)[:, 0], loads, strict=True):
        image = axes.imshow(relative(load), aspect="auto", cmap="magma", vmin=0, interpolation="nearest")
        axes.set(title="Expert load per layer", xlabel="expert", ylabel="layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, ax=axes, label="multiple of an even share")
    figure.savefig(file, format=suffix[1:].lower() if suffix.lower() in (".svg", ".pdf") else "png", dpi=110)
