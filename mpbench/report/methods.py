"""What a report says was run: a section's title, its opening sentences and its "Methods"."""

from collections import Counter
from collections.abc import Iterable

from mpbench.formats.settings import CALIBRATION_METHODS
from mpbench.report.methods_of_formats import arithmetic_sentences, weights_sentences
from mpbench.report.methods_terms import term_sentences
from mpbench.report.phrases import for_each, in_words, named_by_format
from mpbench.report.rows import Row
from mpbench.report.sections import Section
from mpbench.report.summary import Line, Summary
from mpbench.suite.columns import TRAINED
from mpbench.tasks.statistics import SIGNIFICANCE

_LIBRARIES = {
    "mpbench": "mpbench",
    "torch": "PyTorch",
    "torchvision": "torchvision",
    "timm": "timm",
}


def section_titles(sections: list[Section]) -> list[str]:
    """Names each section by its data, and then by its folders or samples if two are alike."""
    titles = []
    for section in sections:
        title = section.dataset
        if section.samples:
            title += f", {section.samples:,} samples"
        if section.trains:
            title += ", trained in each format"
        titles.append(title)
    titles = _told_apart(titles, [", ".join(section.runs) for section in sections])
    return _told_apart(titles, [f"samples {each.rows[0].cell.sample_id}" for each in sections])


def _told_apart(titles: list[str], details: list[str]) -> list[str]:
    """Adds its detail to each title that another section has too."""
    counts = Counter(titles)
    return [
        title if counts[title] == 1 else f"{title} ({detail})"
        for title, detail in zip(titles, details, strict=True)
    ]


def what_was_run(section: Section) -> str:
    """Names a section's models, formats and data, and counts the cells that have no result."""
    cells = [row.cell for row in section.rows]
    models = _counted((cell.model for cell in cells), "model")
    formats = _counted((cell.format for cell in cells), "format")
    verb = "trained and evaluated" if section.trains else "evaluated"
    subject = "These runs" if len(section.runs) > 1 else "This run"
    text = f"{subject} {verb} {models} in {formats}, on {_data(section)}."
    for status, count in Counter(row.status for row in section.rows).items():
        if status != "ok":
            text += f" {count} of the {len(cells)} results {status}."
    if section.missing:
        text += f" The suite is unfinished, with {section.missing} more to come."
    return text


def methods(section: Section, summary: Summary) -> str:
    """Gives a paragraph for a paper, from the records and not from what is installed now."""
    lines = [line for line in summary.lines if line.samples]
    rows = [row for row in section.rows if row.status != "failed"]
    if not rows:
        return "Nothing was measured, since every result failed."
    sentences = [
        *arithmetic_sentences(lines),
        *term_sentences(rows),
        *weights_sentences(lines),
        f"Each model was evaluated on {_data(section)}{_seeds(rows)}.",
        for_each("Preprocessing", [(row.cell.model, _preprocessing(row)) for row in rows]),
        _calibration(lines),
        _statistics(summary, rows),
        _versions(rows),
    ]
    return " ".join(filter(None, sentences))


def _preprocessing(row: Row) -> str:
    interpolation = row.identity.preprocessing.get("interpolation")
    is_resized = row.inputs.input_size.count("x") == 2 and row.inputs.crop_mode != "stored"
    parts = [str(row.inputs)]
    if interpolation and is_resized:
        parts.append(f"{interpolation} resizing")
    if row.measurements.data_dtype not in (None, "float32"):
        parts.append(f"held in {row.measurements.data_dtype}")
    return ", ".join(parts)


def _calibration(lines: list[Line]) -> str:
    described = [(line, str(line.first.values["calibration"] or "")) for line in lines]
    sentence = for_each("Calibration", named_by_format(described))
    if any(text.endswith("the other half") for _, text in described):
        sentence += (
            " The data had no other samples, so each half of the evaluated ones was scored with "
            "scales from the other half."
        )
    calibrated = [line for line, text in described if text.startswith(CALIBRATION_METHODS)]
    if any(TRAINED in line.method.split(", ") for line in calibrated):
        sentence += " It came after the training, which took its scales from each tensor."
    if any(text.startswith("mse") for _, text in described):
        sentence += " Under mse, each activation's range has the least mean squared error."
    return sentence or "No format was calibrated."


def _statistics(summary: Summary, rows: list[Row]) -> str:
    if all(row.figures.get("p_value") is None for row in rows):
        return ""
    terms = summary.task.statistics_terms
    seeds = ""
    if any(line.has_several_seeds for line in summary.lines):
        seeds = " for any seed, or if the seeds differ in its sign"
    return (
        f"Intervals are {terms.intervals}. A gap from fp32 is within noise if {terms.paired_test} "
        f"on the same samples gives a p-value of {SIGNIFICANCE} or more{seeds}, with no "
        "correction for testing several formats."
    )


def _versions(rows: list[Row]) -> str:
    def recorded(key: str) -> str:
        values = (row.identity.machine.get(key) for row in rows)
        return " or ".join(dict.fromkeys(str(value) for value in values if value))

    versions = [f"{name} {recorded(key)}" for key, name in _LIBRARIES.items() if recorded(key)]
    if not versions:
        return "The records do not name the software's versions."
    device = f", on {recorded('device')}" if recorded("device") else ""
    return f"The software was {in_words(versions)}{device}."


def _data(section: Section) -> str:
    if section.samples:
        return f"{section.samples:,} samples of {section.dataset}"
    return section.dataset


def _seeds(rows: list[Row]) -> str:
    seeds = [str(seed) for seed in sorted({row.cell.seed for row in rows})]
    if len(seeds) == 1:
        return f", with seed {seeds[0]}"
    return f", and figures are means over seeds {in_words(seeds)}"


def _counted(names: Iterable[str], noun: str) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) == 1:
        return distinct[0]
    return f"{len(distinct)} {noun}s ({in_words(distinct)})"
