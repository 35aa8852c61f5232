"""Runs a suite: models by seeds by grid, one record a cell, computing only what is missing."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from mpbench.deploy.fold import fold_batch_norm
from mpbench.errors import InputError, first_line, nearest
from mpbench.files import write_text
from mpbench.kernels.layer import strict_float32
from mpbench.optim import wage
from mpbench.quant.rules import Rules, layers_with_weights
from mpbench.suite.cells import CellGroup, Display
from mpbench.suite.config import config_for, matches
from mpbench.suite.images import Images
from mpbench.suite.keys import Config
from mpbench.suite.machine import choose_device, describe_machine
from mpbench.suite.records import Cell, Record, Store, key_of
from mpbench.suite.subjects import Subject, plan_subject
from mpbench.train import board
from mpbench.zoo.data import Data
from mpbench.zoo.folders import open_image
from mpbench.zoo.models import FactoryModel, Model, find_models, is_wildcard
from mpbench.zoo.sources import load_data

MAX_CELLS = 100_000


@dataclass(frozen=True)
class Run:
    """A suite that has passed every check that needs no long work."""

    config: Config
    device: torch.device
    data: Data
    subjects: list[Subject]

    @classmethod
    def check(cls, config: Config, models_by_flag: bool = False) -> "Run":
        device, labels = choose_device(config.device), _label_models(config)
        names = {model: [label, str(model), model.name] for model, label in labels.items()}
        for pattern in () if models_by_flag else config.overrides:
            if not any(matches(pattern, own) for own in names.values()):
                hint = nearest(pattern, labels.values())
                raise InputError(f"the override {pattern!r} matches none of the models{hint}")
        if len(labels) * len(config.seed) > MAX_CELLS:
            raise InputError(f"the suite has more than {MAX_CELLS:,} cells")
        data = load_data(config.data, config.class_map)
        if config.mode == "train" and data.train is None:
            raise InputError(f"--mode train needs a training split, and {data.name} has no train/")
        subjects, cells = [], 0
        for model, label in labels.items():
            subjects.append(plan_subject(label, model, data, config_for(config, names[model])))
            if (cells := cells + len(subjects[-1].entries) * len(config.seed)) > MAX_CELLS:
                raise InputError(f"the suite has more than {MAX_CELLS:,} cells")
        run = cls(config, device, data, subjects)
        run._check_images()
        by_name = {m for text in config.models if not is_wildcard(text) for m in find_models(text)}
        for subject in subjects:
            _check_subject(subject, subject.model in by_name)
        return run

    @property
    def store(self) -> Store:
        return Store(Path(self.config.out).expanduser())

    @property
    def cell_count(self) -> int:
        return sum(len(subject.entries) for subject in self.subjects) * len(self.config.seed)

    def groups(self, display: Display) -> Iterator[CellGroup]:
        for subject in self.subjects:
            images = None
            for seed in self.config.seed:
                images = Images(self.data, subject, seed, images)
                yield CellGroup(subject, seed, images, self.device, self.store, display)

    def execute(self, display: Display) -> None:
        folder, machine = self.store.folder, describe_machine(self.device)
        write_text(folder / "last-run.yaml", self.config.as_yaml())
        write_text(folder / "machine.json", json.dumps(machine, indent=2) + "\n")
        cells: list[Cell] = []
        with strict_float32(self.device):
            for group in self.groups(display):
                self._execute_group(group, cells)

    def _execute_group(self, group: CellGroup, cells: list[Cell]) -> None:
        store, entries = self.store, group.subject.entries
        network, digest, failure = None, None, ""
        try:
            network, digest = group.network()
        except Exception as error:  # whatever a model does wrong fails its own cells only
            failure = first_line(error)
        identities = [group.identity(entry, digest) for entry in entries]
        keys = list(map(key_of, identities))
        own = [Cell(group.columns(e), key, keys[0]) for e, key in zip(entries, keys, strict=True)]
        cells += own
        store.write_cells(cells)
        for cell, entry, identity in zip(own, entries, identities, strict=True):
            record = store.read_record(cell.key)
            reused = record is not None and record.status != "failed"
            if record is None or not reused:
                record = Record(identity, "failed", failure)
                if network is not None:
                    record = group.attempt(network, entry, identity)
                store.write_record(record)
            if record.status != "failed":
                group.checkpoint_path(cell.key).unlink(missing_ok=True)
            group.display.cell_ended(cell, record, reused)

    def _check_images(self) -> None:
        seeds = self.config.seed if self.config.limit else [0]
        splits = [self.data.test.sample(self.config.limit, seed) for seed in seeds]
        if self.config.mode == "train" or any(one.needs_training for one in self.subjects):
            splits += [self.data.train] if self.data.train else []
        for path in sorted({path for split in splits if split.in_files for path in split.images}):
            open_image(path, decode=False)


def _label_models(config: Config) -> dict[Model, str]:
    """A model's label is its name as typed, unless that was a wildcard."""
    labels: dict[Model, str] = {}
    for text in config.models:
        for model in find_models(text):
            labels.setdefault(model, text if text.lower() == model.name else str(model))
    return labels


def _check_subject(subject: Subject, by_name: bool) -> None:
    """One of a wildcard's many models that cannot take the images is a failed row instead."""
    config, entries = subject.config, subject.entries
    if config.tensorboard:
        board.check_installed()
    resized = subject.preprocessing.input_size != subject.model.preprocessing.input_size
    doubtful = by_name and (resized or isinstance(subject.model, FactoryModel))
    ruled = {tuple(entry.layer): entry for entry in entries if entry.layer}.values()
    if not (doubtful or ruled or any(entry.wage for entry in entries)):
        return
    network = subject.skeleton()
    if doubtful:
        subject.try_out(network)
    try:
        if any(entry.wage for entry in entries):
            wage.check_model(network)
            if subject.weights not in ("fresh", "untrained"):
                raise InputError("WAGE starts from weights of its own, and takes no others")
        for entry in ruled:
            model = fold_batch_norm(network, subject.example()) if entry.fold_bn else network
            Rules.parse(**entry.conversion()).assign(model, layers_with_weights(model) or [""])
    except InputError as error:
        raise InputError(f"in {subject.label}, {error}") from None
