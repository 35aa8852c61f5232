"""The sentences under a table that say how each format was judged, and how it might do better."""

import re
from collections.abc import Iterable
from textwrap import shorten

from mpbench.errors import InputError
from mpbench.formats import parse_spec
from mpbench.report.summary import Line, Summary
from mpbench.suite.columns import BASELINE, DIRECT_CAST

_NARROW_BITS = 4  # operands this narrow gain from the post-training steps, even with no scales
_WIDE_SUM_BITS = 32
_MEANING = "the trained weights are rounded as they are"


def method_captions(summary: Summary) -> list[str]:
    """Names the direct casts, those that might gain from `+ptq`, and any that round gradients."""
    advice = [_ptq_advice(summary), _sum_advice(summary)]
    sentences = [_direct_casts(summary), *advice, _rounded_gradients(summary.lines)]
    return [sentence for sentence in sentences if sentence]


def _direct_casts(summary: Summary) -> str | None:
    if summary.methods == [DIRECT_CAST]:
        return f"Every format is a direct cast: {_MEANING}."
    if casts := [line for line in summary.lines if line.method == DIRECT_CAST]:
        return f"{_formats(casts)}: direct cast, in which {_MEANING}."
    if len(summary.methods) == 1 and summary.lines[0].first.cell.mode != "train":
        return f"No format is a direct cast; each is {summary.methods[0]}."
    return None


def _ptq_advice(summary: Summary) -> str | None:
    """Points to `+ptq` where a direct cast loses accuracy, unless the table has it already."""
    present = {(line.model, line.format) for line in summary.lines}
    losing = []
    for line in summary.lines:
        has_lost = _has_lost(summary, line) and not _has_narrow_integer_sum(line)
        is_tried = (line.model, f"{line.format}+ptq") in present
        if line.method == DIRECT_CAST and has_lost and not is_tried and _suits_ptq(line):
            losing.append(line)
    if not losing:
        return None
    name = losing[0].format.partition(" ")[0]  # without the folder that a report may have added
    return (
        f"Post-training steps may win back what is lost in {_formats(losing)}: "
        f"add +ptq in the grid, as in {name}+ptq."
    )


def _sum_advice(summary: Summary) -> str | None:
    """Points to `mpbench accumulators` where a narrow integer sum may be what loses accuracy."""
    lines = filter(_has_narrow_integer_sum, summary.lines)
    losing = [line for line in lines if _has_lost(summary, line)]
    if not losing:
        return None
    return (
        f"The sums may overflow in {_formats(losing)}: mpbench accumulators finds the width that "
        "each layer needs."
    )


def _has_lost(summary: Summary, line: Line) -> bool:
    return (summary.drop(line) or 0) > 0 and not line.within_noise


def _has_narrow_integer_sum(line: Line) -> bool:
    arithmetic = line.first.cell.arithmetic
    return bool(re.match(r"int\d", arithmetic.sum)) and arithmetic.sum_bits < _WIDE_SUM_BITS


def _suits_ptq(line: Line) -> bool:
    """Tells whether a line's operands are scaled, or very narrow."""
    arithmetic = line.first.cell.arithmetic
    if line.first.measurements.calibration or arithmetic.operand_bits <= _NARROW_BITS:
        return arithmetic.is_simulated
    try:
        return parse_spec(arithmetic.operands).is_scaled
    except InputError:  # a plugin's format, or one of PyTorch's own types
        return False


def _rounded_gradients(lines: list[Line]) -> str | None:
    rounding = []
    for line in lines:
        cell = line.first.cell
        arithmetic = cell.arithmetic
        keeps_float32 = arithmetic.own_backward and arithmetic.backward == BASELINE
        if cell.mode == "train" and arithmetic.is_simulated and not keeps_float32:
            rounding.append(line)
    if not rounding:
        return None
    remedy = "--backward fp32 keeps them in float32"
    return f"{_formats(rounding)}: gradients are rounded too; {remedy}."


def _formats(lines: Iterable[Line]) -> str:
    return shorten(", ".join(dict.fromkeys(line.format for line in lines)), 100)
