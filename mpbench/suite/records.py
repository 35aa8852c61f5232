"""What a cell leaves behind, and what decided it. Nothing here imports torch."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from mpbench.files import Json
from mpbench.formats.costs import MacCount
from mpbench.suite.columns import CellColumns
from mpbench.suite.energy import BUILT_IN, EnergyTable
from mpbench.tasks.base import Figures, Scores

Status = Literal["ok", "diverged", "failed"]


def key_of(contents: Mapping[str, object]) -> str:
    """Hashes plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:32]


def short_id(weights: str) -> str:
    """Gives eight digits that stand for a digest of weights, in tables and findings."""
    return key_of({"weights": weights})[:8]


@dataclass(frozen=True)
class Identity:
    """All that decides a cell's numbers. Its hash is the key of the cell's record."""

    task: str
    model: str
    model_code: str  # its library's version, or a digest of its factory's file
    preprocessing: Mapping[str, Json]
    outputs: str  # a digest of what each of the model's outputs means
    weights: str | None  # a digest of the starting weights; None if they could not be had
    data: str  # a fingerprint of the evaluated samples
    training_data: str | None
    calibration_data: str | None
    seed: int
    steps: Sequence[Json]  # the grid entry's transforms, with their settings
    settings: Mapping[str, Json]
    arithmetic_version: int
    plugins: Mapping[str, Json]
    # These decide the bits of PyTorch's own operations, and the throughput.
    machine: Mapping[str, Json]

    @cached_property
    def key(self) -> str:
        """The name of the record."""
        return key_of(self.as_json())

    @property
    def unseeded_weights(self) -> str:
        """The part of `weights` that no seed decides.

        The rest, if there is any, is the digest of weights that the suite trained in float32.
        """
        return (self.weights or "")[:32]

    def as_json(self) -> dict[str, Json]:
        """Gives the fields as they are stored."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


@dataclass(frozen=True)
class Measurements:
    """Facts of how a cell was computed, besides its metrics. Most are columns of the results."""

    samples: int | None = None
    batch_size: int | None = None
    device: str | None = None
    threads: int | None = None
    shared_device: bool | None = None
    samples_per_sec: float | None = None
    slowdown: float | None = None  # from turns with the baseline; None if it took none
    slowdown_spread: float | None = None  # about two standard errors, in percent of the slowdown
    timing_seconds: float | None = None  # of the work that was done only to be timed
    mac_coverage: float | None = None  # the percentage of MACs that ran as the spec says
    method: str | None = None  # "direct cast", or what was done instead, as in "ptq, fine-tuned"
    calibration: str | None = None
    fallbacks: str | None = None  # embedding tables held in another format than the spec's
    data_dtype: str | None = None
    weight_bytes: int | None = None
    notes: str | None = None
    mac_counts: Sequence[MacCount] = ()  # of one sample's forward pass, as it was evaluated
    learning_rate: float | None = None  # at the peak of its training, in its format or in float32
    # Of a cell that trains.
    epochs: Sequence[Mapping[str, float | None]] | None = None
    weights_file: str | None = None
    weights_sha256: str | None = None


@dataclass(frozen=True)
class Record:
    """The result of one cell."""

    identity: Identity
    status: Status
    error: str = ""
    measurements: Measurements = Measurements()
    metrics: Figures = field(default_factory=dict)  # the task's, with its main metric first
    scores: Scores = field(default_factory=dict)  # with a value or a row for each sample


@dataclass(frozen=True)
class Cell:
    """One model, seed and entry of a suite. Two spellings of a spec share a record."""

    suite: str  # the suite's id
    suite_size: int  # in cells
    number: int  # its place among the suite's cells
    columns: CellColumns
    key: str  # of its record
    listed_at: float = 0  # when its shard last wrote its list of cells; set only on reading
    energy_table: EnergyTable = BUILT_IN  # its suite's, set on reading
