"""Semantic segmentation's metrics, loss and scores.

What needs torch is imported when it is used, so that reports need none.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mpbench.tasks.base import Figures, Metric, Scores, Shown, StudyTerms, Task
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
    from mpbench.data.targets import Targets
    from mpbench.models.settings import ModelRequest
    from mpbench.models.under_test import ModelUnderTest


class Segmentation(Task):
    """A class for each pixel, scored by the mean over classes of intersection over union.

    A sample's scores are its `intersections` and `unions` by class, its count of `pixels` that are
    not void, and whether any of its outputs is `nonfinite`.
    """

    metrics = (
        Metric("miou", "mIoU", number_format=".2f", unit="%"),
        Metric("pixel_accuracy", "pixels", number_format=".2f", unit="%"),
        Metric("nonfinite", "inf/NaN", number_format=".1f", shown=Shown.IF_NOT_ZERO),
    )
    caption = "mIoU and pixel accuracy in percent, with intervals from a bootstrap over images"
    statistics_terms = BOOTSTRAP_TERMS
    scores_in_rows = True
    leading_columns = ("miou", "pixel_accuracy", "miou_diff", "nonfinite")
    trailing_columns = (*bootstrap_columns(("miou", "pixel_accuracy")), "crop_mode")
    study_terms = StudyTerms(
        headline="mIoU",
        divergence="the KL divergence of the pixels' predictions",
        soft_headline="the right class's mean probability",
    )

    def __init__(self, scored_outputs: tuple[int, ...] | None = None) -> None:
        self._scored_outputs = scored_outputs

    def load_data(self, name: str, class_map: str | None) -> Data:
        """Reads a folder of images and masks."""
        from mpbench.data.class_maps import output_classes
        from mpbench.data.mask_sets import load_mask_data

        outputs = output_classes(class_map)
        return replace(load_mask_data(name), output_classes=outputs)

    def data_of_targets(
        self,
        name: str,
        test: Examples,
        train: Examples | None = None,
        classes: Sequence[str] = (),
    ) -> Data:
        """Reads each target as a mask of class numbers, in which 255 and negatives are void."""
        from mpbench.data.given_masks import data_with_masks

        return data_with_masks(name, test, train, classes)

    def fit(self, request: ModelRequest, data: Data) -> ModelUnderTest:
        """Matches the data's classes to the outputs of the model and its weights."""
        from mpbench.tasks.segmentation.segmenter import fit_segmenter

        return fit_segmenter(request, data)

    def for_model(self, model: ModelUnderTest) -> Task:
        """Leaves the model's outputs that are no class of the data out of the mean."""
        from mpbench.tasks.segmentation.segmenter import Segmenter

        assert isinstance(model, Segmenter)
        return Segmentation(model.scored_outputs)

    def targets(self, model: ModelUnderTest, split: Split) -> Targets:
        """Gives the masks, with the model's output for each pixel's class."""
        import torch

        from mpbench.data.masks import MaskTargets
        from mpbench.tasks.segmentation.segmenter import Segmenter

        assert isinstance(model, Segmenter)
        if split.annotations is None:  # images that are only calibrated on
            return torch.empty(len(split), 0)
        return MaskTargets(split.annotations.tolist(), model.class_outputs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Gives the pixels' mean cross-entropy."""
        from mpbench.tasks.segmentation.logits import loss

        return loss(outputs, targets)

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Scores a batch. A pixel with a logit that is not finite counts as wrong."""
        from mpbench.tasks.segmentation.logits import score_logits

        return score_logits(outputs, targets, self._scored_outputs)

    def summarise(self, scores: Scores) -> Figures:
        """Computes the metrics in percent. They are 0 if every pixel is void."""
        once_each = np.ones((1, len(scores["pixels"])))
        return {
            "miou": float(np.nan_to_num(_mean_iou(scores, once_each)[0])),
            "pixel_accuracy": float(np.nan_to_num(_pixel_accuracy(scores, once_each)[0])),
            "nonfinite": 100 * float(scores["nonfinite"].astype(float).mean()),
        }

    def soft_headline(self, outputs: Tensor, targets: Tensor) -> float:
        """Gives the mean probability of the right class, in percent. Rare classes count as much."""
        from mpbench.tasks.segmentation.logits import right_probability

        return 100 * right_probability(outputs, targets)

    def compare(self, scores: Scores, baseline: Scores | None) -> Figures:
        """Gives each metric's interval and its paired test, by a bootstrap over images."""
        baselines = None if baseline is None or baseline is scores else _bootstraps(baseline)
        return bootstrap_figures(_bootstraps(scores), baselines, len(scores["pixels"]))

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Gives the pixels' mean Kullback-Leibler divergence from the reference, in nats."""
        from mpbench.tasks.segmentation.logits import divergence

        return divergence(outputs, reference)

    def check_trained(
        self, model: ModelUnderTest, data: Data, outputs: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        """Refuses weights that are no better than chance."""
        from mpbench.tasks.segmentation.chance import check_better_than_chance

        check_better_than_chance(model, outputs)


def _bootstraps(scores: Scores) -> dict[str, Bootstrap]:
    images = len(scores["pixels"])
    return {
        "miou": Bootstrap.of(partial(_mean_iou, scores), images),
        "pixel_accuracy": Bootstrap.of(partial(_pixel_accuracy, scores), images),
    }


def _mean_iou(scores: Scores, draws: NDArray[np.float64]) -> NDArray[np.float64]:
    """Gives the mIoU of each draw of images, over the classes that are labelled or predicted."""
    intersections = draws @ scores["intersections"].astype(np.float64)
    unions = draws @ scores["unions"].astype(np.float64)
    return _percent((intersections / unions.clip(min=1)).sum(1), (unions > 0).sum(1))


def _pixel_accuracy(scores: Scores, draws: NDArray[np.float64]) -> NDArray[np.float64]:
    right = scores["intersections"].astype(np.float64).sum(1)
    return _percent(draws @ right, draws @ scores["pixels"].astype(np.float64))


def _percent(parts: NDArray[np.float64], wholes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Divides, and gives NaN where the whole is zero."""
    return 100 * parts / np.where(wholes > 0, wholes, np.nan)
