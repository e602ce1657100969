"""The look that all plots share. In a page, their ink follows the light or dark theme."""

import io
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

# Each can be read on white and on near black.
BLUE, ORANGE, GREEN, RED = "#3987e5", "#e07b28", "#2aa06b", "#e0525c"
INK = "#202124"


def new_figure(*heights: float) -> tuple[Figure, list[Any]]:
    """Panels of these heights in inches, one above the other."""
    figure = Figure((4.4, sum(heights) + 0.4), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set(color=INK, alpha=0.4)
        panel.tick_params(colors=INK, labelsize=9, length=2)
        panel.grid(axis="y", color=INK, alpha=0.1)
        for axis in (panel.xaxis, panel.yaxis):
            axis.label.set(color=INK, fontsize=9)
            axis.offsetText.set(color=INK, fontsize=9)
    return figure, list(panels)


def add_legend(panel: Any) -> None:
    above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderpad": 0, "handlelength": 1.4}
    panel.legend(ncols=3, frameon=False, fontsize=9, labelcolor=INK, columnspacing=1, **above)


def to_svg(figure: Figure) -> Markup:
    """Only for figures without users' or models' text."""
    file = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "larm"}):
        figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    svg = file.getvalue()
    return Markup(svg[svg.index("<svg") :].replace(INK, "currentColor"))
