"""The `accumulators` command, and the suites that it writes."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import SPREADING_KEYS, Suite, with_suite_flags
from mpbench.cli.written_suites import absolute_paths
from mpbench.errors import InputError
from mpbench.files import check_replaceable, write_text
from mpbench.report.terminal import say
from mpbench.suite.config import load_config
from mpbench.suite.keys import ENTRY_KEYS, LAUNCH_KEYS

if TYPE_CHECKING:
    from mpbench.analysis.sizing import SizingResult
    from mpbench.suite.entries import Entry
    from mpbench.suite.group import CellGroup
    from mpbench.suite.plan import Run

_HEADER = (
    "# Written by `mpbench accumulators`, which replaces this file while this line starts it.\n"
)
_LONGEST_STEM = 200  # of a file's name


@with_suite_flags(*SPREADING_KEYS)
def accumulators(
    suite: Suite = None,
    *,
    samples: Annotated[
        int, typer.Option(min=1, metavar="N", help="Samples whose sums are all measured.")
    ] = 16,
    **flags: Any,
) -> None:
    """Find how wide each layer's sum must be, for the samples and for any input."""
    config = load_config(suite, flags)

    from mpbench.analysis.findings import save_finding
    from mpbench.analysis.probe import Probe
    from mpbench.analysis.resizing import with_sums_to_size
    from mpbench.analysis.sizing import Sizing
    from mpbench.ops.float32 import strict_float32
    from mpbench.report.progress import ProgressDisplay
    from mpbench.report.rows import InputColumns
    from mpbench.report.screen import print_finding, print_inputs
    from mpbench.suite.plan import Run

    run = Run.check_for_study(config, models_by_flag=flags["models"] is not None)
    for plan in run.plans:
        if plan.config.mode == "train":
            raise InputError("accumulators sizes a model that is evaluated; use --mode eval")
        if not plan.entries[1:]:  # the first entry is the fp32 baseline
            raise InputError("fp32 has no accumulator to size; give --grid a spec, such as int8")
        for entry in plan.entries[1:]:
            with_sums_to_size(entry)
    paths = _suite_paths(run)

    console = Console()
    for number in range(run.group_count):
        display = ProgressDisplay(Console(stderr=True))
        with display, strict_float32(run.device):
            probe = Probe(run.group(number, display))
        model = probe.group.model
        print_inputs(console, model.label, InputColumns.of(asdict(model.preprocessing)))
        for entry in probe.group.plan.entries[1:]:
            with display, strict_float32(run.device):
                result = Sizing(probe, entry, samples).run()
            save_finding(run.store.folder, result.finding)
            path = paths[model.label, entry.label]
            write_text(path, _HEADER + _suite_for(result, probe.group))
            print_finding(console, result.finding)
            say(console, f"Saved {path}, for `mpbench run`.", "dim")


def _suite_paths(run: "Run") -> dict[tuple[str, str], Path]:
    """Names a file for each model's and entry's label, and checks that it may be written."""
    paths: dict[tuple[str, str], Path] = {}
    for plan in run.plans:
        for entry in plan.entries[1:]:
            labels = plan.model.label, entry.label
            stem = "-".join(re.sub(r"[^\w.+@-]", "_", each, flags=re.ASCII) for each in labels)
            stem = stem[-_LONGEST_STEM:].lstrip(".-")
            path = run.store.folder / "accumulators" / f"{stem}.yaml"
            if path in paths.values():
                path = path.with_name(f"{stem}-{len(paths)}.yaml")
            check_replaceable(
                path, re.escape(_HEADER).encode(), "a suite that `accumulators` wrote"
            )
            paths[labels] = path
    return paths


def _suite_for(result: "SizingResult", group: "CellGroup") -> str:
    """Returns the YAML of a suite that runs the three entries from any folder."""
    config = group.config
    changes = absolute_paths(config)
    entries = {"original": result.original, "safe": result.safe, "observed": result.observed}
    changes |= dict.fromkeys((*LAUNCH_KEYS, *ENTRY_KEYS, "overrides"))  # None leaves a key out
    changes |= {
        "models": [group.model.label],
        "grid": list(entries),
        "seed": [group.seed],
        "recipes": {name: _recipe_for(entry) for name, entry in entries.items()},
    }
    if not group.plan.calibrates(result.original):
        changes["calibration_data"] = None
    return config.as_yaml(**changes)


def _recipe_for(entry: "Entry") -> dict[str, object]:
    """Returns the keys of a recipe, for an entry that has been through `without_formats`."""
    from mpbench.analysis.editing import calibration_of, conversion_of
    from mpbench.transforms.steps import Fold

    conversion, calibration = conversion_of(entry), calibration_of(entry)
    recipe = {
        "spec": conversion.spec.text,
        "backward": conversion.backward.text if conversion.backward else None,
        "ops": list(conversion.ops),
        "fold_bn": entry.find(Fold) is not None,
        "calibration": calibration.calibration,
        "percentile": calibration.percentile,
        "steps": list(calibration.steps),
        "layer": {pattern: rule.text for pattern, rule in conversion.layer.items()},
    }
    return {key: value for key, value in recipe.items() if value}
