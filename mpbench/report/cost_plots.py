"""Plots of the headline metric, such as top-1, against bits and against energy.

A 32-bit sum would hide the gap between 4-bit and 8-bit operands, so the operands have a plot of
their own. The weights and the whole MAC get one where it shows something more.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, LogLocator

from mpbench.formats.costs import MeanBits
from mpbench.report.drawing import Plot, add_legend, axis_label, plain_numbers, plot, short_label
from mpbench.report.summary import ENERGY, Line, Summary

_SIZE = 7.5, 3.8
_MOST_NAMED_POINTS = 16
_TELLING_BITS = 1  # a smaller difference, as from scales, is worth no plot of its own
_BIT_TICKS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 256, 512)

Costs = list[tuple[Line, float]]


@dataclass(frozen=True)
class _CostAxis:
    label: str
    has_bits: bool = True


_OPERAND_AXIS = _CostAxis("bits of an operand, with its scales: the mean over the MACs")
_WEIGHT_AXIS = _CostAxis("bits of a weight, with its scales: the mean over the MACs")
_MAC_AXIS = _CostAxis("bits of an operand and of the sum: the mean over the MACs")
_ENERGY_AXIS = _CostAxis(
    "microjoules a sample: an estimate of the arithmetic alone", has_bits=False
)


def plots_against_cost(summary: Summary, models: list[str], note: str) -> Iterator[Plot]:
    """Draws these models' headlines against each cost. `note` ends each caption."""
    title = summary.headline.heading.capitalize()
    lines = [
        line
        for line in summary.lines
        if line.model in models and line.figures[summary.headline.name] is not None
    ]

    def against(what: str, axis: _CostAxis, costs: Costs, remark: str) -> Plot:
        caption = f"{title} against {what}, with any 95% intervals. Lines join the best."
        return plot(caption + remark + note, _SIZE, partial(_draw, summary, models, axis, costs))

    widths = [(line, bits) for line in lines if (bits := _bits_of(line))]
    remark = ""
    if any(line.first.bits is None for line in lines):
        remark = (
            " Records with no count of their MACs stand at their spec's widths, and are left out "
            "if they have rules or another spec to evaluate in."
        )
    if widths:
        costs = [(line, (bits.mac_weight_bits + bits.mac_input_bits) / 2) for line, bits in widths]
        yield against("the operands' bits", _OPERAND_AXIS, costs, remark)
    if any(abs(bits.mac_weight_bits - bits.mac_input_bits) > _TELLING_BITS for _, bits in widths):
        costs = [(line, bits.mac_weight_bits) for line, bits in widths]
        yield against("the weights' bits", _WEIGHT_AXIS, costs, remark)
    if len({bits.mac_sum_bits for _, bits in widths}) > 1:
        costs = [(line, bits.bits_per_mac) for line, bits in widths]
        yield against("the bits a MAC", _MAC_AXIS, costs, remark)

    for source in dict.fromkeys(line.first.energy_source for line in lines):
        of_table = [line for line in lines if line.first.energy_source == source]
        costs = [(line, energy) for line in of_table if (energy := line.figures[ENERGY.name])]
        remark = f" It is an estimate of the arithmetic alone, from {source}."
        if len(costs) < len(of_table):
            remark += f" {len(of_table) - len(costs)} of {len(of_table)} results have no price."
        if len({line.format for line, _ in costs}) > 1:
            yield against("energy", _ENERGY_AXIS, costs, remark)


def _bits_of(line: Line) -> MeanBits | None:
    """Gives a line's widths. An older record has its spec's, if all its layers are in that."""
    arithmetic = line.first.cell.arithmetic  # of its first seed, as of all
    if line.first.bits or arithmetic.rules or arithmetic.eval_spec:
        return line.first.bits
    operand_bits, sum_bits = arithmetic.operand_bits, arithmetic.sum_bits
    return MeanBits(0, operand_bits, operand_bits, sum_bits, operand_bits + sum_bits)


def _draw(summary: Summary, models: list[str], axis: _CostAxis, costs: Costs, axes: Axes) -> None:
    headline = summary.headline
    sign = -1 if headline.higher_is_better else 1
    for number, model in enumerate(models):
        points = [
            (cost, line.figures[headline.name] or 0, line.figures[summary.margin.name] or 0)
            for line, cost in costs
            if line.model == model
        ]
        if not points:
            continue
        colour = f"C{number}"
        places, values, margins = zip(*points, strict=True)
        axes.errorbar(places, values, margins, fmt="o", ms=3, lw=0.5, color=colour)
        front: list[tuple[float, float]] = []  # each is better than all that cost less
        for cost, value, _ in sorted(points, key=lambda point: (point[0], sign * point[1])):
            if not front or sign * value < sign * front[-1][1]:
                front.append((cost, value))
        axes.plot(*zip(*front, strict=True), color=colour, label=short_label(model))
    axes.set(xscale="log", xlabel=axis.label, ylabel=axis_label(headline))
    ticks = FixedLocator(_BIT_TICKS) if axis.has_bits else LogLocator(subs=(1, 2, 5))
    axes.xaxis.set_major_locator(ticks)
    axes.minorticks_off()
    plain_numbers(axes.xaxis)
    if len(costs) <= _MOST_NAMED_POINTS:
        _name_points(costs, axes)
    add_legend(axes)


def _name_points(costs: Costs, axes: Axes) -> None:
    """Names the formats above the plot. Those that would overprint share a label."""
    places = sorted((cost, line.format) for line, cost in costs)
    least_ratio = (places[-1][0] / places[0][0]) ** 0.025
    names: dict[float, dict[str, None]] = {}
    place = 0.0
    for cost, name in places:
        if cost > place * least_ratio:
            place = cost
        names.setdefault(place, {})[name] = None
    labels = [short_label(", ".join(alike)) for alike in names.values()]
    top = axes.secondary_xaxis("top")
    top.set_xticks(list(names), labels, rotation=60, ha="left", rotation_mode="anchor", fontsize=7)
    top.minorticks_off()
