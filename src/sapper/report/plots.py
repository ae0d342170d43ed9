"""Plots as base64 of SVG, in colours that suit light and dark pages alike."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sapper.run.curves import CurvePoint
from sapper.run.rates import Rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK = "#8a8f98"
COLOURS = ("#2e8b57", "#d1453b", "#3b82c4", "#d98e04")
_MARKED_POINTS = 12


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str


def drawn(title: str, draw: Callable[["Axes"], object], height: float = 3.0, **labels: Any) -> Plot:
    # Imported here, so that reports with no plot don't wait for it.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    parts = ("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "text.color")
    style: dict[Any, Any] = dict.fromkeys(parts, INK)
    style |= {"svg.hashsalt": "sapper", "svg.fonttype": "none", "legend.frameon": False}
    with rc_context(style):
        figure = Figure(figsize=(6.4, height), layout="constrained")
        axes = figure.add_subplot()
        draw(axes)
        axes.set(**labels)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        file = io.BytesIO()
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
    return Plot(title, base64.b64encode(file.getvalue()).decode())


def draw_rates(axes: "Axes", places: Sequence[float], rates: Sequence[Rate]) -> None:
    """A line inside the band of its 95% intervals."""
    lows, highs = [rate.low for rate in rates], [rate.high for rate in rates]
    axes.fill_between(places, lows, highs, color=COLOURS[0], alpha=0.2, linewidth=0)
    marker = "o" if len(rates) <= _MARKED_POINTS else ""
    axes.plot(places, [rate.rate for rate in rates], color=COLOURS[0], marker=marker)
    axes.set_ylim(0, 1.02)
    axes.yaxis.set_major_formatter("{x:.0%}")


def curve_plot(curve: Sequence[CurvePoint], eps: float) -> Plot:
    def draw(axes: "Axes") -> None:
        draw_rates(axes, [point.eps for point in curve], [point.robust for point in curve])
        axes.axvline(eps, color=INK, linestyle=":")

    return drawn("Robust accuracy by radius", draw, xlabel="eps", xlim=(0, None))
