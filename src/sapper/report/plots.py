"""The page's plots, as base64 of SVG, in colours that suit light and dark pages alike."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from sapper.run.curves import CurvePoint

_INK, _LINE = "#8a8f98", "#2e8b57"
_MARKED_POINTS = 12


def curve_plot(curve: Sequence[CurvePoint], eps: float) -> str:
    # Imported here, so that reports with no plot don't wait for it.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    radii = [point.eps for point in curve]
    rates, lows, highs = zip(
        *((p.robust.rate, p.robust.low, p.robust.high) for p in curve), strict=True
    )
    inked: dict[Any, str] = dict.fromkeys(
        ("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK
    )
    with rc_context({**inked, "svg.hashsalt": "sapper"}):
        figure = Figure(figsize=(6.4, 3.2), layout="constrained")
        axes = figure.add_subplot(xlabel="eps", ylabel="Robust accuracy, with 95% interval")
        axes.fill_between(radii, lows, highs, color=_LINE, alpha=0.2, linewidth=0)
        axes.plot(radii, rates, color=_LINE, marker="o" if len(curve) <= _MARKED_POINTS else "")
        axes.axvline(eps, color=_INK, linestyle=":")
        axes.set(xlim=(0, None), ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        drawn = io.BytesIO()
        figure.savefig(drawn, format="svg", transparent=True, metadata={"Date": None})
    return base64.b64encode(drawn.getvalue()).decode()
