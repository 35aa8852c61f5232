"""Turns the `Dataset`s and loaders of `data=` and `calibration_data=` into a suite's data."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
from torch.utils.data import DataLoader

from mpbench.api.sources import dataset_in, source_of
from mpbench.api.spool import Spool
from mpbench.data.dataset import CalibrationData, Data, Indices, Split
from mpbench.data.splits import role_of
from mpbench.errors import InputError
from mpbench.suite.group import Display
from mpbench.suite.keys import Config
from mpbench.tasks.base import Task

_EXAMPLE = 'data={"train": ..., "test": ...}'
_TASKS_OF_ANY_SIZE = ("segmentation", "detection")


@dataclass(frozen=True)
class GivenSplits:
    """What `data=` holds: something to evaluate, and perhaps something to train on."""

    test: object
    train: object | None = None

    @classmethod
    def of(cls, data: object) -> "GivenSplits":
        """Reads one `Dataset` or loader, or a mapping of them by the names of splits."""
        if not isinstance(data, Mapping):
            return cls(data)
        roles = [role_of(str(name)) for name in data]
        if None in roles or roles.count("train") > 1 or len(roles) - roles.count("train") != 1:
            raise InputError(
                f"data has {list(data)}; give one split to evaluate, and at most one to train on, "
                f"as in {_EXAMPLE}"
            )
        if any(isinstance(split, str) or hasattr(split, "__fspath__") for split in data.values()):
            raise InputError(f"{_EXAMPLE} takes Datasets; for files, name the folder of both")
        by_role = dict(zip(roles, data.values(), strict=True))
        train = by_role.pop("train", None)
        (test,) = by_role.values()
        return cls(test, train)

    def batch_size(self, mode: str) -> int | None:
        """Gives the batch size of the loader that trains, or else of the one that is evaluated."""
        for split in (self.train, self.test) if mode == "train" else (self.test,):
            if isinstance(split, DataLoader):
                return getattr(split.batch_sampler, "batch_size", None)
        return None


def name_of(given: object) -> str:
    """Names some data by its class, as tables show it."""
    dataset = dataset_in(given)
    return "tensors" if isinstance(dataset, tuple) else type(dataset).__name__


@dataclass(frozen=True, eq=False)
class _AugmentedSplit(Split):
    """A training split whose random transforms are drawn anew for each epoch."""

    redraw: Callable[[Indices, int, int], Split] = field(kw_only=True)

    def redrawn(self, chosen: Indices, seed: int, epoch: int) -> Split:
        """Reads samples as the seed and the epoch decide, and so alike for every format."""
        return self.redraw(chosen, seed, epoch)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of one draw of all the samples, which any change to the transforms shows in."""
        return hashlib.sha256(f"redrawn {super().fingerprint}".encode()).hexdigest()


@dataclass(frozen=True)
class SpooledSplits:
    """Given splits that have been read, as far as their targets need."""

    name: str
    test: Spool
    train: Spool | None

    def as_data(self, task: Task) -> Data:
        """Has a task read the targets."""
        training = None if self.train is None else self.train.examples()
        data = task.data_of_targets(self.name, self.test.examples(), training)
        spool = self.train
        if spool is None or data.train is None or not spool.can_redraw:
            return data

        def redraw(chosen: Indices, seed: int, epoch: int) -> Split:
            examples = spool.redrawn(chosen.tolist(), draw=(seed, epoch))
            return task.data_of_targets(data.name, examples, classes=data.classes).test

        parts = {part.name: getattr(data.train, part.name) for part in fields(Split)}
        return replace(data, train=_AugmentedSplit(**parts, redraw=redraw))


class DataReader:
    """Reads given data for one suite. Its temporary files last until `files` closes."""

    def __init__(self, config: Config, display: Display, files: ExitStack) -> None:
        self._config = config
        self._display = display
        self._files = files
        self._same_shape = config.task not in _TASKS_OF_ANY_SIZE

    def splits(self, given: GivenSplits) -> SpooledSplits:
        """Reads the splits to evaluate and to train on."""
        trains = self._config.mode == "train"
        if given.train is None:
            if trains:
                raise InputError(f"--mode train needs samples to train on; give {_EXAMPLE}")
            test = self._labelled(given.test, "the data", needs_all=not self._config.limit)
            return SpooledSplits(name_of(given.test), test, None)
        test = self._labelled(given.test, "the test data", needs_all=not self._config.limit)
        train = self._labelled(given.train, "the training data", trains, is_training_split=True)
        if self._same_shape:
            _check_same_shape(test, train)
        if trains and train.is_random and not train.can_redraw:
            self._display.say(
                "The training data's random transforms do not follow the seeds of PyTorch, NumPy "
                "and Python, so every epoch has the same draw of them."
            )
        return SpooledSplits(name_of(given.test), test, train)

    def calibration(self, given: object) -> CalibrationData:
        """Reads samples to calibrate on. Any labels serve only to spread those that are drawn."""
        if isinstance(given, Mapping):
            splits = GivenSplits.of(given)
            given = splits.test if splits.train is None else splits.train
        examples = self._spool(given, "calibration_data", needs_all=False).examples()
        labels = np.array([_label_or_zero(target) for target in examples.targets], np.int64)
        return CalibrationData(name_of(given), Split(examples.images, labels))

    def _spool(
        self, given: object, what: str, needs_all: bool, is_training_split: bool = False
    ) -> Spool:
        try:
            source = source_of(given)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        spool = Spool(source, what, self._same_shape, is_training_split)
        self._files.callback(spool.close)
        if needs_all or not spool.can_wait:
            with self._display.working(f"reading {what}", len(spool)) as advance:
                spool.read_all(advance)
        if not len(spool):
            raise InputError(f"{what} has no samples")
        return spool

    def _labelled(
        self, given: object, what: str, needs_all: bool, is_training_split: bool = False
    ) -> Spool:
        spool = self._spool(given, what, needs_all, is_training_split)
        if spool.target(0) is None:
            raise InputError(f"{what} has no targets; let each item be an input and a target")
        return spool


def _check_same_shape(test: Spool, train: Spool) -> None:
    shapes = test.kept(0).shape, train.kept(0).shape
    if shapes[0] != shapes[1]:
        raise InputError(
            f"the test data has inputs of shape {shapes[0]}, and the training data of {shapes[1]}"
        )


def _label_or_zero(target: object) -> int:
    if isinstance(target, np.ndarray) and target.size == 1 and target.dtype.kind in "iu":
        return int(target.item())
    return target if isinstance(target, int) else 0
