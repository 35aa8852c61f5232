"""Puts a suite's file and its flags together, and checks them. Nothing here imports torch.

A key is the name of a setting. An override gives some keys other values for the models that match a
pattern.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel, ValidationError

from mpbench.errors import InputError, nearest
from mpbench.suite.definitions import (
    DEFINING_KEYS,
    FormatDefinition,
    MultiplierDefinition,
    in_long_form,
)
from mpbench.suite.energy import EnergyFigures
from mpbench.suite.entries import Entry, check_recipe_name, entries_of
from mpbench.suite.key_types import as_list
from mpbench.suite.keys import FILE_KEYS, SHARED_KEYS, Config, Definitions, Recipe
from mpbench.suite.plugins import import_plugins
from mpbench.suite.suite_file import KeyPath, Settings, SuiteReader, find_suite, merged
from mpbench.transforms.steps import Convert, Fold

DEFAULT_SUITE = "default"

# What these keys hold, or each name under them.
_NAMED_PARTS: dict[object, type[BaseModel]] = {
    "recipes": Recipe,
    "formats": FormatDefinition,
    "multipliers": MultiplierDefinition,
    "energy": EnergyFigures,
}


@dataclass(frozen=True)
class _Sources:
    """Where a suite's settings came from, for messages."""

    path: Path
    reader: SuiteReader
    flags: Settings

    def source_of(self, keys: KeyPath) -> str:
        """Names the flag that set a key, or else its file and line."""
        flag = self.flags.get(str(keys[0]))
        # A flag adds its definitions to the file's.
        is_files = keys[0] in DEFINING_KEYS and len(keys) > 1 and keys[1] not in (flag or ())
        is_in_table = keys[0] == "energy" and len(keys) > 1  # which has lines of its own
        if flag is not None and not (is_files or is_in_table):
            return flag_for(str(keys[0]))
        name = next(key for key in reversed(keys) if isinstance(key, str))
        return f"{self.reader.place_of(keys) or self.path}: {name}"


def load_config(suite: str | None, flags: Mapping[str, object]) -> Config:
    """Reads a suite, and applies the command's flags to it.

    Args:
        suite: A YAML file, the name of a shipped suite, or None for the default one.
        flags: Values by key. Those that are not None win over the suite's keys and overrides.

    Raises:
        InputError: The suite is missing, or a setting is bad. The message says where it was set.
    """
    settings, sources = _read(suite, flags)
    _define(settings, sources)
    config = _validated(settings, within=(), sources=sources)
    overrides = {
        pattern: _checked_override(pattern, override, settings, sources)
        for pattern, override in config.overrides.items()
    }
    return config.model_copy(update={"overrides": overrides})


def load_definitions(suite: str | None, flags: Mapping[str, object]) -> Definitions:
    """Imports a suite's plugins and registers its formats and multipliers, as `load_config` does.

    Its other keys are not checked, so it needs no models or grid.
    """
    return _define(*_read(suite, flags))


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Tells whether a wildcard pattern matches any of the names, in either case."""
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in names)


def config_for(config: Config, names: list[str]) -> Config:
    """Returns the config with the overrides that match any of one model's names.

    Where several of them set a key, the first wins.
    """
    overrides = [values for pattern, values in config.overrides.items() if matches(pattern, names)]
    if not overrides:
        return config
    settings = {key: getattr(config, key) for key in config.model_fields_set}
    for override in reversed(overrides):
        settings |= override
    return Config(**settings)


def _read(suite: str | None, flags: Mapping[str, object]) -> tuple[Settings, _Sources]:
    # A file in the working folder that happens to be named "default" is not the default suite.
    path = find_suite(suite or DEFAULT_SUITE, folder=None if suite is None else Path())
    given = _without_none(flags)
    for key in DEFINING_KEYS:
        if key in given:
            given[key] = in_long_form(key, given[key], Path())
            if not isinstance(given[key], dict):
                raise InputError(f"{flag_for(key)} takes a name and a table, as in mine=mine.npy")
    sources = _Sources(path, SuiteReader(), given)
    defaults = {"out": str(Path("mpbench-runs", path.stem))}
    settings = _without_none(sources.reader.read(path))
    _check_objects_are_given(path, settings.pop("given_in_python", []), given)
    if isinstance(energy := given.get("energy"), str | Path):
        given["energy"] = sources.reader.read_energy(str(energy))
    return merged(defaults | settings, given), sources


def _check_objects_are_given(path: Path, needed: list[str], flags: Settings) -> None:
    """Refuses a suite that was run on Python's objects, unless something stands in for each."""
    given = {*flags, *flags.get("given_in_python", ())}
    if missing := [key for key in as_list(needed) if key not in given]:
        keywords = ", ".join(f"{key}=..." for key in missing)
        raise InputError(
            f"{path} was run from Python, on objects that no file holds; give them again, as in "
            f"mpbench.run({str(path)!r}, {keywords})"
        )


def _define(settings: Settings, sources: _Sources) -> Definitions:
    """Registers the user's names before the other keys are checked, since those may hold them."""
    _import_plugins(settings.get("plugins", []), sources)
    try:
        definitions = Definitions(**{key: settings.get(key, {}) for key in DEFINING_KEYS})
    except ValidationError as errors:
        raise InputError(_describe_errors(errors, (), sources)) from None
    for key in DEFINING_KEYS:
        for name, definition in getattr(definitions, key).items():
            try:
                definition.register(name)
            except InputError as error:
                source = sources.source_of((key, name)).removesuffix(f": {name}")
                raise InputError(f"{source}: {error}") from None
    return definitions


def _import_plugins(names: object, sources: _Sources) -> None:
    try:
        import_plugins(as_list(names))
    except ValueError as error:
        raise InputError(f"{sources.source_of(('plugins',))}: {error}") from None


def _without_none(settings: Mapping[str, object]) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def flag_for(key: str) -> str:
    """Gives the flag that sets a key."""
    return f"--{key.replace('_', '-')}"


def _checked_override(
    pattern: str, override: Settings, suite_settings: Settings, sources: _Sources
) -> Settings:
    """Checks an override on top of the suite, and returns its keys that no flag replaces."""
    within = ("overrides", pattern)
    for key in override:
        if key in SHARED_KEYS or key in FILE_KEYS:
            raise InputError(f"{sources.source_of((*within, key))}: it is one for the whole suite")
    applied = {
        key: value for key, value in _without_none(override).items() if key not in sources.flags
    }
    _validated(suite_settings | applied, within, sources)
    return applied


def _validated(settings: Settings, within: KeyPath, sources: _Sources) -> Config:
    """Builds a config, and raises InputError for a bad setting or a bad combination of them.

    `within` is `("overrides", pattern)` while an override is checked, and is otherwise empty.
    """
    try:
        config = Config(**settings)
    except ValidationError as errors:
        raise InputError(_describe_errors(errors, within, sources)) from None
    for name in config.recipes:
        try:
            check_recipe_name(name, taken=config.formats)
        except InputError as error:
            raise InputError(f"{sources.source_of((*within, 'recipes', name))}: {error}") from None
    try:
        entries = entries_of(config)
    except InputError as error:
        raise InputError(f"{sources.source_of((*within, 'grid'))}: {error}") from None
    for entry in entries:
        for step in entry.steps:
            step.check_mode(config.mode)
    _check_together(config)
    _check_settings_apply(config, entries)
    return config


def _describe_errors(errors: ValidationError, within: KeyPath, sources: _Sources) -> str:
    """Puts the most useful of pydantic's errors into one line, in the user's words."""
    # A misspelt key also leaves the right one missing, and is the better thing to report.
    unknown_keys = [error for error in errors.errors() if error["type"] == "extra_forbidden"]
    error = (unknown_keys or errors.errors())[0]
    keys = (*within, *error["loc"])
    key = str(keys[-1])
    source = sources.source_of(keys)
    file_and_line = source.removesuffix(f": {key}")
    if unknown_keys:
        known = [*Config.model_fields, "include"]
        if keys[0] in _NAMED_PARTS:
            known = list(_NAMED_PARTS[keys[0]].model_fields)
        return f"{file_and_line}: there is no key {key!r}{nearest(key.lower(), known)}"
    if error["type"] == "missing" and isinstance(keys[-1], str):
        alternative = f" or give --{key}" if len(keys) == 1 else ""
        return f"{file_and_line} has no {key!r}; add that key{alternative}"
    if error["type"] in ("model_type", "dict_type"):
        return f"{source}: it should hold keys and values"
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{source}: {cause}"


def _check_settings_apply(config: Config, entries: list[Entry]) -> None:
    """Refuses arithmetic that no entry of the grid would get."""
    unused_keys = []
    if not any(entry.find(Convert) for entry in entries):
        unused_keys = ["layer", "ops", "backward", "opt_spec", "eval_spec"]
        if not any(entry.find(Fold) for entry in entries):
            unused_keys.append("fold_bn")
    for key in unused_keys:
        if getattr(config, key):
            raise InputError(
                f"{flag_for(key)} applies to none of {', '.join(config.grid)}; for "
                "float32 that it does apply to, put e8m23/fp32 in the grid"
            )
    is_default = config.percentile == Config.model_fields["percentile"].default
    methods = {config.calibration, *(recipe.calibration for recipe in config.recipes.values())}
    if not is_default and "percentile" not in methods:
        raise InputError("--percentile needs --calibration percentile")


def _check_together(config: Config) -> None:
    """Refuses settings that conflict, or that would be ignored for lack of another."""
    if config.use_ema and not config.checkpoint:
        raise InputError("--use-ema needs --checkpoint")
    if (config.warmup_epochs or 0) > config.epochs:
        raise InputError(f"--warmup-epochs is more than the run's {config.epochs} epochs")
    if config.launcher == "slurm" and config.shard:
        raise InputError("--launcher slurm makes its own shards, so it takes no --shard")
    if config.launcher != "slurm" and (config.partition or config.gpus):
        raise InputError("--partition and --gpus need --launcher slurm")
    if config.mean_image and config.data_dtype != "int8":
        raise InputError("--mean-image needs --data-dtype int8")
    if config.pretrained and config.checkpoint:
        raise InputError("--pretrained and --checkpoint both give weights; keep one")
    if config.input_size and (config.in_chans or config.img_size):
        raise InputError(
            "--input-size holds both --in-chans and --img-size; keep one or the others"
        )
    if config.input_size and config.input_size[0] not in (1, 3):
        raise InputError("--input-size starts with the channels, which are 1 or 3")
    if bool(config.decay_milestones) != (config.sched == "multistep"):
        raise InputError("--sched multistep and --decay-milestones go together")
