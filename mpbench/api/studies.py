"""Makes and saves the findings of a checked suite.

Each function yields them as they are made, while no progress is being shown.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

from mpbench.analysis.explain import explain
from mpbench.analysis.findings import ExplainFinding, Finding, Trial, save_finding
from mpbench.analysis.flags import flags_for
from mpbench.analysis.probe import Probe
from mpbench.analysis.resizing import with_sums_to_size
from mpbench.analysis.search import Search, check_prices
from mpbench.analysis.sensitivity import Cost
from mpbench.analysis.sizing import Sizing
from mpbench.api import written_suites
from mpbench.api.keywords import Keywords, keywords_of, keywords_text
from mpbench.data.inputs import Preprocessing
from mpbench.errors import InputError, nearest
from mpbench.ops.float32 import strict_float32
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup, Display
from mpbench.suite.keys import ENTRY_KEYS, Config
from mpbench.suite.plan import Run
from mpbench.tasks.registry import find_task

_POINTS_TO_DROP = 1.0


class LiveDisplay(Display, Protocol):
    """A display whose bars are shown only inside a `with` block."""

    def __enter__(self) -> object: ...

    def __exit__(self, error_type: Any, error: Any, traceback: Any, /) -> None: ...


@dataclass(frozen=True)
class Study:
    """A finding, and what was made with it.

    Attributes:
        model: The model's label.
        format: The label of the entry that was studied, or None for a search.
        path: The finding's file.
        keywords: Those with which `run` repeats the remedy, the best choice or the new widths.
        suite_path: A suite that does the same, if one was written.
    """

    finding: Finding
    model: str
    format: str | None
    preprocessing: Preprocessing
    path: Path
    keywords: Keywords | None = None
    suite_path: Path | None = None


def explanations(run: Run, display: LiveDisplay, samples: int) -> Iterator[Study]:
    """Explains each model in each entry."""
    if not all(plan.entries[1:] for plan in run.plans):  # the first entry is the fp32 baseline
        raise InputError("there is nothing to explain in fp32; give --grid a spec")
    for probe, entry in _probes_and_entries(run, display):
        with display, strict_float32(run.device):
            finding = explain(probe, entry, samples)
        study = _saved(finding, probe.group, entry)
        if finding.remedy:
            keywords = keywords_of(finding.remedy.flags, left_out=run.config.given_in_python)
            study = replace(study, keywords=keywords)
        yield study


def check_search(config: Config, max_drop: float | None, cost: str) -> None:
    """Refuses a search's own options, which needs no model or data."""
    cost_names = [member.value for member in Cost]
    if cost not in cost_names:
        raise InputError(f"there is no cost {cost!r}{nearest(str(cost), cost_names)}")
    if max_drop is not None and not (isinstance(max_drop, Real) and 0 <= max_drop < math.inf):
        raise InputError(f"--max-drop is a number from 0 up, and not {max_drop!r}")
    if config.mode == "train":
        raise InputError("search takes only --mode eval")


def best_path(run: Run) -> Path:
    """Gives the file of the suite that a search writes."""
    return run.store.folder / "best.yaml"


def searched(run: Run, display: LiveDisplay, max_drop: float | None, cost: str) -> Study:
    """Searches the suite's one model, and writes a suite for the best choice if any fits."""
    if run.group_count > 1:
        raise InputError("search takes one model; name it with --models")
    if max_drop is None:
        headline = find_task(run.config.task).headline
        if headline.unit != "%":
            raise InputError(f"give --max-drop, which is how much worse {headline.heading} may be")
        max_drop = _POINTS_TO_DROP
    path = best_path(run)
    written_suites.check_suite_path(path, "search")
    with display, strict_float32(run.device):
        group = run.group(0, display)
        if cost == Cost.ENERGY:
            check_prices(group)
        result = Search(Probe(group), max_drop, Cost(cost)).run()
    study = _saved(result.finding, group, entry=None)
    if result.best is None:
        return study
    written_suites.write_suite(path, "search", written_suites.suite_of_best(result.best, group))
    keywords = keywords_of(flags_for(result.best, group), left_out=run.config.given_in_python)
    return replace(study, keywords=keywords, suite_path=path)


def sizings(run: Run, display: LiveDisplay, samples: int) -> Iterator[Study]:
    """Sizes the sums of each model in each entry, and writes a suite for each."""
    for plan in run.plans:
        if plan.config.mode == "train":
            raise InputError("accumulators sizes a model that is evaluated; use --mode eval")
        if not plan.entries[1:]:  # the first entry is the fp32 baseline
            raise InputError("fp32 has no accumulator to size; give --grid a spec, such as int8")
        for entry in plan.entries[1:]:
            with_sums_to_size(entry)
    paths = written_suites.paths_for_widths(run)
    for probe, entry in _probes_and_entries(run, display):
        group = probe.group
        with display, strict_float32(run.device):
            result = Sizing(probe, entry, samples).run()
        study = _saved(result.finding, group, entry)
        path = paths[group.model.label, entry.label]
        suite = written_suites.suite_of_widths(result, group)
        if written_suites.write_suite(path, "accumulators", suite):
            display.say(f"{path} held other widths or settings, which these replace.")
        left_out = (*run.config.given_in_python, *ENTRY_KEYS)
        recipes = written_suites.recipes_of_widths(result)
        keywords = keywords_of(flags_for(result.original, group), left_out)
        keywords |= {"grid": list(recipes), "recipes": recipes}
        yield replace(study, keywords=keywords, suite_path=path)


def _probes_and_entries(run: Run, display: LiveDisplay) -> Iterator[tuple[Probe, Entry]]:
    for number in range(run.group_count):
        with display, strict_float32(run.device):
            probe = Probe(run.group(number, display))
        for entry in probe.group.plan.entries[1:]:
            yield probe, entry


def _saved(finding: Finding, group: CellGroup, entry: Entry | None) -> Study:
    if group.config.given_in_python:  # which no command can name
        finding = without_flags(finding, left_out=group.config.given_in_python)
    path = save_finding(group.store.folder, finding)
    label = entry.label if entry else None
    return Study(finding, group.model.label, label, group.model.preprocessing, path)


def without_flags(finding: Finding, left_out: Collection[str] = ()) -> Finding:
    """Writes a finding's flags as keywords, unless they are that already."""
    assert finding.origin is not None
    if finding.origin.in_keywords:
        return finding

    def reworded(flags: str) -> str:
        return keywords_text(keywords_of(flags, left_out))

    def reworded_trial(trial: Trial) -> Trial:
        return replace(trial, flags=reworded(trial.flags))

    origin = replace(finding.origin, flags=reworded(finding.origin.flags), in_keywords=True)
    if not isinstance(finding, ExplainFinding):
        return replace(finding, origin=origin)
    remedies = [reworded_trial(trial) for trial in finding.remedies]
    remedy = finding.remedy and reworded_trial(finding.remedy)
    return replace(finding, origin=origin, remedies=remedies, remedy=remedy)
