"""The suites that `search` and `accumulators` write, which still run after they are moved."""

import glob
import os
import re
from pathlib import Path

from mpbench.analysis.editing import calibration_of, conversion_of
from mpbench.analysis.flags import grid_text
from mpbench.analysis.sizing import SizingResult
from mpbench.data.hub import HUB_PREFIXES
from mpbench.files import check_replaceable, write_text
from mpbench.suite.definitions import TABLE_KEYS
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup
from mpbench.suite.keys import ENTRY_KEYS, LAUNCH_KEYS, Config
from mpbench.suite.plan import Run
from mpbench.suite.records import key_of
from mpbench.suite.suite_file import OWN_FOLDER, WIDTHS_FOLDER
from mpbench.transforms.steps import Fold

_HEADER = "# Written by `mpbench {}`, which replaces this file while this line starts it.\n"
_PATH_KEYS = ("data", "calibration_data", "checkpoint", "class_map", "out")
_LONGEST_STEM = 200  # of a file's name


def check_suite_path(path: Path, command: str) -> None:
    """Refuses a path that holds anything but a suite from the same command."""
    signature = re.escape(_HEADER.format(command)).encode()
    check_replaceable(path, signature, f"a suite that `{command}` wrote")


def write_suite(path: Path, command: str, text: str) -> bool:
    """Writes a suite, and tells whether it took the place of one with other contents."""
    text = _HEADER.format(command) + text
    replaces = path.exists() and path.read_text(encoding="utf-8") not in ("", text)
    write_text(path, text)
    return replaces


def suite_of_best(best: Entry, group: CellGroup) -> str:
    """Returns the YAML of a suite that runs a search's best entry, on the same weights."""
    config = group.config
    changes = _common_changes(group, best)
    changes |= {
        "grid": [grid_text(best)],
        "layer": {pattern: rule.text for pattern, rule in conversion_of(best).layer.items()},
        "recipes": None,
    }
    if config.calibration != "percentile":  # any percentile was for a recipe, and those are gone
        changes["percentile"] = None
    return config.as_yaml(**changes)


def suite_of_widths(result: SizingResult, group: CellGroup) -> str:
    """Returns the YAML of a suite that runs an entry with its own, safe and observed widths."""
    recipes = recipes_of_widths(result)
    changes = _common_changes(group, result.original) | dict.fromkeys(ENTRY_KEYS)
    return group.config.as_yaml(**changes | {"grid": list(recipes), "recipes": recipes})


def recipes_of_widths(result: SizingResult) -> dict[str, dict[str, object]]:
    """Gives the three entries as recipes."""
    entries = {"original": result.original, "safe": result.safe, "observed": result.observed}
    return {name: _recipe_for(entry) for name, entry in entries.items()}


def paths_for_widths(run: Run) -> dict[tuple[str, str], Path]:
    """Names a file for each model's and entry's label, and checks that it may be written."""
    paths: dict[tuple[str, str], Path] = {}
    for plan in run.plans:
        for entry in plan.entries[1:]:
            labels = plan.model.label, entry.label
            stem = "-".join(re.sub(r"[^\w.+@-]", "_", each, flags=re.ASCII) for each in labels)
            stem = stem[-_LONGEST_STEM:].lstrip(".-")
            if settings := entry.columns.describe_settings(training=False):  # which no label has
                stem += f"-{key_of({'settings': settings})[:6]}"
            path = run.store.folder / WIDTHS_FOLDER / f"{stem}.yaml"
            if path in paths.values():
                path = path.with_name(f"{stem}-{len(paths)}.yaml")
            check_suite_path(path, "accumulators")
            paths[labels] = path
    return paths


def _common_changes(group: CellGroup, entry: Entry) -> dict[str, object]:
    """Gives the changes that leave one model and seed. None leaves a key out."""
    config = group.config
    changes = _movable_paths(config) | dict.fromkeys((*LAUNCH_KEYS, "overrides"))
    changes |= {"models": [group.model.label], "seed": [group.seed]}
    if not group.plan.calibrates(entry):
        objects = [key for key in config.given_in_python if key != "calibration_data"]
        changes |= {"calibration_data": None, "given_in_python": objects}
    return changes


def _movable_paths(config: Config) -> dict[str, object]:
    """Gives the keys that name a file, a folder or a pattern of files.

    What is in the output folder is named from there, so that it moves along. The rest is absolute.
    """
    out = Path(config.out).expanduser()
    paths: dict[str, object] = {}
    for key in _PATH_KEYS:
        value = os.path.expanduser(getattr(config, key) or "")
        if os.path.exists(value):  # and not a data set's name
            paths[key] = _from_folder(value, out)
        elif re.search(r"[*?\[{]", value) and not value.startswith(HUB_PREFIXES):
            paths[key] = os.path.join(glob.escape(os.getcwd()), value)
    for key, table_key in TABLE_KEYS.items():
        definitions = config.model_dump(include={key}, exclude_none=True)[key]
        for definition in definitions.values():
            if isinstance(definition.get(table_key), str):
                definition[table_key] = _from_folder(definition[table_key], out)
        paths[key] = definitions
    return paths


def _from_folder(path: str, out: Path) -> str:
    """Writes a path from $FOLDER if it is in the output folder, and otherwise from the root."""
    absolute = Path(os.path.abspath(path))
    for folder in (Path(os.path.abspath(out)), out.resolve()):
        if absolute.is_relative_to(folder):
            return str(OWN_FOLDER / absolute.relative_to(folder))
    return str(absolute)


def _recipe_for(entry: Entry) -> dict[str, object]:
    """Returns the keys of a recipe, for an entry that has been through `without_formats`."""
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
