"""What a report holds, whatever the kind of file: a chapter for each section and each finding."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from mpbench.analysis.findings import Finding
from mpbench.report.captions import captions
from mpbench.report.cheapest import cheapest_caption, cheapest_table
from mpbench.report.methods import methods, section_titles, what_was_run
from mpbench.report.sections import Section
from mpbench.report.summary import Summary
from mpbench.report.terminal import Grid

if TYPE_CHECKING:
    from mpbench.report.drawing import Plot

_LONGEST_FILE_NAME = 60


@dataclass(frozen=True)
class Chapter:
    """A section's text, tables and plots."""

    section: Section
    summary: Summary
    name: str  # which starts the names of its files
    title: str
    opening: str
    cheapest: Grid
    cheapest_caption: str
    results: Grid
    captions: list[str]
    methods: str

    @cached_property
    def plots(self) -> "list[Plot]":
        """Its plots, each under the name of its files."""
        from mpbench.report.result_plots import plots_of_results  # matplotlib is slow to import

        plots = list(plots_of_results(self.section.rows, self.summary))
        names = file_names([plot.name for plot in plots])
        return [
            replace(plot, name=f"{self.name}-{name}")
            for plot, name in zip(plots, names, strict=True)
        ]


@dataclass(frozen=True)
class Report:
    """The sections and findings that are shown. `pivot` names one figure to be shown alone."""

    sections: list[Section]
    findings: list[Finding]
    pivot: str | None = None

    @cached_property
    def chapters(self) -> list[Chapter]:
        """A chapter for each section."""
        stems = [
            section.dataset + ("-trained" if section.trains else "") for section in self.sections
        ]
        named = zip(self.sections, file_names(stems), section_titles(self.sections), strict=True)
        return [self._chapter(section, name, title) for section, name, title in named]

    @cached_property
    def finding_names(self) -> list[str]:
        """For each finding, what starts the names of its files."""
        return file_names([f"{finding.kind}-{finding.title}" for finding in self.findings])

    @cached_property
    def finding_plots(self) -> "list[Plot]":
        """A plot for each finding."""
        from mpbench.report.finding_plots import plot_of_finding

        return list(map(plot_of_finding, self.findings, self.finding_names))

    @property
    def plots(self) -> "list[Plot]":
        """Every plot."""
        return [*(plot for chapter in self.chapters for plot in chapter.plots), *self.finding_plots]

    def _chapter(self, section: Section, name: str, title: str) -> Chapter:
        summary = Summary(section.task, section.rows)
        cheapest = cheapest_table(summary)
        return Chapter(
            section=section,
            summary=summary,
            name=name,
            title=title,
            opening=what_was_run(section),
            cheapest=cheapest,
            cheapest_caption=cheapest_caption(summary, cheapest),
            results=summary.table(self.pivot),
            captions=captions(section, summary),
            methods=methods(section, summary),
        )


def file_names(texts: list[str]) -> list[str]:
    """Gives each text a name of its own that is safe in any folder, and in LaTeX's commands."""
    names = []
    counts: Counter[str] = Counter()
    for text in texts:
        name = "-".join(re.findall("[a-z0-9]+", text.lower()))[:_LONGEST_FILE_NAME].strip("-")
        name = name or "data"
        counts[name] += 1
        # No text gives a name with two hyphens, so a number never makes another text's name.
        names.append(name if counts[name] == 1 else f"{name}--{counts[name]}")
    return names
