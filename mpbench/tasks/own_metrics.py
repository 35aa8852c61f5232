"""A task that is made of a user's functions: metrics, and perhaps a loss.

A metric gives a value for each sample, and its figure is their mean. Or it gives one number. If the
outputs are vectors, that is computed on all the samples together, as R² or AUC needs. Larger
outputs, such as images, are not kept, and are scored one at a time, as PSNR is.

A record keeps what the interval and the paired test need, so a report needs neither the functions
nor torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from mpbench.errors import InputError, first_line
from mpbench.files import Json
from mpbench.tasks.base import Figures, Metric, Scores, Shown, Task
from mpbench.tasks.pairing import Function, refusing_broadcasts
from mpbench.tasks.statistics import (
    BOOTSTRAP_TERMS,
    Bootstrap,
    bootstrap_columns,
    bootstrap_figures,
)

if TYPE_CHECKING:
    from torch import Tensor

    from mpbench.data.dataset import Data, Split
    from mpbench.data.given_targets import Examples
    from mpbench.models.settings import ModelRequest
    from mpbench.models.under_test import ModelUnderTest

NONFINITE = Metric("nonfinite", "inf/NaN", ".1f", Shown.IF_NOT_ZERO)
METRICS_KEY = "own metrics"  # under which a record's identity describes them, among its plugins

_REDRAWS = "{} redraws"  # the name, in a record's scores, of a figure's bootstrap
_PAIRS = "outputs and targets"  # the name of the score that keeps a sample's own
_TRIED_ALONE = 16  # samples that show whether a metric might be a mean


class StoredMetrics(Task):
    """A user's metrics as a report knows them, from a record."""

    statistics_terms = BOOTSTRAP_TERMS

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.own_metrics = tuple(metrics)
        self.metrics = (*metrics, NONFINITE)
        direction = "higher" if self.headline.higher_is_better else "lower"
        self.caption = f"{direction} {self.headline.heading} is better"

    @classmethod
    def of(cls, description: Any) -> StoredMetrics:
        """Reads what `describe` wrote."""
        return cls([Metric(**fields | {"shown": Shown[fields["shown"]]}) for fields in description])

    def describe(self) -> Json:
        """Gives the metrics as a record stores them."""
        return [vars(metric) | {"shown": metric.shown.name} for metric in self.own_metrics]

    @property
    def trailing_columns(self) -> tuple[str, ...]:
        """Each metric's interval and p-value."""
        return bootstrap_columns(tuple(metric.name for metric in self.own_metrics))

    def compare(self, scores: Scores, baseline: Scores | None) -> Figures:
        """Gives each metric's interval, and its paired test against the baseline."""
        bootstraps = self._bootstraps(scores)
        samples = len(scores[NONFINITE.name])
        if baseline is None or baseline is scores:
            return bootstrap_figures(bootstraps, None, samples)
        references = self._bootstraps(baseline)
        figures = bootstrap_figures(bootstraps, references, samples)
        for name, p_column in zip(bootstraps, self.trailing_columns[2::3], strict=True):
            is_lost = np.isnan(bootstraps[name].values).all()
            if is_lost and np.isfinite(references[name].values).any():
                figures[p_column] = 0.0  # to lose a figure altogether is no luck of the sample
        return figures

    def targets(self, model: ModelUnderTest, split: Split) -> Any:
        """Is not available in a report."""
        _needs_functions()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Is not available in a report."""
        _needs_functions()

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Is not available in a report."""
        _needs_functions()

    def _bootstraps(self, scores: Scores) -> dict[str, Bootstrap]:
        return {
            metric.name: Bootstrap(self._redraws(metric, scores)) for metric in self.own_metrics
        }

    def _redraws(self, metric: Metric, scores: Scores) -> NDArray[np.float64]:
        return scores[_REDRAWS.format(metric.name)].astype(np.float64)


class OwnMetrics(StoredMetrics):
    """Scores outputs with a user's functions.

    Args:
        functions: Each metric's function. The first is the headline's.
        loss: What training makes least, if not the loss of `base`.
        base: The task that reads the data and fits the models, if the targets are not simply those
            of a `Dataset`.
    """

    def __init__(
        self, functions: Mapping[Metric, Function], loss: Function | None, base: Task | None
    ) -> None:
        super().__init__(list(functions))
        self.functions = dict(functions)
        self._loss = loss or (base.loss if base else None)
        self._base = base
        self.trains = base is None or base.trains

    @property
    def has_loss(self) -> bool:
        """Whether models can be trained for it."""
        return self._loss is not None

    def load_data(self, name: str, class_map: str | None) -> Data:
        """Reads data as the base task does."""
        assert self._base is not None
        return self._base.load_data(name, class_map)

    def data_of_targets(
        self, name: str, test: Examples, train: Examples | None = None, classes: Sequence[str] = ()
    ) -> Data:
        """Reads targets as the base task does, or takes them as they are if they are finite."""
        if self._base:
            return self._base.data_of_targets(name, test, train, classes)
        test.check_targets_are_finite("sample")
        if train:
            train.check_targets_are_finite("training sample")
        return super().data_of_targets(name, test, train, classes)

    def fit(self, request: ModelRequest, data: Data) -> ModelUnderTest:
        """Fits a model as the base task does, or gives it an output for each value of a target."""
        from mpbench.models.under_test import with_plain_outputs

        if self._base:
            return self._base.fit(request, data)
        assert data.test.annotations is not None
        target = data.test.annotations[0].load()
        count = request.settings.num_classes or (len(target) if target.ndim else 1)
        return with_plain_outputs(request, data, count)

    def targets(self, model: ModelUnderTest, split: Split) -> Any:
        """Gives the base task's targets, or those of the `Dataset`."""
        import torch

        if self._base:
            return self._base.targets(model, split)
        assert split.annotations is not None
        return torch.stack([target.load() for target in split.annotations])

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Gives the user's loss."""
        assert self._loss is not None
        return self._loss(outputs, targets)

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Keeps each sample's outputs and target, or if those are large, its values.

        Raises:
            InputError: A function fails, or gives neither one number nor one a sample.
        """
        outputs = outputs.detach().float()
        is_finite = outputs.isfinite().reshape(len(outputs), -1).all(1)
        scores: dict[str, NDArray[np.generic]] = {NONFINITE.name: (~is_finite).numpy()}
        if outputs.ndim <= 2:
            pairs = zip(outputs.numpy(), targets.numpy(), strict=True)
            return scores | {_PAIRS: np.fromiter(pairs, object, len(outputs))}
        for metric in self.own_metrics:
            values = self._call(metric, outputs, targets)
            scores[metric.name] = values if values.ndim else self._alone(metric, outputs, targets)
        return scores

    def summarise(self, scores: Scores) -> Figures:
        """Computes the metrics. One that is not finite has no figure."""
        values = {metric.name: self._figure(metric, scores) for metric in self.own_metrics}
        figures = {name: value if math.isfinite(value) else None for name, value in values.items()}
        return figures | {NONFINITE.name: 100 * float(scores[NONFINITE.name].astype(float).mean())}

    def headline_of(self, scores: Scores) -> float:
        """Computes the headline, which is the worst there is if it is not a number."""
        value = self._figure(self.headline, scores)
        worst = -math.inf if self.headline.higher_is_better else math.inf
        return worst if math.isnan(value) else value

    def for_record(self, scores: Scores) -> Scores:
        """Gives each figure's redraws, in place of the outputs and targets."""
        kept = {name: values for name, values in scores.items() if name != _PAIRS}
        for metric in self.own_metrics:
            kept[_REDRAWS.format(metric.name)] = self._redraws(metric, scores)
        return kept

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Measures the gap as the base task does. Outputs that are not finite are furthest."""
        measure = self._base.divergence if self._base else super().divergence
        gap = measure(outputs, reference)
        return gap if math.isfinite(gap) else float(np.finfo(np.float32).max)

    def check_trained(
        self, model: ModelUnderTest, data: Data, outputs: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        """Makes any check of the base task's."""
        if self._base:
            self._base.check_trained(model, data, outputs)

    def _call(self, metric: Metric, outputs: Tensor, targets: Tensor) -> NDArray[np.float64]:
        """Gives a metric's one number, or each sample's. It gets copies, which it may overwrite."""
        import torch

        shapes = f"outputs of {tuple(outputs.shape)} and targets of {tuple(targets.shape)}"
        try:
            with torch.no_grad(), refusing_broadcasts(len(outputs)):
                value = self.functions[metric](outputs.clone(), targets.clone())
            values = torch.as_tensor(value, dtype=torch.float64).detach().cpu().numpy()
        except Exception as error:  # the user's code may raise anything
            if not outputs.isfinite().all():  # a format's overflow is a result, and no failure
                return np.full(len(outputs), np.nan)
            raise InputError(
                f"the metric {metric.name} failed on {shapes} ({first_line(error)})"
            ) from error
        if not values.ndim:
            return values
        # As when outputs of shape [N, 1] meet targets of shape [N].
        is_broadcast = values.shape == (len(outputs),) * 2
        is_broadcast &= values.size > max(outputs.numel(), targets.numel())
        if len(values) != len(outputs) or is_broadcast:
            raise InputError(
                f"the metric {metric.name} gives the shape {values.shape} for {shapes}; it should "
                "give one number, or one for each sample"
            )
        return values.reshape(len(outputs), -1).mean(1)

    def _alone(self, metric: Metric, outputs: Tensor, targets: Tensor) -> NDArray[np.float64]:
        pairs = zip(outputs.split(1), targets.split(1), strict=True)
        return np.array([self._call(metric, *pair).item() for pair in pairs])

    def _sample_values(self, metric: Metric, scores: Scores) -> NDArray[np.float64]:
        """Gives each sample's value, or one number for them all."""
        if _PAIRS in scores:
            return self._call(metric, *_stacked(scores[_PAIRS]))
        return scores[metric.name].astype(np.float64)

    def _figure(self, metric: Metric, scores: Scores) -> float:
        return float(self._sample_values(metric, scores).mean())

    def _redraws(self, metric: Metric, scores: Scores) -> NDArray[np.float64]:
        if _REDRAWS.format(metric.name) in scores:
            return super()._redraws(metric, scores)
        count = len(scores[NONFINITE.name])
        values = self._sample_values(metric, scores)
        if not np.isfinite(values).all():
            values = np.full(count, np.nan)
        if not values.ndim:
            outputs, targets = _stacked(scores[_PAIRS])
            alone = self._values_if_a_mean(metric, outputs, targets)
            if alone is None:
                return Bootstrap.of(partial(self._redrawn, metric, outputs, targets), count).values
            values = alone
        return Bootstrap.of(lambda counts: counts @ values / count, count).values

    def _values_if_a_mean(
        self, metric: Metric, outputs: Tensor, targets: Tensor
    ) -> NDArray[np.float64] | None:
        """Gives each sample's value if the metric is their mean, which is far quicker to redraw."""
        for count in (_TRIED_ALONE, len(outputs)):
            try:
                whole = self._call(metric, outputs[:count], targets[:count])
                alone = self._alone(metric, outputs[:count], targets[:count])
            except InputError:  # it needs several samples
                return None
            if not math.isclose(whole, alone.mean(), rel_tol=1e-6):
                return None
        return alone

    def _redrawn(
        self, metric: Metric, outputs: Tensor, targets: Tensor, counts: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Computes a metric of all the samples on some redraws. It may be undefined on a few."""
        import torch

        figures = np.full(len(counts), np.nan)
        for number, drawn in enumerate(counts):
            indices = torch.repeat_interleave(torch.from_numpy(drawn).long())
            with suppress(InputError):
                figures[number] = self._call(metric, outputs[indices], targets[indices])
        return figures


def _stacked(pairs: NDArray[Any]) -> tuple[Tensor, Tensor]:
    """Puts samples' outputs and targets back into batches."""
    import torch

    # A lone sample's output has an axis more if the model ends in `squeeze()`.
    shape = min((np.shape(output) for output, _ in pairs), key=len)
    outputs = np.stack([np.reshape(output, shape) for output, _ in pairs])
    return torch.from_numpy(outputs), torch.from_numpy(np.stack([target for _, target in pairs]))


def _needs_functions() -> NoReturn:
    raise InputError("a stored run has only the names of its metrics; give metric= again")
