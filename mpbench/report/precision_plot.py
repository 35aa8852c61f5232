"""Plots formats' precision against magnitude in the terminal, over one shared axis.

A binade is the magnitudes from one power of two to the next, and is known by its exponent.
"""

import math
from collections.abc import Mapping

import numpy as np
from rich.console import Console

from mpbench.formats import KernelFormat, TableFormat
from mpbench.report.terminal import say, say_wrapped

MOST_FORMATS = 12

_COLUMNS = 72
_MARGIN = 6  # for the labels of the vertical axis
_ROWS = 3
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_EIGHTHS_IN_ASCII = " __..==##"
_TICK_SPACING = 8  # columns, at least

Profile = dict[int, float]  # significant bits, by binade


def precision_by_binade(target: KernelFormat) -> Profile:
    """Returns the significant bits that a format has in each binade of its range.

    A table has those of a float whose values are as dense there, which may be under 1.
    """
    binades = range(math.frexp(target.smallest)[1] - 1, target.max_exponent + 1)
    if not isinstance(target, TableFormat):
        return {e: min(target.precision, e - target.step_exponent + 1) for e in binades}
    positive = [value for value in target.table.values if value > 0]
    magnitudes = np.array(positive or target.table.magnitudes)
    exponents, indices = np.log2(magnitudes), np.arange(len(magnitudes))
    profile = {}
    for exponent in binades:
        low, high = max(2.0**exponent, magnitudes[0]), min(2.0 ** (exponent + 1), magnitudes[-1])
        if low < high:
            places = np.interp(np.log2([low, high]), exponents, indices)
            mean_step = (high - low) / (places[1] - places[0])
            profile[exponent] = 1 + exponent - math.log2(mean_step)
        elif low == high:  # the binade has one value, which is the last
            profile[exponent] = min(profile.get(exponent - 1, 1), 1)
    return profile


def print_precision_plot(console: Console, formats: Mapping[str, KernelFormat]) -> None:
    """Prints a strip of bars for each format, by name. All have the same axes."""
    names = list(formats)[:MOST_FORMATS]
    profiles = {name: precision_by_binade(formats[name]) for name in names}
    columns = _columns(list(profiles.values()))
    most_bits = math.ceil(round(max(1, *(max(p.values()) for p in profiles.values())), 1))
    blocks = _EIGHTHS_IN_ASCII if console.options.ascii_only else _EIGHTHS
    say(console, "Significant bits against magnitude", "bold")
    for name, profile in profiles.items():
        peak = round(max(profile.values()), 1)
        extent = f"2^{min(profile)} to 2^{max(profile) + 1}"
        say_wrapped(console, f"{name}: up to {peak:g}, within {extent}")
        eighths = [_height(profile, binades, most_bits) for binades in columns]
        for row in reversed(range(_ROWS)):
            label = f"{most_bits} |" if row == _ROWS - 1 else "|"
            bars = "".join(blocks[min(max(height - 8 * row, 0), 8)] for height in eighths)
            say(console, f"{label:>{_MARGIN}}{bars}".rstrip())
    for line in _axis(columns):
        say(console, line, "dim")
    if len(formats) > MOST_FORMATS:
        say(console, f"Only the first {MOST_FORMATS} of {len(formats)} formats are drawn.", "dim")


def _columns(profiles: list[Profile]) -> list[range]:
    """Gives the binades of each column. Wide formats are cut off, so as not to crush the others."""
    low, high = min(map(min, profiles)), max(map(max, profiles)) + 1
    narrow = [profile for profile in profiles if len(profile) <= _COLUMNS]
    if narrow and high - low > _COLUMNS:
        low, high = min(map(min, narrow)), max(map(max, narrow)) + 1
        spare = max(_COLUMNS - (high - low), 0)
        low, high = low - spare // 2, high + spare - spare // 2
    step = math.ceil((high - low) / _COLUMNS)
    repeats = max(min(_COLUMNS // (high - low), _TICK_SPACING), 1)
    return [range(start, start + step) for start in range(low, high, step) for _ in range(repeats)]


def _height(profile: Profile, binades: range, most_bits: int) -> int:
    """Gives a column's height in eighths of a row. Within the format's range it is never 0."""
    bits = [profile[exponent] for exponent in binades if exponent in profile]
    return max(round(max(bits) / most_bits * _ROWS * 8), 1) if bits else 0


def _axis(columns: list[range]) -> list[str]:
    """Draws the horizontal axis, and labels it at round powers of two."""
    binades_in_a_column = (columns[-1].stop - columns[0].start) / len(columns)
    step = 2 ** max(math.ceil(math.log2(_TICK_SPACING * binades_in_a_column)), 0)
    line, labels = " " * (_MARGIN - 1) + "+", ""
    for index, binades in enumerate(columns):
        ticks = [exponent for exponent in binades if exponent % step == 0]
        if ticks and (index == 0 or columns[index - 1] != binades):
            labels = labels.ljust(len(line) - 2) + (f"2^{ticks[0]}" if ticks[0] else "  1")
            line += "+"
        else:
            line += "-"
    return [line, labels]
