"""The cells of one model and seed, which share their weights and decoded images."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch

from mpbench.data.batches import Coding, InOrder
from mpbench.models.under_test import ModelUnderTest
from mpbench.suite.columns import CellColumns
from mpbench.suite.entries import Entry, entries_of
from mpbench.suite.images import Images, ScoringSet
from mpbench.suite.keys import Config
from mpbench.suite.machine import WorkerSlot
from mpbench.suite.store import Store
from mpbench.tasks.base import Task
from mpbench.tasks.registry import find_task
from mpbench.training.loop import Advance
from mpbench.transforms.steps import Convert


class Display(Protocol):
    """Where a group's work is shown."""

    def say(self, text: str) -> None:
        """Shows one line."""

    def working(self, what: str, total: int) -> AbstractContextManager[Advance]:
        """Shows the progress of some work while the block runs. `total` counts its parts."""


@dataclass(frozen=True)
class ModelPlan:
    """One of a suite's models, with the settings that it gets after any overrides."""

    model: ModelUnderTest
    config: Config

    @cached_property
    def entries(self) -> list[Entry]:
        """The baseline, and then the grid."""
        return entries_of(self.config)

    def calibrates(self, entry: Entry) -> bool:
        """Tells whether an entry needs calibration samples, for its steps or for a mean image."""
        return entry.calibrates or self.config.mean_image


@dataclass(frozen=True, eq=False)
class CellGroup:
    """What the cells of one model and seed have in common, and where they run."""

    plan: ModelPlan
    seed: int
    images: Images
    slot: WorkerSlot
    store: Store
    display: Display

    @property
    def model(self) -> ModelUnderTest:
        """The model under test."""
        return self.plan.model

    @property
    def config(self) -> Config:
        """The suite's settings, with this model's overrides."""
        return self.plan.config

    @property
    def task(self) -> Task:
        """What the model is trained for and scored on."""
        return find_task(self.config.task).for_model(self.model)

    @property
    def device(self) -> torch.device:
        """Where the cells are computed."""
        return self.slot.device

    @property
    def training(self) -> bool:
        """Whether each cell trains in its own arithmetic."""
        return self.config.mode == "train"

    @property
    def fine_tunes(self) -> bool:
        """Whether each cell's training starts from weights that were trained already."""
        return self.training and self.model.has_trained_weights

    @property
    def pretrains(self) -> bool:
        """Whether the model is trained once in float32, for all the cells to evaluate."""
        return self.model.needs_training and not self.training

    def columns(self, entry: Entry) -> CellColumns:
        """Returns the columns that name this group's cell for an entry."""
        given = self.images.data.calibration if self.plan.calibrates(entry) else None
        error, power = self._multiplier_figures(entry)
        return CellColumns(
            model=self.model.label,
            format=entry.label,
            mode=self.config.mode,
            dataset=self.images.data.name,
            seed=self.seed,
            sample_id=self.images.evaluated.fingerprint[:8],
            arithmetic=entry.columns,
            calibration_data=given.name if given else None,
            multiplier_error=error,
            multiplier_power=power,
        )

    def _multiplier_figures(self, entry: Entry) -> tuple[float | None, float | None]:
        """Returns the mean error and the power of the table multiplier in an entry's spec."""
        conversion = entry.find(Convert)
        spec = conversion.spec.value if conversion else None
        if spec is None or spec.table is None:
            return None, None
        errors = spec.table.errors_for(spec.operands, spec.weight_format)
        return errors.mean, self.config.power_of(spec.table.circuit)

    def coding(self, entry: Entry, scoring_set: ScoringSet | None = None) -> Coding:
        """Returns how pixels become the input of an entry's model: their normalisation and type.

        A step may replace the mean and deviation. Any mean image comes from the scoring set's
        calibration samples.
        """
        preprocessing = self.model.preprocessing
        channels = preprocessing.input_size[0]
        for step in entry.steps:
            if step.pixel_statistics:
                mean, std = step.pixel_statistics
                preprocessing = replace(
                    preprocessing, mean=(mean,) * channels, std=(std,) * channels
                )
        mean_image = None
        if self.config.mean_image:
            mean_image = (scoring_set or self.images.whole).mean_image
        return Coding(preprocessing, self.config.data_dtype, mean_image)

    def test_batches(self, entry: Entry, scoring_set: ScoringSet) -> InOrder:
        """Returns batches of the samples that a scoring set scores."""
        return InOrder(scoring_set.scored, self.config.batch_size, self.coding(entry, scoring_set))
