"""Detection's metrics and scores.

What needs torch or pycocotools is imported when it is used, so that reports need neither.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mpbench.errors import InputError
from mpbench.tasks.base import Figures, Metric, Scores, Shown, StudyTerms, Task
from mpbench.tasks.detection.precision import AveragePrecision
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


class Detection(Task):
    """A box and a class for each object, scored by COCO's mean average precision of boxes."""

    metrics = (
        Metric("map", "mAP", number_format=".2f", unit="%"),
        Metric("map50", "mAP50", number_format=".2f", unit="%"),
        Metric("nonfinite", "inf/NaN", number_format=".1f", shown=Shown.IF_NOT_ZERO),
    )
    caption = (
        "COCO's mAP of boxes in percent, over overlaps of 0.5 to 0.95 and at 0.5, with intervals "
        "from a bootstrap over images"
    )
    statistics_terms = BOOTSTRAP_TERMS
    trains = False
    scores_in_rows = True
    leading_columns = ("map", "map50", "map_diff", "nonfinite")
    trailing_columns = (*bootstrap_columns(("map", "map50")), "crop_mode")
    study_terms = StudyTerms(
        headline="mAP", divergence="the mismatch of the detections", soft_headline="mAP"
    )

    def load_data(self, name: str, class_map: str | None) -> Data:
        """Reads COCO's JSON, and finds its images."""
        from mpbench.data.box_sets import load_box_data
        from mpbench.data.class_maps import output_classes

        outputs = output_classes(class_map)
        return replace(load_box_data(name), output_classes=outputs)

    def data_of_targets(
        self,
        name: str,
        test: Examples,
        train: Examples | None = None,
        classes: Sequence[str] = (),
    ) -> Data:
        """Reads each target as a dict of `boxes` and `labels`, or as COCO's annotations."""
        from mpbench.data.given_boxes import data_with_boxes

        return data_with_boxes(name, test, train, classes)

    def fit(self, request: ModelRequest, data: Data) -> ModelUnderTest:
        """Matches the data's categories to the labels of the model and its weights."""
        from mpbench.tasks.detection.detector import fit_detector
        from mpbench.tasks.detection.matching import check_installed

        check_installed()
        return fit_detector(request, data)

    def targets(self, model: ModelUnderTest, split: Split) -> Targets:
        """Gives the objects, as the model should find them."""
        import torch

        from mpbench.data.boxes import BoxTargets
        from mpbench.tasks.detection.detector import Detector

        assert isinstance(model, Detector)
        if split.annotations is None:  # images that are only calibrated on
            return torch.empty(len(split), 0)
        _, height, width = model.preprocessing.input_size
        resized = None if model.preprocessing.keeps_shapes else (height, width)
        return BoxTargets(split.annotations.tolist(), model.class_outputs, resized)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Raises InputError, since detectors are only evaluated."""
        raise InputError("detectors are evaluated, and not trained")

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Matches each image's detections to its objects."""
        from mpbench.tasks.detection.matching import score_detections

        return score_detections(outputs, targets)

    def summarise(self, scores: Scores) -> Figures:
        """Computes the metrics in percent. They are 0 if the images have no object."""
        once_each = np.ones((1, len(scores["nonfinite"])))
        by_threshold = np.nan_to_num(AveragePrecision(scores).of_draws(once_each)[0])
        return {
            "map": float(by_threshold.mean()),
            "map50": float(by_threshold[0]),
            "nonfinite": 100 * float(scores["nonfinite"].astype(float).mean()),
        }

    def compare(self, scores: Scores, baseline: Scores | None) -> Figures:
        """Gives each metric's interval and its paired test, by a bootstrap over images."""
        baselines = None if baseline is None or baseline is scores else _bootstraps(baseline)
        return bootstrap_figures(_bootstraps(scores), baselines, len(scores["nonfinite"]))

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Measures how unlike float32's the detections are, whatever their order."""
        from mpbench.transforms.detections import detection_gap

        return detection_gap(outputs, reference)

    def check_trained(
        self, model: ModelUnderTest, data: Data, outputs: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        """Refuses weights that find no objects, or that name them by other numbers."""
        from mpbench.tasks.detection.chance import check_finds_objects

        check_finds_objects(model.label, outputs)


def _bootstraps(scores: Scores) -> dict[str, Bootstrap]:
    precision = AveragePrecision(scores)
    by_threshold = Bootstrap.of(precision.of_draws, len(scores["nonfinite"])).values
    return {"map": Bootstrap(by_threshold.mean(1)), "map50": Bootstrap(by_threshold[:, 0])}
