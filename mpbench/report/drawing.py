"""Draws one plot as SVG, PDF or PNG, in the style that all of a report's plots share."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from mpbench.report.terminal import printable
from mpbench.tasks.base import Metric

CREATOR = "mpbench report"  # in each file, so that a later report knows which it may replace

_LONGEST_NAME = 48
_DOTS_AN_INCH = 200
_MARGIN_INCHES = 0.05
_METADATA: dict[str, dict[str, str | None]] = {
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
    "pdf": {"Creator": CREATOR, "CreationDate": None},
    "png": {"Software": CREATOR},
}
# Text stays text, in the reader's fonts, and a name with dollar signs is no formula.
_STYLE: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
    "text.parse_math": False,
    "font.size": 9,
    "svg.hashsalt": "mpbench",
}


@dataclass(frozen=True)
class Plot:
    """A plot and its caption. It is drawn when an image of it is first asked for."""

    name: str  # for its files
    caption: str
    draw: Callable[[], Figure]

    @cached_property
    def svg(self) -> str:
        """The plot as an SVG element."""
        document = self._saved("svg").decode()
        return document[document.index("<svg") :]

    def image(self, kind: str) -> bytes:
        """Gives the contents of a file whose suffix is `kind`: "pdf", "svg" or "png"."""
        if kind == "svg":
            return f"<!-- {CREATOR} -->\n{self.svg}".encode()
        return self._saved(kind)

    @cached_property
    def _laid_out(self) -> tuple[Figure, Bbox]:
        """The figure and its bounds. Finding them is slow, so all kinds of image share them."""
        figure = self.draw()
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)
        return figure, figure.get_tightbbox().padded(_MARGIN_INCHES)

    def _saved(self, kind: str) -> bytes:
        image = io.BytesIO()
        with shared_style():
            figure, bounds = self._laid_out
            figure.savefig(
                image, format=kind, dpi=_DOTS_AN_INCH, bbox_inches=bounds, metadata=_METADATA[kind]
            )
        return image.getvalue()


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


def plot(name: str, caption: str, size: tuple[float, float], draw: Callable[[Axes], None]) -> Plot:
    """Returns the plot that `draw` makes on new axes. `size` is the width and height in inches."""

    def draw_figure() -> Figure:
        figure = Figure(size)
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        return figure

    return Plot(name, caption, draw_figure)


def short_label(name: str, longest: int = _LONGEST_NAME) -> str:
    """Returns a user's name, made printable and short enough for an axis or a legend.

    It loses its middle, since long names tend to differ at their ends.
    """
    text = printable(name).lstrip("_")  # a legend leaves out names that start so
    if len(text) <= longest:
        return text
    return f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def add_legend(axes: Axes) -> None:
    """Puts the legend to the right of the plot."""
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def axis_label(metric: Metric) -> str:
    """Names a figure, with any unit."""
    return printable(f"{metric.heading} ({metric.unit})" if metric.unit else metric.heading)
