"""A suite's plan: its data, its models and where they will run, checked before any long work."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import torch

from mpbench.conversion.convert import settle
from mpbench.data.calibration_sets import load_calibration_data
from mpbench.data.dataset import Data, Split
from mpbench.data.image_files import open_image
from mpbench.errors import InputError, first_line, nearest
from mpbench.formats import parse_format, registered_from_outside
from mpbench.models.base import Model
from mpbench.models.factories import FactoryModel
from mpbench.models.registry import find_models, is_wildcard
from mpbench.models.settings import ModelRequest, ModelSettings
from mpbench.suite.cells import prepared
from mpbench.suite.config import config_for, matches
from mpbench.suite.entries import Entry
from mpbench.suite.fitting import fit_model
from mpbench.suite.group import CellGroup, Display, ModelPlan
from mpbench.suite.images import Images
from mpbench.suite.keys import LAUNCH_KEYS, Config
from mpbench.suite.machine import WorkerSlot, choose_slots
from mpbench.suite.plugins import import_plugins
from mpbench.suite.records import key_of
from mpbench.suite.store import Shard, Store
from mpbench.tasks.registry import find_task, task_fingerprint
from mpbench.training import tensorboard
from mpbench.transforms.post_training.names import LEAST_SAMPLES_TO_FIT

MAX_CELLS = 100_000

Labels = dict[Model, str]  # a suite's models, with what its tables call each


@dataclass
class Run:
    """One execution of a suite, with its data loaded and each model's input and outputs settled."""

    config: Config
    slots: list[WorkerSlot]
    data: Data
    plans: list[ModelPlan]
    _images: Images | None = None  # the last group's, which the next may share

    @classmethod
    def check(
        cls,
        config: Config,
        models_by_flag: bool = False,
        data: Data | None = None,
        tries_remedies: bool = False,
        models: Labels | None = None,
    ) -> "Run":
        """Plans a suite, and raises InputError for whatever would stop it later.

        Args:
            config: The suite.
            models_by_flag: Whether `--models` replaced the suite's models. An override that
                matches no model is then no error.
            data: Takes the place of the suite's data and calibration data.
            tries_remedies: Whether entries besides the grid's will be tried, which may calibrate.
            models: Take the place of the suite's models.
        """
        if Path(config.out).expanduser().is_file():
            raise InputError(f"--out names a folder, and {config.out} is a file")
        if config.launcher == "slurm":  # the devices are on other machines
            slots = choose_slots(["cpu"], jobs=1, threads=config.threads)
        else:
            slots = choose_slots(config.device, config.jobs, config.threads)
        run = cls.plan(config, slots, data, models)
        _check_functions(config)
        if not models_by_flag:
            run._check_overrides()
        if not tries_remedies:
            run._check_calibration_data_is_used()
        run._check_calibration_images()
        run._check_images()
        run._check_samples_to_fit()
        names = [text for text in config.models if not (models or is_wildcard(text))]
        named = models or {model for name in names for model in find_models(name)}
        for plan in run.plans:
            with suppress(SystemExit):  # its cells will fail, and the other models still run
                _check_model(plan, is_named=plan.model.architecture in named)
        return run

    @classmethod
    def check_for_study(
        cls, config: Config, models_by_flag: bool, tries_remedies: bool = False
    ) -> "Run":
        """Checks a suite for `explain` or `search`, which take its first seed and device only."""
        return cls.check(for_study(config), models_by_flag, tries_remedies=tries_remedies)

    @classmethod
    def plan(
        cls,
        config: Config,
        slots: list[WorkerSlot],
        data: Data | None = None,
        models: Labels | None = None,
    ) -> "Run":
        """Loads a suite's plugins and data, finds its models, and sets PyTorch's thread count.

        Workers call this in place of `check`, whose slow checks the parent has made.
        """
        import_plugins(config.plugins)
        config.register()
        torch.set_num_threads(slots[0].threads)
        labels = models or label_models(config)
        _check_cell_count(len(labels) * len(config.seed))
        config = with_implied_task(config, labels)
        task = find_task(config.task)
        if config.mode == "train" and not task.trains:
            raise InputError(f"models for {config.task} are evaluated, and not trained")
        data = data or _load_data(config)
        if config.mode == "train" and data.train is None:
            raise InputError(f"--mode train needs a training split, and {data.name} has no train/")
        plans = []
        cell_count = 0
        for architecture, label in labels.items():
            model_config = config_for(config, _names(label, architecture))
            request = ModelRequest(label, architecture, model_settings(model_config))
            plans.append(ModelPlan(fit_model(task, request, data), model_config))
            cell_count += len(plans[-1].entries) * len(config.seed)
            _check_cell_count(cell_count)
        return cls(config, slots, data, plans)

    @property
    def device(self) -> torch.device:
        """Where this process computes."""
        return self.slots[0].device

    @property
    def trains(self) -> bool:
        """Whether any model is trained, in the formats or beforehand in float32."""
        return self.config.mode == "train" or any(plan.model.needs_training for plan in self.plans)

    @cached_property
    def suite_id(self) -> str:
        """A hash of the suite's settings that is the same for all its shards, wherever they run."""
        config = self.config
        # A table counts by its contents, and not by its path.
        contents = registered_from_outside()
        formats = {name: contents[name] for name in config.formats}
        multipliers = {
            name: [contents.get(name), definition.power]
            for name, definition in config.multipliers.items()
        }
        changes = dict.fromkeys(LAUNCH_KEYS) | {"formats": formats, "multipliers": multipliers}
        return key_of({"suite": config.as_yaml(**changes)})[:16]

    @cached_property
    def store(self) -> Store:
        """The output folder."""
        return Store(Path(self.config.out).expanduser())

    @cached_property
    def shard(self) -> Shard:
        """The share of the cells that this run computes."""
        if not self.config.shard:
            return Shard()
        index, count = self.config.shard.split("/")
        return Shard(int(index), int(count))

    @property
    def cell_count(self) -> int:
        """The number of cells in the whole suite."""
        return sum(len(plan.entries) for plan in self.plans) * len(self.config.seed)

    @property
    def shard_cell_count(self) -> int:
        """The number of cells in this run's shard."""
        return len(range(self.shard.index, self.cell_count, self.shard.count))

    @property
    def group_count(self) -> int:
        """The number of pairs of a model and a seed."""
        return len(self.plans) * len(self.config.seed)

    def group(self, number: int, display: Display) -> CellGroup:
        """Gives one group of cells. They are numbered by model, and then by seed."""
        model_index, seed_index = divmod(number, len(self.config.seed))
        plan = self.plans[model_index]
        seed = self.config.seed[seed_index]
        self._images = Images(self.data, plan.model, plan.config, seed, self._images)
        return CellGroup(plan, seed, self._images, self.slots[0], self.store, display)

    def groups(self, display: Display) -> Iterator[CellGroup]:
        """Gives every group in turn."""
        return (self.group(number, display) for number in range(self.group_count))

    def _check_overrides(self) -> None:
        models = [plan.model for plan in self.plans]
        names = [name for model in models for name in _names(model.label, model.architecture)]
        for pattern in self.config.overrides:
            if not matches(pattern, names):
                hint = nearest(pattern, (model.label for model in models))
                raise InputError(f"the override {pattern!r} matches none of the models{hint}")

    def _check_calibration_data_is_used(self) -> None:
        is_used = any(plan.calibrates(entry) for plan in self.plans for entry in plan.entries)
        if self.config.calibration_data and not is_used:
            raise InputError(
                f"--calibration-data applies to none of {', '.join(self.config.grid)}; it serves "
                "fixed scales such as int8's, steps such as +ptq, and --mean-image"
            )

    def _check_calibration_images(self) -> None:
        """Decodes the few samples that are drawn from any calibration data."""
        if not (self.data.calibration and self.data.calibration.split.in_files):
            return
        splits = (split for plan in self.plans for split in self._calibration_splits(plan))
        for path in sorted({path for split in splits for path in split.images}):
            open_image(path)

    def _check_images(self) -> None:
        """Reads the header of each image file that the run will open."""
        if self.data.unlabelled:  # so only the calibration samples are opened
            return
        splits = (split for split in self._used_splits() if split.in_files)
        for path in sorted({path for split in splits for path in split.images}):
            open_image(path, decode=False)

    def _check_samples_to_fit(self) -> None:
        """Refuses post-training steps that would get too few calibration samples."""
        for plan in self.plans:
            fitted = [entry for entry in plan.entries if entry.post_training_steps]
            if not fitted:
                continue
            for seed in self.config.seed:
                images = Images(self.data, plan.model, plan.config, seed)
                if images.calibration_count < LEAST_SAMPLES_TO_FIT:
                    raise InputError(
                        f"{fitted[0].label} needs at least {LEAST_SAMPLES_TO_FIT} samples to "
                        "calibrate on, and would get one; raise --calibration-samples, or give "
                        "more images"
                    )

    def _used_splits(self) -> Iterator[Split]:
        """Gives the samples that are evaluated, trained on and calibrated on."""
        config = self.config
        # With no limit, every seed evaluates the same samples.
        seeds = config.seed if config.limit else config.seed[:1]
        for seed in seeds:
            yield self.data.test.sample(config.limit, seed)
        if self.trains and self.data.train:
            yield self.data.train
        for plan in self.plans:
            if any(map(plan.calibrates, plan.entries)):
                yield from self._calibration_splits(plan)

    def _calibration_splits(self, plan: ModelPlan) -> Iterator[Split]:
        """Gives the samples that a model's calibration draws on, for each seed."""
        for seed in self.config.seed:
            yield Images(self.data, plan.model, plan.config, seed).calibration_split


def for_study(config: Config) -> Config:
    """Keeps a suite's first seed and device, for a command that works in one process."""
    single_process = {
        "seed": config.seed[:1],
        "device": config.device[:1],
        "jobs": 1,
        "launcher": "local",
    }
    return config.model_copy(update=single_process)


def with_implied_task(config: Config, labels: Labels) -> Config:
    """Gives a suite the task that its models' names imply, unless it names a user's own."""
    implied = {model.task: label for model, label in labels.items() if model.task}
    if not implied or task_fingerprint(config.task):
        return config
    task = config.task if "task" in config.model_fields_set else next(iter(implied))
    for other, label in implied.items():
        if other != task:
            raise InputError(f"{label} is a model for {other}, and this suite's task is {task}")
    return config.model_copy(update={"task": task})


def _load_data(config: Config) -> Data:
    """Loads a suite's data, with any calibration data."""
    calibration = None
    if config.calibration_data:  # first, since the other may be a download
        calibration = load_calibration_data(config.calibration_data)
    data = find_task(config.task).load_data(config.data, config.class_map)
    return replace(data, calibration=calibration) if calibration else data


def model_settings(config: Config) -> ModelSettings:
    """Picks out the settings that say which model is meant, and what it takes."""
    return ModelSettings(
        **{item.name: getattr(config, item.name) for item in fields(ModelSettings)}
    )


def _check_functions(config: Config) -> None:
    """Tries each function of the suite's formats, so that a faulty one stops it at once."""
    for name, definition in config.formats.items():
        if definition.function:
            try:
                parse_format(name).round(torch.linspace(-2, 2, 12).view(3, 4))
            except Exception as error:  # the user's code may raise anything
                raise InputError(f"{definition.function} failed ({first_line(error)})") from None


def _check_cell_count(count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"the suite has more than {MAX_CELLS:,} cells")


def _names(label: str, architecture: Model) -> list[str]:
    """Lists the names of a model that an override's pattern may match."""
    return [label, str(architecture), architecture.name]


def label_models(config: Config) -> Labels:
    """Finds a suite's models, and labels each with its name as typed, unless that is a wildcard."""
    labels: Labels = {}
    for text in config.models:
        for architecture in find_models(text, config.task):
            is_typed = text.lower() == architecture.name
            labels.setdefault(architecture, text if is_typed else str(architecture))
    return labels


def _check_model(plan: ModelPlan, is_named: bool) -> None:
    """Raises InputError if a model cannot take the images, or a step refuses it.

    A model that only a wildcard names is not tried on the images: it becomes a failed row instead.
    """
    model = plan.model
    if plan.config.tensorboard:
        tensorboard.check_installed()
    is_resized = model.preprocessing.input_size != model.architecture.preprocessing.input_size
    may_refuse_images = is_named and (is_resized or isinstance(model.architecture, FactoryModel))
    entries = _entries_to_try(plan.entries)
    network = model.skeleton() if may_refuse_images or entries else None
    if network is not None and may_refuse_images:
        model.run_example_on_cpu(network)
    try:
        for entry in entries:
            assert network is not None
            settle(prepared(network.eval(), entry, model.example()), [model.example()])
        for entry in plan.entries:
            for step in entry.steps:
                step.check_weights(model.has_trained_weights)
    except InputError as error:
        raise InputError(f"in {model.label}, {error}") from None


def _entries_to_try(entries: list[Entry]) -> list[Entry]:
    """Picks the entries that might refuse a model, for instance for a rule that has no effect.

    Entries that differ only in their spec refuse the same models, so one of them is enough.
    """
    distinct = {}
    for entry in entries:
        if any(step.may_refuse_model for step in entry.steps):
            step_classes = tuple(type(step) for step in entry.steps)
            distinct[step_classes, entry.columns.rules, entry.columns.ops] = entry
    return list(distinct.values())
