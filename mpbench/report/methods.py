"""What a report says was run: a section's title, its opening sentences and its "Methods"."""

from collections import Counter
from collections.abc import Iterable

from mpbench.formats.native import NATIVE_TYPES
from mpbench.report.phrases import commonest_text, grouped, listed, named_by_format
from mpbench.report.rows import Row
from mpbench.report.sections import Section
from mpbench.report.summary import Line, Summary
from mpbench.suite.columns import DIRECT_CAST
from mpbench.tasks.statistics import SIGNIFICANCE

_MOST_NAMES = 24
_LIBRARIES = {
    "mpbench": "mpbench",
    "torch": "PyTorch",
    "torchvision": "torchvision",
    "timm": "timm",
}
_TRAINING_SETTINGS = {
    "opt": "optimizer",
    "lr": "peak learning rate",
    "momentum": "momentum",
    "weight_decay": "weight decay",
    "sched": "schedule",
    "batch_size": "batch size",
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
        *_arithmetic(lines),
        *_weights(lines),
        f"Each model was evaluated on {_data(section)}{_seeds(rows)}.",
        _for_each("Preprocessing", [(row.cell.model, _preprocessing(row)) for row in rows]),
        _calibration(lines),
        _statistics(summary, rows),
        _versions(rows),
    ]
    return " ".join(filter(None, sentences))


def _arithmetic(lines: list[Line]) -> list[str]:
    compared = [line for line in lines if not line.is_baseline]
    sentences = ["The baseline, fp32, is the unchanged model in PyTorch's float32."]
    if any(line.first.cell.arithmetic.is_simulated for line in compared):
        sentences.append(
            "The formats were simulated in the models' sums of products, such as convolutions and "
            "linear layers; other operations stayed in float32 unless they are named here."
        )
        if compared[0].first.cell.mode == "train":
            sentences.append("The backward pass was simulated too, unless its setting is fp32.")
    datapaths = _shortened(grouped((line.format, _datapath(line)) for line in compared))
    sentences += [f"In {names}, {text}." for text, names in datapaths.items()]
    settings = [(line, _settings(line.first)) for line in compared]
    return [*sentences, _for_each("Further settings", named_by_format(settings))]


def _settings(row: Row) -> str:
    """Lists what a format's name leaves out, and any MACs that the simulation did not reach."""
    parts = [row.cell.arithmetic.describe_settings(row.cell.mode == "train")]
    coverage = row.measurements.mac_coverage
    if coverage is not None and coverage < 100 and row.cell.arithmetic.is_simulated:
        parts.append(f"{coverage:.4g}% of the multiply-accumulates ran in the format")
    return "; ".join(filter(None, parts))


def _datapath(line: Line) -> str:
    arithmetic = line.first.cell.arithmetic
    operands, product, sum_format = arithmetic.operands, arithmetic.product, arithmetic.sum
    if operands in NATIVE_TYPES:
        return "the model ran in PyTorch's own type, with no simulation"
    if not arithmetic.is_simulated:
        return f"the operands were {operands}"
    if sum_format == "pytorch":
        return "the operands were rounded, and then multiplied and added by PyTorch in float32"
    if operands == product == sum_format:
        return "the operands, every product and every partial sum were rounded to that format"
    return f"the operands were {operands}, the products {product} and the sums {sum_format}"


def _weights(lines: list[Line]) -> list[str]:
    """Says how the weights came to each format, and how any training went."""
    described = []
    for line in lines:
        method = line.method
        if method == DIRECT_CAST:
            method = "rounded as they were (a direct cast)"
        elif method == "ptq":
            method = "fitted to the format by the post-training steps of +ptq"
        if not line.is_baseline:
            described.append((line, method))
    training = [(line.model, _training(line.first)) for line in lines]
    sentences = [_for_each("Weights", named_by_format(described)), _for_each("Training", training)]
    if any(line.first.cell.arithmetic.operands.startswith("wage:") for line in lines):
        sentences.append("WAGE used its own optimizer, learning rate and loss.")
    return sentences


def _training(row: Row) -> str:
    """Describes a model's training, in its format or beforehand in float32, if it had any."""
    settings = dict(row.identity.settings)
    if row.measurements.learning_rate:  # the settings have no rate if the run took the default
        settings["lr"] = row.measurements.learning_rate
    epochs = settings.get("epochs") or len(row.measurements.epochs or ())
    if not epochs:
        return ""
    where = "" if row.cell.mode == "train" else " in float32"
    parts = [f"{epochs} {'epoch' if epochs == 1 else 'epochs'}{where}"]
    for key, name in _TRAINING_SETTINGS.items():
        if settings.get(key) is not None:
            parts.append(f"{name} {settings[key]}")
    return ", ".join(parts)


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
    sentence = _for_each("Calibration", named_by_format(described))
    if any(text.startswith("mse") for _, text in described):
        sentence += " Under mse, each range is the one with the least mean squared error."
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
    return f"The software was {_listed(versions)}{device}."


def _data(section: Section) -> str:
    if section.samples:
        return f"{section.samples:,} samples of {section.dataset}"
    return section.dataset


def _seeds(rows: list[Row]) -> str:
    seeds = [str(seed) for seed in sorted({row.cell.seed for row in rows})]
    if len(seeds) == 1:
        return f", with seed {seeds[0]}"
    return f", and figures are means over seeds {_listed(seeds)}"


def _for_each(topic: str, described: list[tuple[str, str]]) -> str:
    """Makes one sentence of the names' texts, and names none if all have the same text."""
    groups = grouped(described)
    if list(groups) in ([], [""]):
        return ""
    if len(groups) == 1:
        return f"{topic}: {described[0][1]}."
    parts = [f"for {names}, {text}" for text, names in _shortened(groups).items() if text]
    return f"{topic}: {'; '.join(parts)}."


def _shortened(groups: dict[str, list[str]]) -> dict[str, str]:
    """Lists each text's names. If every name has a text, a long list goes last as "the others"."""
    commonest = commonest_text(groups)
    names_by_text = {text: _listed(names) for text, names in groups.items() if text != commonest}
    if commonest:
        names_by_text[commonest] = "the others" if names_by_text else "all of them"
    return names_by_text


def _counted(names: Iterable[str], noun: str) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) == 1:
        return distinct[0]
    return f"{len(distinct)} {noun}s ({_listed(distinct)})"


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        return listed(names, _MOST_NAMES)
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
