"""Draws one plot as SVG, in the style that all of a report's plots share."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from mpbench.report.terminal import printable
from mpbench.tasks.base import Metric

_LONGEST_NAME = 40
# Text stays text, in the reader's fonts, and a name with dollar signs is no formula.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "svg.hashsalt": "mpbench",
}


@dataclass(frozen=True)
class Plot:
    """A plot as an SVG element, and the caption that goes under it."""

    caption: str
    svg: str


class ShownFigure(Figure):
    """A figure that a notebook shows, although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        with shared_style():
            self.savefig(image, format="png")
        return image.getvalue()


@contextmanager
def shared_style() -> Iterator[None]:
    """Sets matplotlib's style for a block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the reader's fonts draw it
        yield


def plot(caption: str, size: tuple[float, float], draw: Callable[[Axes], None]) -> Plot:
    """Returns the plot that `draw` makes on new axes. `size` is the width and height in inches."""
    text = io.StringIO()
    with shared_style():
        figure = Figure(size)
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.savefig(
            text,
            format="svg",
            bbox_inches="tight",
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        )
    document = text.getvalue()
    return Plot(caption, document[document.index("<svg") :])


def short_label(name: str) -> str:
    """Returns a user's name, made printable and short enough for an axis or a legend."""
    text = printable(name).lstrip("_")  # a legend leaves out names that start so
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"


def add_legend(axes: Axes) -> None:
    """Puts the legend to the right of the plot."""
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def axis_label(metric: Metric) -> str:
    """Names a figure, with any unit."""
    return f"{metric.heading} ({metric.unit})" if metric.unit else metric.heading


def plain_numbers(axis: Axis) -> None:
    """Labels a logarithmic axis with plain numbers, in place of formulas."""
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter("")
