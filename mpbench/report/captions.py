"""The sentences under a table: what it measured, and what its marks mean."""

from textwrap import shorten

from mpbench.report.method_captions import method_captions, next_steps
from mpbench.report.phrases import commonest_text, grouped, listed, named_by_format
from mpbench.report.rows import LARGEST_SPREAD, Row
from mpbench.report.sections import Section
from mpbench.report.summary import (
    ENERGY,
    MULTIPLIER_ERROR,
    NOISE_MARK,
    NOISY_TIMING_MARK,
    SHARED_MARK,
    Line,
    Summary,
)
from mpbench.suite.columns import FINE_TUNED
from mpbench.suite.energy import BUILT_IN


def captions(section: Section, summary: Summary) -> list[str]:
    """Lists the sentences that go under a section's table, where it has no legend."""
    sentences = run_notes(section, summary) + next_steps(summary) + energy_notes(section)
    if MULTIPLIER_ERROR in summary.telling_figures():
        sentences.append("A multiplier's mean error is the absolute one, over all its products.")
    if any(line.has_several_seeds for line in summary.lines):
        sentences.append(f"sd is {summary.headline.heading}'s standard deviation.")
    sentences += [f"{mark} marks {meaning}" for mark, meaning in marks_in(summary.lines).items()]
    sentences.append("Throughput is the simulation's, not that of hardware built for the format.")
    return sentences


def run_notes(section: Section, summary: Summary) -> list[str]:
    """Lists the sentences that say what was run, and how."""
    lines = summary.lines
    sentences = [_measurement(section)]
    if section.missing:
        sentences.append(f"{section.missing} more cell(s) of the suite have no record yet.")
    if section.outdated:
        names = shorten("; ".join(section.outdated), 600)
        sentences.append(
            f"Left out, as outdated by a later shard; run their shards again: {names}."
        )
    sentences += _preprocessing(lines)
    sentences += _settings(lines)
    sentences += method_captions(summary)
    if any(line.has_several_seeds for line in lines):
        sentences.append("Means over the seeds, each against its own fp32.")
    return sentences


def marks_in(lines: list[Line]) -> dict[str, str]:
    """Gives each mark that these lines have, with the kind of figure that it stands before."""
    marks = {}
    if any(line.within_noise for line in lines):
        marks[NOISE_MARK] = "a gap within noise, by a paired test on the same samples."
    if any(line.shared_device for line in lines):
        marks[SHARED_MARK] = "throughput that was measured while workers shared a device."
    if any(line.noisy for line in lines):
        marks[NOISY_TIMING_MARK] = (
            f"a timing that is too noisy to use: it is uncertain by over {LARGEST_SPREAD:g}%, or "
            "had too few batches. More samples and an idle machine help."
        )
    return marks


def _measurement(section: Section) -> str:
    """Says what was measured, as in "Evaluated on 1,000 samples of mnist"."""
    verb = "Evaluated"
    if section.trains:
        methods = [row.measurements.method for row in section.rows if row.measurements.method]
        fine_tunes = bool(methods) and all(FINE_TUNED in method for method in methods)
        verb = f"{'Fine-tuned' if fine_tunes else 'Trained'} in each format, then evaluated"
    size = f"{section.samples:,} samples of " if section.samples else ""
    ending = f"; {section.task.caption}" if section.task.caption else ""
    return f"{verb} on {size}{section.dataset}{ending}."


def energy_notes(section: Section) -> list[str]:
    """Says what the energy is, and where its figures are from."""
    priced = [row for row in section.rows if row.energy_uj is not None]
    unpriced = [row for row in section.rows if row.no_price]
    if not priced:
        if unpriced and unpriced[0].energy_source != BUILT_IN.source:
            return [f"There is no estimate of energy: {unpriced[0].no_price}."]
        return []
    sources = list(dict.fromkeys(row.energy_source for row in priced))
    sentences = [
        f"Energy ({ENERGY.heading}, microjoules a sample) is an estimate of the arithmetic alone, "
        f"from {' or '.join(sources)}."
    ]
    if len(sources) > 1:
        sentences.append("Energies from different tables do not compare; see energy_source.")
    if any(_is_integer_without_sum(row) for row in priced):
        sentences.append("Integers with no sum of their own are charged a 32-bit integer add.")
    if unpriced:
        where = unpriced[0].cell.format
        if (count := len({row.cell.format for row in unpriced})) > 1:
            where = f"{count} formats, such as {where}"
        sentences.append(
            f"It is empty in {where}: {unpriced[0].no_price}. --energy FILE takes your own figures."
        )
    return [" ".join(sentences)]


def _is_integer_without_sum(row: Row) -> bool:
    adders = {count.datapath.adder for count in row.measurements.mac_counts}
    return "int32" in adders and row.cell.arithmetic.sum == "pytorch"


def _preprocessing(lines: list[Line]) -> list[str]:
    return _sentences([(line.model, str(line.first.inputs)) for line in lines], "model")


def _settings(lines: list[Line]) -> list[str]:
    """Names each format's settings, and its model too where the models' settings differ."""
    described = []
    for line in lines:
        cell = line.first.cell
        described.append((line, cell.arithmetic.describe_settings(cell.mode == "train")))
    return _sentences(named_by_format(described), "format")


def _sentences(described: list[tuple[str, str]], noun: str) -> list[str]:
    """Makes a sentence "a, b: description." of the names that share each description."""
    groups = grouped(described)
    commonest = commonest_text(groups)
    subjects = {text: listed(names) for text, names in groups.items() if text and text != commonest}
    if commonest:
        subjects[commonest] = f"Every other {noun}" if subjects else f"Every {noun}"
    return [f"{subject}: {shorten(text, 200)}." for text, subject in subjects.items()]
