"""Gathers all that decides a cell's numbers, for its record's key.

Every setting of a suite counts, unless it is listed here. So a new one can at worst cause needless
work, and never the reuse of a stale record.
"""

from dataclasses import asdict, replace
from functools import cache, lru_cache

import numpy
import PIL
import timm
import torch
import torchvision

import mpbench
from mpbench.files import Json
from mpbench.formats import ARITHMETIC_VERSION
from mpbench.formats.registration import registered_from_outside
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup
from mpbench.suite.keys import ENTRY_KEYS, TRAINING_KEYS, Config
from mpbench.suite.plugins import import_plugins
from mpbench.suite.records import Identity, key_of
from mpbench.tasks.own_metrics import METRICS_KEY, StoredMetrics
from mpbench.tasks.registry import find_task, task_fingerprint

# These settings cannot change a number in a record. Energy is priced when a table is made.
HARMLESS_KEYS = frozenset(
    {
        *("out", "tensorboard", "energy"),
        *("jobs", "timeout", "shard", "launcher", "partition", "time", "gpus"),
    }
)
# An identity holds what these settings come to for its cell, and not how they were written: the
# entry and not the grid, a file's contents and not its path.
_RESOLVED_KEYS = frozenset(
    {
        *("models", "seed", "overrides"),
        *("grid", "recipes", *ENTRY_KEYS, "wage_lr", "formats", "multipliers"),
        *("data", "class_map", "limit", "calibration_data", "calibration_samples"),
        *("checkpoint", "use_ema", "given_in_python"),
        *("device", "threads"),
    }
)
# These settings take effect only after a model's one training in float32, so they cannot change it.
_AFTER_PRETRAINING = frozenset({"data_dtype", "mean_image", "allow_chance"})


def identity_of(group: CellGroup, entry: Entry, weights: str | None) -> Identity:
    """Returns all that decides one cell's numbers.

    `weights` is a digest of the cell's starting weights, or None if they are not known.
    """
    calibration_data = None
    if group.plan.calibrates(entry):
        calibration_data = group.images.calibration_fingerprint
    return replace(
        _shared_identity(group),
        weights=weights,
        steps=[*entry.key, registered_from_outside(str(entry.key))],
        calibration_data=calibration_data,
    )


def experiment_of(identity: Identity, config: Config) -> str:
    """Hashes an identity without its seed, its machine and all that the seed decides.

    Cells with the same hash are seeds of one experiment, so a report may average them.
    """
    shared = identity.as_json()
    del shared["seed"], shared["data"], shared["machine"]
    shared["weights"] = identity.unseeded_weights
    if identity.calibration_data:
        shared["calibration_data"] = [config.calibration_data, config.calibration_samples]
    return key_of(shared)


def pretraining_key(group: CellGroup) -> str:
    """Gives the key of the weights that are trained once in float32, on any device."""
    identity = _shared_identity(group)
    settings = {
        key: value for key, value in identity.settings.items() if key not in _AFTER_PRETRAINING
    }
    return replace(
        identity,
        weights=group.model.digest,
        data="",
        settings=settings,
        machine=library_versions(),
    ).key


def forget_last_group() -> None:
    """Lets go of the last group's model and data, which a caller in Python may want freed."""
    _shared_identity.cache_clear()


@cache
def library_versions() -> dict[str, Json]:
    """Gives the version of each library that samples, decodes, resizes or computes."""
    libraries = mpbench, numpy, PIL, timm, torch, torchvision
    return {library.__name__: str(library.__version__) for library in libraries}


@lru_cache(1)  # a group's cells come one after another
def _shared_identity(group: CellGroup) -> Identity:
    """Returns the identity that a group's cells share, with no weights, steps or calibration."""
    model = group.model
    data = group.images.data
    trains = group.training or group.pretrains
    return Identity(
        task=group.config.task,
        model=str(model.architecture),
        model_code=model.architecture.library_version,
        preprocessing=asdict(model.preprocessing),
        outputs=key_of({"outputs": model.describe_outputs(data)}),
        weights=None,
        data=group.images.evaluated.fingerprint,
        training_data=data.train.fingerprint if trains and data.train else None,
        calibration_data=None,
        seed=group.seed,
        steps=[],
        settings=_settings(group.config, trains),
        arithmetic_version=ARITHMETIC_VERSION,
        plugins=_plugin_digests(group.config),
        machine={
            "device": group.slot.hardware,
            "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": group.slot.threads,
            **library_versions(),
        },
    )


def _plugin_digests(config: Config) -> dict[str, Json]:
    """Returns digests of each plugin's source, and of a user's task, whose attributes count too."""
    digests: dict[str, Json] = {**import_plugins(config.plugins)}
    if fingerprint := task_fingerprint(config.task):
        digests[f"task {config.task}"] = fingerprint
    if isinstance(task := find_task(config.task), StoredMetrics):  # for reports to come
        digests[METRICS_KEY] = task.describe()
    return digests


def _settings(config: Config, trains: bool) -> dict[str, Json]:
    """Returns the settings that an identity holds as written. Training's count only if `trains`."""
    left_out = HARMLESS_KEYS | _RESOLVED_KEYS
    if not trains:
        left_out |= TRAINING_KEYS
    return config.model_dump(mode="json", exclude=set(left_out))
