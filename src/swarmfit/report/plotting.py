"""The shared figure style, tick helpers and SVG rendering. Text stays editable in the SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from rich.cells import cell_len, set_cell_size

from swarmfit.report.markup import replace_control_characters

type Details = dict[str, np.ndarray]  # The arrays of a run's `details.npz`.

# Okabe and Ito's palette. The three lengths are coprime, which maximizes distinct combinations.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
MARKERS = "os^DvP<>"
LINE_STYLES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
FOREGROUND = "#1c2430"
MAX_TICK_LABELS = 26  # Per axis.
FIGURE_WIDTH = 5.2  # Inches.
LEGEND_WIDTH = 62  # Characters that fit in FIGURE_WIDTH.
RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "swarmfit",
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "font.family": "sans-serif",
    "font.sans-serif": ["Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "axes.edgecolor": "#9aa3ad",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titley": 1.0,
    "grid.color": "#e6e9ed",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
}


class RenderedFigure(NamedTuple):
    name: str  # The file name, without the suffix.
    caption: str
    svg: bytes


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply `RC_PARAMS` and silence glyph and floating-point warnings within the block."""
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings(), np.errstate(all="ignore"):
        # The browser supplies a font for the scripts that matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def create_axes(*labels: str, grid: Any = "y") -> Any:
    """Return the axes of a new figure.

    Args:
        labels: The x and y axis labels. A third label makes the axes three-dimensional.
        grid: The axis that gets grid lines: "x", "y", "both" or None.
    """
    axes = Figure(layout="constrained").add_subplot(projection="3d" if len(labels) == 3 else None)
    for axis_name, label in zip("xyz", labels, strict=False):
        axis = getattr(axes, f"{axis_name}axis")
        axis.set_label_text(truncate_text(label, 40))
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], min_n_ticks=3))
    if grid:
        axes.grid(axis=grid)
    return axes


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def set_percent_ticks(axis: Axis) -> None:
    axis.set_major_formatter(lambda fraction, _: f"{100 * fraction:z.6g}%")


def set_log_ticks(axis: Axis, limit_ratio: float) -> None:
    """Set decimal ticks, such as 0.1 and 10, on a log axis with `limit_ratio` = max / min."""
    axis.set_major_locator(LogLocator(subs=(1,) if limit_ratio > 300 else (1, 3), numticks=7))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def set_category_ticks(axis: Axis, names: Sequence[str], **text_options: Any) -> None:
    """Label the positions 0, 1, 2, ... with `names`, subsampled to `MAX_TICK_LABELS`."""
    positions = range(0, len(names), ceil(len(names) / MAX_TICK_LABELS))
    labels = [truncate_text(names[position], 28) for position in positions]
    axis.set_ticks(positions, labels, size=10 if len(labels) <= 15 else 7, **text_options)


def truncate_text(text: str, width: int) -> str:
    """Shorten `text` to `width` columns by eliding the middle, as labels differ at the ends."""
    text = replace_control_characters(text)
    if cell_len(text) <= width:
        return text
    prefix, reversed_suffix = (set_cell_size(part, (width - 1) // 2) for part in (text, text[::-1]))
    return f"{prefix}…{reversed_suffix[::-1]}"


def render_figure(axes: Axes, name: str, caption: str, height: float = 3.4) -> RenderedFigure:
    """Render the figure of `axes` as SVG, `height` inches tall, with a legend of labeled lines."""
    figure: Any = axes.figure
    lines = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    if lines:
        # Matplotlib omits a label that starts with an underscore; the space prevents that.
        labels = [" " + truncate_text(str(line.get_label()), 56) for line in lines]
        column_count = max(1, LEGEND_WIDTH // (6 + max(map(cell_len, labels))))
        figure.legend(lines, labels, loc="outside upper center", ncols=column_count)
    figure.set_size_inches(FIGURE_WIDTH, height)
    buffer = io.BytesIO()
    FigureCanvasSVG(figure).print_svg(
        buffer, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return RenderedFigure(name, caption, buffer.getvalue())


def get_marker_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)], "ls": ""}


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "ls": LINE_STYLES[index % len(LINE_STYLES)]}
