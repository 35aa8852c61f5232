"""The functions themselves. Each imports torch only once it has noted the process's settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mpbench.api.keywords import check_keywords, in_keywords
from mpbench.api.process import isolated_settings
from mpbench.api.request import Request, Suite
from mpbench.errors import InputError, first_line
from mpbench.suite.keys import SPREADING_KEYS

if TYPE_CHECKING:
    import pandas

    from mpbench.api.displays import CallDisplay
    from mpbench.api.results import Findings
    from mpbench.report.sections import Section
    from mpbench.suite.plan import Run

_OBJECT_KEYWORDS = ("metric", "loss", "higher_is_better")
_OWN_KEYWORDS = {
    "run": (),
    "explain": ("samples", "top"),
    "search": ("max_drop", "cost"),
    "accumulators": ("samples",),
}


def run(suite: Suite = None, *, progress: bool = True, **keys: Any) -> pandas.DataFrame:
    """Evaluates or trains models in each format of a grid, and compares them with float32.

    It changes no model and no setting of the process. Cells that `out` holds already are reused,
    unless their weights, data, code or settings have changed. An interrupt keeps finished cells.

    Args:
        suite: A YAML file or a shipped suite, whose keys the keywords replace.
        progress: Whether to show the progress and the table.
        **keys: Any key of a suite, such as `grid`, `limit` or `out`. These take objects too:

            - `models`: a module, a function that builds one, a name, a list of those, or a mapping
              from labels to them. A module's weights are taken as trained.
            - `data`: a `Dataset` or a `DataLoader` of inputs and targets, or a mapping with "train"
              and "test". Its inputs go to the model as they are.
            - `calibration_data`: the same, with no need for targets.
            - `metric`: a function of a batch's outputs and targets, which gives one number or one
              for each sample, or a mapping of such functions by name. `higher_is_better` says
              which way the first one points, if trying it on the targets would not show that.
            - `loss`: such a function, for training.

    Returns:
        A row for each model, seed and entry, as `load_results` gives. A cell that failed has its
        `status` and `error` there.

    Raises:
        InputError: A keyword, a model or the data is not usable.

    Example:
        >>> frame = mpbench.run(models={"mine": model}, data=dataset, grid=["e4m2", "int8"])
        >>> frame[["format", "top1", "top1_diff", "p_value"]]
    """
    with _calling("run", suite, keys, progress) as (request, display):
        from mpbench.api.displays import show_results
        from mpbench.api.execution import compute_cells, describe_run, replaces_table, save_results
        from mpbench.api.preparation import checked_run
        from mpbench.report.selection import frame_of
        from mpbench.suite.slurm import check_slurm

        if request.config.launcher == "slurm" and not request.objects:
            check_slurm(request.config)
        with display, checked_run(request, display) as checked:
            describe_run(checked)
            display.expect_cells(checked.shard_cell_count, len(checked.config.seed) > 1)
            try:
                compute_cells(checked, display, isolates_gpu=False)
            except KeyboardInterrupt:
                display.say(
                    "Stopped. Finished cells are kept, and the same call goes on from there."
                )
                raise
            replaces = replaces_table(checked)
            sections = [_errors_in_keywords(section) for section in save_results(checked)]
            _note_guessing(checked, sections, display)
        show_results(display, sections, checked.store.folder, replaces)
        return frame_of(sections)


def explain(
    suite: Suite = None, *, samples: int = 16, top: int = 8, progress: bool = True, **keys: Any
) -> Findings:
    """Ranks a model's layers by the harm that a spec does, and finds a cause and a remedy.

    Args:
        suite: As for `run`.
        samples: The samples to study each layer on.
        top: The layers that a finding prints. `to_frame` has them all.
        progress: Whether to show the progress.
        **keys: As for `run`. The first seed and the first device are used.

    Returns:
        A finding for each model and entry, which is saved in `out` too.

    Raises:
        InputError: A keyword, a model or the data is not usable.

    Example:
        >>> findings = mpbench.explain(models=model, data=dataset, grid="e4m3fn/fp16")
        >>> findings.to_frame().head()
        >>> mpbench.run(models=model, data=dataset, **findings.keywords)  # the remedy
    """
    _check_counts(samples=samples, top=top)
    with _calling("explain", suite, keys, progress) as (request, display):
        from mpbench.api.preparation import checked_run
        from mpbench.api.results import Findings
        from mpbench.api.studies import explanations

        with display, checked_run(request, display, is_study=True, tries_remedies=True) as checked:
            return Findings(tuple(explanations(checked, display, samples)), top)


def search(
    suite: Suite = None,
    *,
    max_drop: float | None = None,
    cost: str = "macs",
    progress: bool = True,
    **keys: Any,
) -> Findings:
    """Finds the cheapest mixture of the grid's specs that keeps a model's main metric.

    Args:
        suite: As for `run`.
        max_drop: How much worse than float32's the metric may be, in its own unit. It is 1 point
            by default, and must be given for a metric that is not in percent.
        cost: "macs" for bits weighted by MACs, "bytes" of weights, or "energy".
        progress: Whether to show the progress.
        **keys: As for `run`, with one model. The first seed and the first device are used.

    Returns:
        The finding, which is saved in `out` too. Its `keywords` are None if nothing fits.

    Raises:
        InputError: A keyword, the model or the data is not usable.

    Example:
        >>> best = mpbench.search(models=model, data=dataset, grid=["e4m3fn/fp16", "fp16"])
        >>> mpbench.run(models=model, data=dataset, **best.keywords)
    """
    with _calling("search", suite, keys, progress) as (request, display):
        from mpbench.api.preparation import checked_run
        from mpbench.api.results import Findings
        from mpbench.api.studies import check_search, searched

        check_search(request.config, max_drop, cost)
        with display, checked_run(request, display, is_study=True) as checked:
            return Findings((searched(checked, display, max_drop, cost),))


def accumulators(
    suite: Suite = None, *, samples: int = 16, progress: bool = True, **keys: Any
) -> Findings:
    """Finds how wide each layer's sum must be, for some samples and for any input.

    Args:
        suite: As for `run`.
        samples: The samples whose sums are all measured.
        progress: Whether to show the progress.
        **keys: As for `run`. The first seed and the first device are used.

    Returns:
        A finding for each model and entry, which is saved in `out` too.

    Raises:
        InputError: A keyword, a model or the data is not usable.

    Example:
        >>> widths = mpbench.accumulators(models=model, data=dataset, grid="int8")
        >>> widths.to_frame()[["layer", "observed_width", "safe_width"]]
    """
    _check_counts(samples=samples)
    with _calling("accumulators", suite, keys, progress) as (request, display):
        from mpbench.api.preparation import checked_run
        from mpbench.api.results import Findings
        from mpbench.api.studies import sizings

        with display, checked_run(request, display, is_study=True) as checked:
            return Findings(tuple(sizings(checked, display, samples)))


@contextmanager
def _calling(
    function: str, suite: Suite, keys: Mapping[str, object], progress: bool
) -> Iterator[tuple[Request, CallDisplay]]:
    """Reads a call's keywords, keeps the process's settings, and words errors for Python."""
    other_keywords = (*_OBJECT_KEYWORDS, *_OWN_KEYWORDS[function], "progress")
    settings = {key: value for key, value in keys.items() if key not in _OBJECT_KEYWORDS}
    check_keywords(
        function, settings, other_keywords, left_out=() if function == "run" else SPREADING_KEYS
    )
    with isolated_settings():
        from mpbench.api.displays import choose_display

        try:
            yield Request.of(suite, keys), choose_display(progress)
        except InputError as error:
            error.args = (in_keywords(str(error)),)
            raise
        except SystemExit as error:
            raise InputError(first_line(error)) from None


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{name} is a whole number from 1 up, not {count!r}")


def _errors_in_keywords(section: Section) -> Section:
    rows = [replace(row, error=in_keywords(row.error)) for row in section.rows]
    return replace(section, rows=rows)


def _note_guessing(checked: Run, sections: list[Section], display: CallDisplay) -> None:
    """Says so if a classifier, which no check has stopped, is no better than chance."""
    if not checked.config.given_in_python or checked.config.mode == "train":
        return
    rows = [row for section in sections for row in section.rows if row.cell.format == "fp32"]
    for model in (plan.model for plan in checked.plans):
        lows = [row.figures.get("top1_low") for row in rows if row.cell.model == model.label]
        if any(low is not None and low <= 100 / model.output_count for low in lows):
            display.say(
                f"In float32, {model.label} is no better than chance on these samples; check its "
                "weights, the labels and the preprocessing."
            )
