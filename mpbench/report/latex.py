r"""A report's tables and methods as LaTeX to `\input`, and as one document of them all."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby

from mpbench.report.cheapest import CHEAPEST_TITLE
from mpbench.report.contents import Chapter, Report
from mpbench.report.findings import blocks_of, heading_of, mismatch
from mpbench.report.summary import NOISE_MARK, NOISY_TIMING_MARK, SHARED_MARK
from mpbench.report.terminal import Grid, Legend, printable, wrapped_cell

FIRST_LINE = "% Written by mpbench report. Delete this line, and no later report replaces the file."

_MOST_ROWS = 36  # of one float, which cannot break across pages
_MOST_FIGURES = 12
_LONGEST_HEADING = 12  # over figures; longer ones are turned upright if there are several
_TALLEST_HEADING = 18  # letters, once it is upright
_MOST_WAITING_FLOATS = 10
_LONGEST_WORD = 14  # in a paragraph; a longer one may break after its punctuation
_JOINT = re.compile(r"(?<=[:/,+_])(?=.)")
_SHRUNK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_DAGGER = "\N{DAGGER}"  # for the noise mark, since in a paper a tilde before a figure means "about"
_LATEX = {
    **{mark: f"\\{mark}" for mark in "#$%&_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*-`'"},  # which a row's end, or a ligature, would take
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"$\sim$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "±": r"$\pm$",
    _DAGGER: r"$^\dagger$",
}
_LATEX_ACCENTS = {
    "\N{COMBINING GRAVE ACCENT}": "`",
    "\N{COMBINING ACUTE ACCENT}": "'",
    "\N{COMBINING CIRCUMFLEX ACCENT}": "^",
    "\N{COMBINING TILDE}": "~",
    "\N{COMBINING DIAERESIS}": '"',
    "\N{COMBINING CEDILLA}": "c",
}


def fragments(report: Report) -> dict[str, str]:
    r"""Gives the text of each file to `\input`, by its name."""
    header = f"{FIRST_LINE}\n% It needs \\usepackage{{booktabs,graphicx}}.\n"
    return {name: header + text for name, text in _parts(report)}


def as_latex(report: Report) -> str:
    """Returns a whole document that holds every fragment."""
    lines = [
        FIRST_LINE,
        r"\documentclass{article}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
        r"\raggedright",
    ]
    for chapter in report.chapters:
        lines += [rf"\section*{{{_latex(chapter.title)}}}", _prose(chapter.opening), ""]
        lines += [text for _, text in _chapter_parts(chapter, report.pivot)]
        lines.append(r"\clearpage")
    lines += [f"{text}\\clearpage" for _, text in _finding_parts(report)]
    return "\n".join([*lines, r"\end{document}", ""])


def _parts(report: Report) -> Iterator[tuple[str, str]]:
    for chapter in report.chapters:
        yield from _chapter_parts(chapter, report.pivot)
    yield from _finding_parts(report)


def _chapter_parts(chapter: Chapter, pivot: str | None) -> Iterator[tuple[str, str]]:
    summary = chapter.summary
    yield f"{chapter.name}-methods", _methods(chapter.methods)
    choice = chapter.cheapest_caption.replace(f"({NOISE_MARK})", f"({_DAGGER})")
    caption = f"{CHEAPEST_TITLE}, on {chapter.title}. {choice}"
    yield _table(f"{chapter.name}-cheapest", chapter.cheapest, caption)

    figures = {figure.name: figure for figure in summary.figures}
    figure = figures.get(pivot or "", summary.headline)
    unit = f" ({figure.unit})" if figure.unit else ""
    pivoted = summary.table(figure.name)
    pivoted = Grid(["format", *pivoted.headings[1:]], pivoted.rows, pivoted.labels)
    caption = f"The {figure.heading}{unit} of each model in each format, on {chapter.title}."
    yield _table(f"{chapter.name}-by-model", pivoted, caption + _marks(pivoted))

    results = summary.table()
    caption = f"Every result on {chapter.title}"
    caption += f"; {summary.task.caption}." if summary.task.caption else "."
    caption += _marks(results) + " Speeds are the simulation's, and any energy is an estimate."
    yield _table(f"{chapter.name}-results", results, caption, by_model=True)


def _methods(text: str) -> str:
    # TeX does not hyphenate names, so without wider spaces it would leave some in the margin.
    lines = [r"\begin{sloppypar}", r"\paragraph{Methods.}", _prose(text), r"\end{sloppypar}"]
    return "\n".join(lines) + "\n"


def _finding_parts(report: Report) -> Iterator[tuple[str, str]]:
    for finding, name in zip(report.findings, report.finding_names, strict=True):
        caption = f"{heading_of(finding)}. {mismatch(finding, report.sections) or ''}".strip()
        grids = [block for block in blocks_of(finding) if isinstance(block, Grid)]
        grids = [grid for grid in grids if grid.rows and not isinstance(grid, Legend)]
        for number, grid in enumerate(grids, 1):
            yield _table(f"{name}-table-{number}", grid, caption + _marks(grid))


def _marks(grid: Grid) -> str:
    """Gives a sentence for each mark that the table's figures have."""
    meanings = {
        NOISE_MARK: "a gap from fp32 within noise, by a paired test on the same samples",
        NOISY_TIMING_MARK: "a timing that is too noisy to use",
        SHARED_MARK: "throughput that was measured on a shared device",
    }
    starts = {mark for row in grid.rows for text in row[grid.labels :] for mark in text[:2]}
    sentences = (f" {mark} marks {text}." for mark, text in meanings.items() if mark in starts)
    return "".join(sentences).replace(NOISE_MARK, _DAGGER)


def _table(name: str, grid: Grid, caption: str, by_model: bool = False) -> tuple[str, str]:
    """Gives a name and its table, in as many floats as it takes to fit on pages."""
    lines = []
    for number, piece in enumerate(_pieces(grid, by_model)):
        if number and number % _MOST_WAITING_FLOATS == 0:
            lines.append(r"\clearpage")
        lines += [r"\begin{table}[htbp]", r"\centering\small"]
        if number:
            lines.append(rf"\caption{{Table~\ref{{tab:{name}}}, continued.}}")
        else:
            lines += [rf"\caption{{{_prose(caption)}}}", rf"\label{{tab:{name}}}"]
        lines += [r"\smallskip", _SHRUNK_TO_FIT, *_tabular(piece, by_model), "}", r"\end{table}"]
    return name, "\n".join(lines) + "\n"


def _pieces(grid: Grid, by_model: bool) -> Iterator[Grid]:
    """Cuts a table that is too long or too wide. Each piece keeps the columns of labels."""
    labels = grid.labels
    for left in range(labels, max(len(grid.headings), labels + 1), _MOST_FIGURES):
        for page in _pages(grid.rows, by_model):
            rows = [grid.headings, *page]
            headings, *body = (row[:labels] + row[left : left + _MOST_FIGURES] for row in rows)
            yield Grid(headings, body, labels)


def _pages(rows: list[list[str]], by_model: bool) -> list[list[list[str]]]:
    """Shares rows out among floats. With `by_model`, it keeps a model's together if they fit."""
    pages: list[list[list[str]]] = []
    room = 0
    for _, group in groupby(rows, lambda row: row[0] if by_model else ""):
        model_rows = list(group)
        for top in range(0, len(model_rows), _MOST_ROWS):
            part = model_rows[top : top + _MOST_ROWS]
            height = len(part) + 1  # with the model's name
            if height > room:
                pages.append([])
                room = _MOST_ROWS
            pages[-1] += part
            room -= height
    return pages


def _tabular(grid: Grid, by_model: bool) -> list[str]:
    """Lays out a table. With `by_model`, the first column becomes headings between the rows."""
    first = 1 if by_model else 0
    labels = grid.labels
    headings = list(map(_latex, grid.headings))
    if sum(len(heading) > _LONGEST_HEADING for heading in grid.headings[labels:]) > 2:
        headings[labels:] = map(_upright, grid.headings[labels:])
    alignments = "l" * (labels - first) + "r" * (len(headings) - labels)
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", _row(headings[first:])]
    for model, rows in groupby(grid.rows, lambda row: row[0] if by_model else ""):
        lines.append(r"\midrule")
        if by_model:
            lines.append(
                _row([rf"\multicolumn{{{len(alignments)}}}{{l}}{{\emph{{{_latex(model)}}}}}"])
            )
        for row in rows:
            lines.append(_row([*map(_latex, row[first:labels]), *map(_figure, row[labels:])]))
    return [*lines, r"\bottomrule", r"\end{tabular}%"]


def _upright(heading: str) -> str:
    """Turns a heading on its end, in lines short enough to leave the page to the rows."""
    lines = r"\\".join(map(_latex, wrapped_cell(heading, _TALLEST_HEADING)))
    return rf"\rotatebox{{90}}{{\shortstack[l]{{{lines}}}}}"


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _figure(text: str) -> str:
    """Escapes a figure, with a minus sign for a hyphen and a dagger after one within noise."""
    figure = re.sub(r"^\{-\}(?=\d)", "{$-$}", _latex(text.removeprefix(NOISE_MARK)))
    if text.startswith(NOISE_MARK):
        return rf"{figure}\rlap{{{_latex(_DAGGER)}}}"  # of no width, so that the digits line up
    return figure


def _prose(text: str) -> str:
    """Escapes a paragraph, and lets its long specs and names break across lines."""
    words = []
    for word in text.split(" "):
        parts = _JOINT.split(word) if len(word) > _LONGEST_WORD else [word]
        words.append(r"\allowbreak{}".join(map(_latex, parts)))
    return " ".join(words)


def _latex(text: str) -> str:
    """Escapes text for LaTeX."""
    return "".join(map(_latex_letter, unicodedata.normalize("NFC", printable(text))))


def _latex_letter(letter: str) -> str:
    """Spells one character. One that LaTeX's usual fonts lack becomes its code point."""
    if letter in _LATEX:
        return _LATEX[letter]
    if letter.isascii():
        return letter
    decomposed = unicodedata.normalize("NFD", letter)
    base, accent = decomposed[0], decomposed[1:]
    if base.isascii() and base.isalpha() and accent in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[accent]}{{{base}}}"
    return f"U+{ord(letter):04X}"
