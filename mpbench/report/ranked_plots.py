"""Draws results against their cost, with a row for each result, from the cheapest.

Many formats have the same cost and nearly the same accuracy, so in a scatter plot their points and
names would lie on one another. A row gives each its own place.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes

ROW_INCHES = 0.17
LEGEND = "A filled point beats every row above it."


@dataclass(frozen=True)
class RankedPoint:
    """A result, and its cost as a number and as text."""

    label: str
    cost: float
    cost_text: str
    value: float
    margin: float = 0  # half of its 95% interval


def draw_ranked(
    axes: Axes, points: Sequence[RankedPoint], cost_heading: str, higher_is_better: bool
) -> None:
    """Draws each point between its name and its cost, and fills those of the Pareto front."""
    sign = 1 if higher_is_better else -1
    ranked = sorted(points, key=lambda point: (point.cost, -sign * point.value))
    values = [point.value for point in ranked]
    rows = range(len(ranked))
    front: list[int] = []
    for row, value in enumerate(values):
        if not front or sign * value > sign * values[front[-1]]:
            front.append(row)

    row_place = axes.get_yaxis_transform()  # x is a share of the width, and y is a row
    axes.hlines(rows, 0, 1, transform=row_place, color="0.9", lw=0.6, zorder=0)
    margins = [point.margin for point in ranked]
    axes.errorbar(values, rows, xerr=margins, fmt="o", ms=4.5, lw=0.8, color="C0", mfc="white")
    axes.plot([values[row] for row in front], front, "o", ms=4.5, color="C0", zorder=3)
    for row, point in enumerate(ranked):
        axes.text(-0.02, row, point.label, transform=row_place, ha="right", va="center")
        axes.text(1.02, row, point.cost_text, transform=row_place, va="center")
    axes.text(1.02, -1, cost_heading, transform=row_place, va="center", style="italic")
    axes.set(yticks=[], ylim=(len(ranked) - 0.4, -1.4))
    axes.spines[["left", "top", "right"]].set_visible(False)
