import math
import os
from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import SPREADING_KEYS, Suite, with_suite_flags
from mpbench.errors import InputError, nearest
from mpbench.files import write_text
from mpbench.report.terminal import say
from mpbench.suite.config import load_config
from mpbench.suite.keys import LAUNCH_KEYS

NOTHING_FITS = 1


@with_suite_flags(*SPREADING_KEYS)
def search(
    suite: Suite = None,
    *,
    max_drop: Annotated[
        float, typer.Option(min=0, max=100, metavar="POINTS", help="The top-1 that may be lost.")
    ] = 1,
    cost: Annotated[
        str, typer.Option(metavar="macs|bytes", help="Bits weighted by MACs, or bytes of weights.")
    ] = "macs",
    **flags: Any,
) -> None:
    """Find the cheapest mixture of the grid's specs that stays within a drop in accuracy."""
    config = load_config(suite, flags)

    from mpbench.analysis.findings import save_finding
    from mpbench.analysis.probe import Probe
    from mpbench.analysis.search import COSTS, Search
    from mpbench.kernels.layer import strict_float32
    from mpbench.report.progress import ProgressDisplay
    from mpbench.report.screen import print_finding
    from mpbench.suite.plan import Run

    if cost not in COSTS:
        raise InputError(f"there is no cost {cost!r}{nearest(cost, COSTS)}")
    if config.mode == "train" or math.isnan(max_drop):
        raise InputError("search takes a number for --max-drop, and only --mode eval")
    run = Run.check_for_study(config, flags)
    if run.group_count > 1:
        raise InputError("search takes one model; name it with --models")
    with ProgressDisplay(Console(stderr=True)) as display, strict_float32(run.device):
        finding, best = Search(Probe(run.group(0, display)), max_drop, cost).run()
    save_finding(run.store.folder, finding)
    print_finding(Console(), finding)
    path, own = run.store.folder / "best.yaml", run.subjects[0].config
    if best is None:
        if path.exists():
            say(Console(), f"{path} is from an earlier search.", "yellow")
        raise typer.Exit(NOTHING_FITS)
    # The suite runs from any folder, and finds the weights that were trained here.
    places = {key: getattr(own, key) for key in ("data", "checkpoint", "class_map", "out")}
    changes: dict[str, Any] = {
        k: os.path.abspath(os.path.expanduser(v))
        for k, v in places.items()
        if v and os.path.exists(os.path.expanduser(v))
    }
    spec = "e8m23/fp32" if best.spec == "fp32" and best.layer else best.spec
    changes |= {
        "models": [run.subjects[0].label],
        "grid": [spec],
        "layer": best.layer,
        "seed": run.config.seed,
    }
    write_text(
        path, own.as_yaml(**changes, **dict.fromkeys((*LAUNCH_KEYS, "recipes", "overrides")))
    )
    say(Console(), f"Saved {path}, for `mpbench run`.", "dim")
