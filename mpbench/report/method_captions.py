"""The sentences under a table that say how each format was judged, and how it might do better."""

import re
from collections.abc import Iterable

from mpbench.errors import InputError
from mpbench.formats import parse_spec
from mpbench.report.phrases import FEW_NAMES, listed
from mpbench.report.summary import Line, Summary
from mpbench.suite.columns import BASELINE, DIRECT_CAST

_WIDE_SUM_BITS = 32
_MEANING = "the trained weights are rounded as they are"


def method_captions(summary: Summary) -> list[str]:
    """Names the direct casts, and any formats that round gradients."""
    sentences = [_direct_casts(summary), _rounded_gradients(summary.lines)]
    return [sentence for sentence in sentences if sentence]


def next_steps(summary: Summary) -> list[str]:
    """Says what to try for the formats that lost accuracy, with one sentence for each remedy."""
    losing = [line for line in summary.lines if _has_lost(summary, line)]
    with_narrow_sums = [line for line in losing if _has_narrow_integer_sum(line)]
    others = [line for line in losing if not _has_narrow_integer_sum(line)]
    to_fit = [line for line in others if _may_gain_from_ptq(summary, line)]
    to_explain = [line for line in others if line not in to_fit and _can_be_explained(line)]
    sentences = []
    if to_fit:
        sentences.append(
            f"Post-training steps may win back what is lost in {_formats(to_fit)}: "
            f"add +ptq in the grid, as in {to_fit[0].entry}+ptq."
        )
    if with_narrow_sums:
        sentences.append(
            f"The sums may overflow in {_formats(with_narrow_sums)}: mpbench accumulators finds "
            "the width that each layer needs."
        )
    if to_explain:
        worst = max(to_explain, key=lambda line: summary.drop(line) or 0)
        sentences.append(
            f"To find why {worst.model} loses accuracy in {worst.entry}, and a remedy, give "
            f"mpbench explain the run's flags and --grid {worst.entry}."
        )
    return sentences


def _direct_casts(summary: Summary) -> str | None:
    if summary.methods == [DIRECT_CAST]:
        return f"Every format is a direct cast: {_MEANING}."
    if casts := [line for line in summary.lines if line.method == DIRECT_CAST]:
        others = [line for line in summary.lines if line.method not in ("", DIRECT_CAST)]
        if (
            len({line.format for line in others})
            <= FEW_NAMES
            < len({line.format for line in casts})
        ):
            return f"Every format but {_formats(others)} is a direct cast: {_MEANING}."
        return f"{_formats(casts)}: direct cast, in which {_MEANING}."
    if len(summary.methods) == 1 and summary.lines[0].first.cell.mode != "train":
        return f"No format is a direct cast; each is {summary.methods[0]}."
    return None


def _may_gain_from_ptq(summary: Summary, line: Line) -> bool:
    """Tells whether `+ptq` suits a direct cast, unless the table has it already."""
    if line.method != DIRECT_CAST or not _suits_ptq(line):
        return False
    fitted = line.model, f"{line.entry}+ptq"
    return all((other.model, other.entry) != fitted for other in summary.lines)


def _can_be_explained(line: Line) -> bool:
    """Tells whether `explain` takes a line. It needs a spec, and in training takes no steps."""
    cell = line.first.cell
    return cell.arithmetic.is_simulated and not (cell.mode == "train" and "+" in cell.format)


def _has_lost(summary: Summary, line: Line) -> bool:
    return (summary.drop(line) or 0) > 0 and not line.within_noise


def _has_narrow_integer_sum(line: Line) -> bool:
    arithmetic = line.first.cell.arithmetic
    return bool(re.match(r"int\d", arithmetic.sum)) and arithmetic.sum_bits < _WIDE_SUM_BITS


def _suits_ptq(line: Line) -> bool:
    """Tells whether a line's operands are scaled. If not, their range is the first suspect."""
    arithmetic = line.first.cell.arithmetic
    if line.first.measurements.calibration:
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
    return listed(line.format for line in lines)
