"""Heat maps by model and format: of the accuracy that is lost, and of the throughput."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm

from mpbench.report.drawing import Plot, plot, short_label
from mpbench.report.summary import (
    NOISE_MARK,
    NOISY_TIMING_MARK,
    SHARED_MARK,
    SLOWDOWN,
    THROUGHPUT,
    Line,
    Summary,
)
from mpbench.report.terminal import printable

_DARKEST_DROP = 50  # percentage points below fp32
_DROP_TICKS = (0, 1, 5, 10, 20, 50)
_DARK_SHADE = 0.68  # from which black text is hard to read
_ROW_INCHES = 0.24
_LETTER_INCHES = 0.085
_SHORTEST_KEY_INCHES = 1.3

Entry = tuple[Line, str, float | None]  # a line, its cell's text, and what decides its colour


def loss_map(summary: Summary, lines: list[Line], note: str) -> Plot:
    """Draws each line's gap from fp32. `note` ends the caption."""
    headline = summary.headline
    entries: list[Entry] = []
    for line in lines:
        drop = summary.drop(line)
        if line.figures[headline.name] is None:
            entries.append((line, line.status.partition(" ")[0], None))
        elif drop is None or line.is_baseline:
            entries.append((line, f"({summary.text(line, headline)})", None))
        else:
            entries.append((line, _marks_last(summary.text(line, summary.gap)), max(drop, 0)))
    is_percent = headline.unit == "%"
    darkest = _DARKEST_DROP if is_percent else (max(drop or 0 for *_, drop in entries) or 1)
    caption = (
        f"The change in {headline.heading} by model and format, against fp32"
        f"{', in percentage points' if is_percent else ''}. Darker cells lose more, and "
        f"{NOISE_MARK} marks a gap within noise. A figure in brackets is {headline.heading} itself."
    )

    def add_key(axes: Axes) -> None:
        columns, rows = axes.get_xlim()[1], axes.get_ylim()[0]
        height = max(0.5, _SHORTEST_KEY_INCHES / (rows * _ROW_INCHES))  # as a share of the map's
        place = axes.inset_axes((1 + 0.25 / columns, 1 - height, 0.2 / columns, height))
        key = axes.figure.colorbar(axes.collections[0], cax=place)
        key.set_label(printable(f"{'points of ' if is_percent else ''}{headline.heading} lost"))
        marks = f"{NOISE_MARK} within noise\n( ) {printable(headline.heading)} itself"
        axes.set_xlabel(marks, loc="left", fontsize=8)  # for a file that is sent with no caption
        if is_percent:
            key.set_ticks(_DROP_TICKS, labels=[*map(str, _DROP_TICKS[:-1]), f"{_DARKEST_DROP}+"])

    return _map("heat-map", caption + note, entries, "OrRd", PowerNorm(0.5, 0, darkest), add_key)


def throughput_map(summary: Summary, lines: list[Line], note: str) -> Plot:
    """Draws each line's samples a second. `note` ends the caption."""
    entries = [
        (line, _marks_last(summary.text(line, THROUGHPUT)), line.figures[SLOWDOWN.name])
        for line in lines
    ]
    caption = (
        "The simulation's throughput, in samples a second, which is not that of hardware built for "
        "the format. Darker cells are slower against fp32."
    )
    if any(line.noisy for line in lines):
        caption += f" {NOISY_TIMING_MARK} marks a timing that is too noisy to use."
    if any(line.shared_device for line in lines):
        caption += f" {SHARED_MARK} marks one from a shared device."
    slowest = max(2, *(slowdown or 0 for *_, slowdown in entries))

    def add_key(axes: Axes) -> None:
        key = "Simulated samples a second\nDarker is slower against fp32"
        if any(line.noisy for line in lines):
            key += f"\n{NOISY_TIMING_MARK} too noisy to use"
        axes.set_xlabel(key, loc="left", fontsize=8)

    return _map("throughput", caption + note, entries, "Blues", PowerNorm(0.5, 1, slowest), add_key)


def _marks_last(text: str) -> str:
    """Turns "~-0.8" into "-0.8 ~", since in small print a mark looks like a sign or a digit."""
    number = text.lstrip(NOISE_MARK + NOISY_TIMING_MARK + SHARED_MARK)
    return f"{number} {text.removesuffix(number)}".strip()


def _map(
    name: str,
    caption: str,
    entries: list[Entry],
    colours: str,
    shade: Normalize,
    add_key: Callable[[Axes], None],
) -> Plot:
    """Makes a map with a row for each format and a column for each model, or the reverse.

    The longer list goes down the page.
    """
    cells = {(line.format, line.model): (text, value) for line, text, value in entries}
    if len({model for _, model in cells}) > len({name for name, _ in cells}):
        cells = {(model, name): cell for (name, model), cell in cells.items()}
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = list(dict.fromkeys(column for _, column in cells))
    cell_inches = _LETTER_INCHES * max(7, *(len(text) + 1 for text, _ in cells.values()))

    def draw(axes: Axes) -> None:
        axes.set_position((0, 0, 1, 1))  # the labels go outside, so cells keep their size
        values = np.full((len(rows), len(columns)), np.nan)
        for (row, column), (text, value) in cells.items():
            y, x = rows.index(row), columns.index(column)
            values[y, x] = value
            colour = "white" if value is not None and shade(value) > _DARK_SHADE else "black"
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour)
        axes.pcolormesh(values, cmap=colours, norm=shade, edgecolors="white", lw=0.5)
        axes.xaxis.tick_top()
        axes.set_xticks(
            np.arange(len(columns)) + 0.5,
            list(map(short_label, columns)),
            rotation=35,
            ha="left",
            rotation_mode="anchor",
        )
        axes.set_yticks(np.arange(len(rows)) + 0.5, list(map(short_label, rows)))
        axes.tick_params(length=0)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
        add_key(axes)

    return plot(name, caption, (cell_inches * len(columns), _ROW_INCHES * len(rows)), draw)
