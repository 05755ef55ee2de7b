"""Figures, drawn without pyplot so that no global state changes."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from recallrl.common.checks import check_choice
from recallrl.experiments.report.curves import resample_curve
from recallrl.experiments.report.statistics import MIN_SEEDS, compute_median_interval

Curves = dict[str, tuple[Any, Any]]  # name -> x [points], y [seeds, points]
Panels = dict[str, tuple[str, str, Curves]]  # title -> x label, y label, curves
FORMATS, DEFAULT_FORMATS = ("pdf", "svg"), ("pdf",)  # in addition to the PNG in the HTML report
STYLE = {
    "text.parse_math": False,  # user-supplied names are not parsed as TeX
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.fonttype": "none",
}
PANEL_INCHES = (3.4, 2.5)  # one column of a paper
# The colour-blind-safe Okabe-Ito palette without yellow. Markers distinguish the curves in greyscale.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
MARKERS, LINE_STYLES = "os^Dv<>PXh*", ("-", "--", ":", "-.")
MAX_BANDS, MARKERS_PER_CURVE, MAX_POINTS = 3, 4, 200


def check_formats(formats: Sequence[str]) -> None:
    for name in formats:
        check_choice("figure format", name, FORMATS)


def draw_seeds(
    axes: Axes, x: Any, y: np.ndarray, marker_indices: Any = None, error_bars: bool = False, **style: Any
) -> Line2D:
    """Draw the median over seeds with its 95% interval, or with each seed if there are fewer than `MIN_SEEDS`.

    :param marker_indices: the indices of the points that get a marker; by default all.
    :param error_bars: draw bars at the markers instead of a band, since many bands would overlap.
    """
    x, colour = np.asarray(x), style["color"]
    marker_indices = list(range(len(x)) if marker_indices is None else marker_indices)
    low, high = compute_median_interval(y) if len(y) >= MIN_SEEDS else (y.min(axis=0), y.max(axis=0))
    if error_bars and len(y) > 1:
        width = 0.9 if len(y) >= MIN_SEEDS else 0.4
        axes.vlines(x[marker_indices], low[marker_indices], high[marker_indices], color=colour, linewidth=width)
        if len(y) < MIN_SEEDS:
            axes.plot(x[marker_indices], y.T[marker_indices], color=colour, linestyle="none", marker="_", markersize=3)
    elif len(y) >= MIN_SEEDS:
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    elif len(y) > 1:
        axes.plot(x, y.T, color=colour, linewidth=0.5, alpha=0.45)
    (line,) = axes.plot(x, np.median(y, axis=0), markevery=marker_indices, markersize=3.5, linewidth=1.2, **style)
    return line


def _select_marker_indices(points: int, rank: int, curves: int) -> list[int]:
    """Return up to `MARKERS_PER_CURVE` evenly spaced indices, offset by `rank` so that markers do not overlap."""
    positions = (np.arange(MARKERS_PER_CURVE) + (rank + 1) / curves) / MARKERS_PER_CURVE
    return sorted({max(0, round(position * points) - 1) for position in positions})


def draw_panels(
    panels: Panels, path: Path, formats: Sequence[str] = (), log_x: bool = False, mark_zero: bool = False
) -> None:
    """Save the panels as the PNG file `path`, and under the same stem in each of `formats`."""
    names = list(dict.fromkeys(name for _, _, curves in panels.values() for name in curves))
    columns = min(len(panels), 2 if len(panels) <= 4 else 3)
    rows, lines = math.ceil(len(panels) / columns), {}
    width = PANEL_INCHES[0] * columns
    labels = {name: " " + textwrap.fill(name, 44) for name in names}  # matplotlib hides labels that start with _
    legend_columns = max(1, int(width / (0.6 + 0.07 * min(max(map(len, names), default=0), 44))))
    legend_inches = 0.19 * math.ceil(sum(label.count("\n") + 1 for label in labels.values()) / legend_columns)
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, PANEL_INCHES[1] * rows + legend_inches), layout="constrained")
        for number, (title, (x_label, y_label, curves)) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(rows, columns, number, xlabel=x_label, ylabel=y_label)
            axes.set_title("\n".join(textwrap.fill(line, 42) for line in title.splitlines()))
            error_bars = sum(len(y) > 1 for _, y in curves.values()) > MAX_BANDS
            for rank, (name, (x, y)) in enumerate(curves.items()):
                index = names.index(name)
                style = {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}
                style["linestyle"] = LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)]
                marker_indices = None if log_x else _select_marker_indices(len(x), rank, len(curves))
                shift = 1 + 0.04 * (rank - len(curves) / 2) * (error_bars and log_x)  # separates the error bars
                lines[name] = draw_seeds(axes, np.asarray(x) * shift, y, marker_indices, error_bars, **style)
            if log_x:
                axes.set_xscale("symlog")
                axes.set_xticks(sorted({tick for x, _ in curves.values() for tick in x}))
            else:
                axes.xaxis.set_major_locator(MaxNLocator(5))
            if mark_zero:
                axes.axvline(0, color="grey", linewidth=0.8)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.25)
        texts = [labels[name] for name in lines]
        figure.legend(lines.values(), texts, loc="outside lower center", ncols=legend_columns, frameon=False)
        figure.savefig(path, dpi=150)
        for suffix in formats:
            figure.savefig(path.with_suffix(f".{suffix}"))
    for suffix in set(FORMATS) - set(formats):
        path.with_suffix(f".{suffix}").unlink(missing_ok=True)  # left by an earlier report


def plot_learning_curve(rows: list[dict[str, Any]], scores: list[str], title: str, unit: str, path: Path) -> None:
    """Save a figure with a panel for each of `scores` that `rows` have, including any periodic evaluations."""
    stride = 1 + len(rows) // (MAX_POINTS + 1)
    steps = np.array([row["step"] for row in rows])[::-stride][::-1]
    available = [score for score in scores if any(row.get(score) is not None for row in rows)] or scores[:1]
    panels: Panels = {}
    for score in available:
        curves = {"during training": (steps, resample_curve(rows, score, steps)[None])}
        if points := [(row["step"], row[f"eval_{score}"]) for row in rows if row.get(f"eval_{score}") is not None]:
            eval_steps, values = np.array(points).T
            curves["evaluation"] = (eval_steps, values[None])
        panels[f"{title}\n{score}" if len(available) > 1 else title] = (unit, score, curves)
    draw_panels(panels, path)
