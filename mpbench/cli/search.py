"""The `search` command, and the suite that it writes."""

import math
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import SPREADING_KEYS, Suite, with_suite_flags
from mpbench.cli.written_suites import absolute_paths
from mpbench.errors import InputError, nearest
from mpbench.files import check_replaceable, write_text
from mpbench.report.terminal import say
from mpbench.suite.config import load_config
from mpbench.suite.keys import LAUNCH_KEYS

if TYPE_CHECKING:
    from mpbench.suite.entries import Entry
    from mpbench.suite.plan import Run

NOTHING_FITS = 1
_HEADER = "# Written by `mpbench search`, which replaces this file while this line starts it.\n"


@with_suite_flags(*SPREADING_KEYS)
def search(
    suite: Suite = None,
    *,
    max_drop: Annotated[
        float, typer.Option(min=0, max=100, metavar="POINTS", help="The top-1 that may be lost.")
    ] = 1,
    cost: Annotated[
        str,
        typer.Option(
            metavar="macs|bytes|energy",
            help="Bits weighted by MACs, bytes of weights, or an estimate of the MACs' energy.",
        ),
    ] = "macs",
    **flags: Any,
) -> None:
    """Find the cheapest mixture of the grid's specs that stays within a drop in accuracy."""
    config = load_config(suite, flags)

    from mpbench.analysis.findings import save_finding
    from mpbench.analysis.probe import Probe
    from mpbench.analysis.search import Search, check_prices
    from mpbench.analysis.sensitivity import Cost
    from mpbench.ops.float32 import strict_float32
    from mpbench.report.progress import ProgressDisplay
    from mpbench.report.rows import InputColumns
    from mpbench.report.screen import print_finding, print_inputs
    from mpbench.suite.plan import Run

    cost_names = [member.value for member in Cost]
    if cost not in cost_names:
        raise InputError(f"there is no cost {cost!r}{nearest(cost, cost_names)}")
    if config.mode == "train" or math.isnan(max_drop):
        raise InputError("search takes a number for --max-drop, and only --mode eval")
    run = Run.check_for_study(config, models_by_flag=flags["models"] is not None)
    if run.group_count > 1:
        raise InputError("search takes one model; name it with --models")
    path = run.store.folder / "best.yaml"
    check_replaceable(path, re.escape(_HEADER).encode(), "a suite that `search` wrote")
    with ProgressDisplay(Console(stderr=True)) as display, strict_float32(run.device):
        group = run.group(0, display)
        if cost == Cost.ENERGY:
            check_prices(group)
        result = Search(Probe(group), max_drop, Cost(cost)).run()
    save_finding(run.store.folder, result.finding)

    console = Console()
    model = run.plans[0].model
    print_inputs(console, model.label, InputColumns.of(asdict(model.preprocessing)))
    print_finding(console, result.finding)
    if result.best is None:
        if path.exists():
            say(console, f"{path} is from an earlier search.", "yellow")
        raise typer.Exit(NOTHING_FITS)
    write_text(path, _HEADER + _suite_for(result.best, run))
    say(console, f"Saved {path}, for `mpbench run`.", "dim")


def _suite_for(best: "Entry", run: "Run") -> str:
    """Returns the YAML of a suite that runs the best entry from any folder, on the same weights."""
    from mpbench.analysis.editing import conversion_of
    from mpbench.analysis.flags import grid_text

    config = run.plans[0].config
    changes = absolute_paths(config)
    changes |= {
        "models": [run.plans[0].model.label],
        "grid": [grid_text(best)],
        "layer": {pattern: rule.text for pattern, rule in conversion_of(best).layer.items()},
        "seed": run.config.seed,
    }
    changes |= dict.fromkeys((*LAUNCH_KEYS, "recipes", "overrides"))  # None leaves a key out
    if not run.plans[0].calibrates(best):
        changes["calibration_data"] = None
    if config.calibration != "percentile":  # any percentile was for a recipe, and those are gone
        changes["percentile"] = None
    return config.as_yaml(**changes)
