"""What `explain`, `search` and `accumulators` return."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rich.console import Console

from mpbench.analysis.findings import Finding
from mpbench.api.keywords import Keywords
from mpbench.api.studies import Study, without_flags
from mpbench.errors import InputError
from mpbench.report.finding_plots import figure_of_findings
from mpbench.report.finding_rows import rows_of
from mpbench.report.notebook import finding_as_html
from mpbench.report.screen import print_finding

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

_TEXT_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Findings:
    """A finding for each model and entry, which prints as text and in a notebook as HTML.

    Indexing or iterating gives them one at a time.
    """

    studies: tuple[Study, ...]
    top: int = 8  # the layers that `explain`'s findings print

    def __len__(self) -> int:
        return len(self.studies)

    def __getitem__(self, index: int) -> Self:
        return replace(self, studies=(self.studies[index],))

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
        for study in self.studies:
            print_finding(console, without_flags(study.finding), self.top)
        return text.getvalue().strip("\n")

    def _repr_html_(self) -> str:
        findings = (without_flags(study.finding) for study in self.studies)
        return "<hr>".join(finding_as_html(finding, self.top) for finding in findings)

    @property
    def finding(self) -> Finding:
        """All that was found, as a dataclass."""
        return self._only.finding

    @property
    def keywords(self) -> Keywords | None:
        """What `run` takes, beside the models and the data, to try what the finding offers.

        That is the remedy, the best choice, or the new widths. It is None if there is none.
        """
        return self._only.keywords

    @property
    def suite_path(self) -> Path | None:
        """The suite that `search` or `accumulators` wrote, if it wrote one."""
        return self._only.suite_path

    def to_frame(self) -> "pandas.DataFrame":
        """Gives a row for each layer, or for each choice that a search ran."""
        import pandas

        rows = []
        for study in self.studies:
            labels = {"model": study.model} | ({"format": study.format} if study.format else {})
            rows += [labels | row for row in rows_of(study.finding)]
        return pandas.DataFrame(rows)

    def plot(self) -> "Figure":
        """Draws the findings on a new figure, which pyplot does not know of."""
        return figure_of_findings([study.finding for study in self.studies])

    @property
    def _only(self) -> Study:
        if len(self) > 1:
            raise InputError(f"there are {len(self)} findings; pick one, as in findings[0]")
        return self.studies[0]
