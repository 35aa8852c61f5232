"""What a task decides: its data, a model's outputs, the loss, and how samples are scored.

A score belongs to one sample, and a figure sums up all the samples. The headline is the main
metric, such as top-1 accuracy. A cell is one model and seed in one arithmetic, and its baseline is
the same model and seed in float32.

Reports need a task's metrics and nothing of PyTorch, so this module does not import torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mpbench.errors import InputError
from mpbench.tasks.statistics import StatisticsTerms

if TYPE_CHECKING:
    from torch import Tensor

    from mpbench.data.dataset import Data, Split
    from mpbench.data.given_targets import Examples
    from mpbench.data.targets import Targets
    from mpbench.models.settings import ModelRequest
    from mpbench.models.under_test import ModelUnderTest

Scores: TypeAlias = Mapping[str, NDArray[np.generic]]  # by name, with samples along the first axis
Figures: TypeAlias = Mapping[str, float | None]  # by column


def joined_scores(parts: Sequence[Scores]) -> Scores:
    """Puts several batches' scores end to end. Rows of unequal length are filled up with zeros."""
    joined = {}
    for name in parts[0]:
        arrays = [np.asarray(part[name]) for part in parts]
        if arrays[0].ndim == 2:
            width = max(array.shape[1] for array in arrays)
            arrays = [np.pad(array, ((0, 0), (0, width - array.shape[1]))) for array in arrays]
        joined[name] = np.concatenate(arrays)
    return joined


class Shown(Enum):
    """When a comparison table shows a metric. The files of every cell always have it."""

    ALWAYS = 1
    IF_NOT_ZERO = 2
    IF_OUTPUTS_TIE = 3  # if a format makes equal outputs common, as WAGE's does


@dataclass(frozen=True)
class Metric:
    """A figure of a task, and how tables show it."""

    name: str  # of its column
    heading: str
    number_format: str = ".4g"
    shown: Shown = Shown.ALWAYS
    unit: str = ""
    higher_is_better: bool = True


@dataclass(frozen=True)
class StudyTerms:
    """The words that `explain` and `search` print for three figures of a task.

    They are the results of its `headline_of`, `divergence` and `soft_headline`.
    """

    headline: str
    divergence: str
    soft_headline: str
    # Of the headline.
    unit: str = "%"
    number_format: str = ".1f"
    higher_is_better: bool = True

    @property
    def sign(self) -> int:
        """What a headline is multiplied by, so that more is better."""
        return 1 if self.higher_is_better else -1

    def gap_text(self, gap: float, number_format: str = "g") -> str:
        """Writes a difference between two headlines, as in "2 points" or "0.01 in MSE"."""
        if self.unit == "%":
            return f"{gap:{number_format}} points"
        return f"{gap:.4g} {self.unit}" if self.unit else f"{gap:.4g} in {self.headline}"


class Task(ABC):
    """What models are trained for and scored on.

    A subclass sets `metrics`, and defines `targets`, `loss` and `score`. The rest has defaults for
    a model with `output_count` outputs, on images that `--data` can read.

    Attributes:
        metrics: The first is the headline, which is compared with the baseline's.
        output_count: The outputs that a model is built with.
        caption: What a table says of its figures, if anything.
        trains: False if models cannot be trained for it.
        scores_in_rows: Whether a sample's score may be a row of values, and not just one.
    """

    metrics: tuple[Metric, ...]
    output_count: int = 1
    caption: str = ""
    # What a report's "Methods" calls the intervals and the test of `compare`.
    statistics_terms = StatisticsTerms(intervals="at 95%", paired_test="a paired test")
    trains: bool = True
    scores_in_rows: bool = False

    @property
    def headline(self) -> Metric:
        """The metric that formats are judged by."""
        return self.metrics[0]

    @property
    def leading_columns(self) -> tuple[str, ...]:
        """The task's columns in the results that come right after the column `status`."""
        return (*(metric.name for metric in self.metrics), f"{self.headline.name}_diff")

    @property
    def trailing_columns(self) -> tuple[str, ...]:
        """The task's columns in the results that come after the throughput."""
        return ()

    @property
    def study_terms(self) -> StudyTerms:
        """The words for `headline_of`, `divergence` and `soft_headline` in a finding."""
        headline = self.headline
        return StudyTerms(
            headline.heading,
            "the mean squared gap of the outputs",
            headline.heading,
            headline.unit,
            ".1f" if headline.unit == "%" else headline.number_format,
            headline.higher_is_better,
        )

    def load_data(self, name: str, class_map: str | None) -> Data:
        """Reads the data set that `--data` names."""
        from mpbench.data.sources import load_data

        return load_data(name, class_map)

    def data_of_targets(
        self,
        name: str,
        test: Examples,
        train: Examples | None = None,
        classes: Sequence[str] = (),
    ) -> Data:
        """Makes a data set of a user's `Dataset`s, by reading their targets.

        By default each sample's annotation is a `GivenTarget`, whose `load` gives it as a tensor.

        Args:
            name: What tables call the data.
            test: The samples to evaluate.
            train: The samples to train and calibrate on, if there are any.
            classes: The name of each class that the targets number, if the `Dataset` has them.

        Raises:
            InputError: The targets are not this task's.
        """
        from mpbench.data.dataset import Data
        from mpbench.data.given_targets import GivenTarget

        training = train.annotated(GivenTarget) if train else None
        return Data(name, tuple(classes) or ("0",), test.annotated(GivenTarget), training)

    def fit(self, request: ModelRequest, data: Data) -> ModelUnderTest:
        """Matches a model to the data, by choosing its input size, outputs and source of weights.

        Nothing is trained or downloaded.
        """
        from mpbench.models.under_test import with_plain_outputs

        return with_plain_outputs(request, data, self.output_count)

    def for_model(self, model: ModelUnderTest) -> Task:
        """Gives the task that scores one model, for a task that must know what its outputs mean."""
        return self

    @abstractmethod
    def targets(self, model: ModelUnderTest, split: Split) -> Targets:
        """Gives the target of each sample, along the first axis."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Gives the loss of a batch, for training."""

    @abstractmethod
    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Scores each sample of a batch. Both tensors are on the CPU."""

    def summarise(self, scores: Scores) -> Figures:
        """Computes the metrics. By default each is the mean of the score with its name."""
        for metric in self.metrics:
            if metric.name not in scores:
                raise InputError(f"{type(self).__name__}.score gave nothing for {metric.name!r}")
        return {
            metric.name: float(scores[metric.name].astype(float).mean()) for metric in self.metrics
        }

    def headline_of(self, scores: Scores) -> float:
        """Computes the headline alone."""
        value = self.summarise(scores)[self.headline.name]
        assert value is not None
        return value

    def for_record(self, scores: Scores) -> Scores:
        """Gives what a record keeps of the scores, for `compare` to read in a report."""
        return scores

    def soft_headline(self, outputs: Tensor, targets: Tensor) -> float | None:
        """Gives a batch's mean of a smoother figure in the headline's unit, with less chance in it.

        For top-1 accuracy it is the right class's mean probability. The default, None, stands for
        the headline itself.
        """
        return None

    def compare(self, scores: Scores, baseline: Scores | None) -> Figures:
        """Gives the headline's confidence interval, and its comparison with the baseline.

        Tables use `<headline>_low`, `<headline>_high` and `p_value` where a task gives them.
        `baseline` is None if the baseline failed, and is `scores` itself in the baseline's own row.
        """
        return {}

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Measures how far outputs are from float32's. By default it is the mean squared gap.

        The result must be finite, so an output that is not counts as ten times the largest one.
        """
        lost = 10 * float(reference.double().nan_to_num(0, 0, 0).abs().max()) or 1
        gaps = (outputs.double() - reference.double()).nan_to_num(lost, lost, lost)
        return float(gaps.square().mean())

    def check_trained(  # noqa: B027
        self, model: ModelUnderTest, data: Data, outputs: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        """Raises InputError if trained weights do so badly that something must be misread.

        Args:
            model: The model whose weights are checked.
            data: Its data set.
            outputs: The float32 outputs and the targets of shuffled batches, computed on demand.
        """
