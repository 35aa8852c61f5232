"""Image classification's metrics, loss and scores.

What needs torch is imported when it is used, so that reports need none.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mpbench.errors import InputError
from mpbench.tasks.base import Figures, Metric, Scores, Shown, StudyTerms, Task
from mpbench.tasks.statistics import StatisticsTerms, mcnemar_p, wilson_interval

if TYPE_CHECKING:
    from torch import Tensor

    from mpbench.data.dataset import Data, Split
    from mpbench.data.given_targets import Examples
    from mpbench.models.settings import ModelRequest
    from mpbench.models.under_test import ModelUnderTest

NO_PREDICTION = -1  # for a sample with a logit that is not finite


class Classification(Task):
    """One label an image, scored by top-1 accuracy.

    A sample's scores are its `label`, its `prediction`, and whether the label is `in_top5` and
    `among_best`, which allows for ties.
    """

    metrics = (
        Metric("top1", "top-1", number_format=".2f", unit="%"),
        Metric("top1_tied", "tied", number_format=".2f", shown=Shown.IF_OUTPUTS_TIE),
        Metric("top5", "top-5", number_format=".1f"),
        Metric("agreement", "agree", number_format=".1f"),
        Metric("nonfinite", "inf/NaN", number_format=".1f", shown=Shown.IF_NOT_ZERO),
    )
    caption = "accuracy in percent"
    statistics_terms = StatisticsTerms(
        intervals="95% Wilson intervals", paired_test="an exact McNemar test"
    )
    leading_columns = ("top1", "top5", "top1_diff", "agreement", "nonfinite")
    trailing_columns = ("top1_low", "top1_high", "p_value", "top1_tied")
    study_terms = StudyTerms(
        headline="top-1",
        divergence="the KL divergence of the predictions",
        soft_headline="the right class's mean probability",
    )

    def load_data(self, name: str, class_map: str | None) -> Data:
        """Reads labelled images. It refuses boxes and masks, whose folders are no classes."""
        from mpbench.data.coco_layouts import has_boxes
        from mpbench.data.mask_layouts import images_with_masks

        folder = Path(name).expanduser()
        if has_boxes(folder):
            raise InputError(f"{name} has boxes, not a class for each image; give --task detection")
        if folder.is_dir() and images_with_masks(folder):
            raise InputError(
                f"{name} has a mask for each image, and no labels to classify by; give --task "
                "segmentation, with a model for that"
            )
        return super().load_data(name, class_map)

    def data_of_targets(
        self,
        name: str,
        test: Examples,
        train: Examples | None = None,
        classes: Sequence[str] = (),
    ) -> Data:
        """Reads each target as the number of the model's output for the sample's class."""
        from mpbench.tasks.classification.given import labelled_data

        return labelled_data(name, test, train, classes)

    def fit(self, request: ModelRequest, data: Data) -> ModelUnderTest:
        """Matches the data's classes to the outputs of the model and its weights."""
        from mpbench.tasks.classification.fitting import fit_classifier

        return fit_classifier(request, data)

    def targets(self, model: ModelUnderTest, split: Split) -> Tensor:
        """Gives the index of the model's output for each sample's class."""
        from mpbench.tasks.classification.classifier import Classifier

        assert isinstance(model, Classifier)
        return model.outputs_of(split)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Gives the cross-entropy."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, targets)

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Scores a batch. A sample with a logit that is not finite counts as wrong."""
        from mpbench.tasks.classification.logits import score_logits

        return score_logits(outputs, targets)

    def summarise(self, scores: Scores) -> Figures:
        """Computes the accuracies, in percent."""
        return {
            "top1": _percent(_is_right(scores)),
            "top5": _percent(scores["in_top5"]),
            "top1_tied": _percent(scores["among_best"]),
            "nonfinite": _percent(scores["prediction"] == NO_PREDICTION),
        }

    def soft_headline(self, outputs: Tensor, targets: Tensor) -> float:
        """Gives the mean probability of the right class, in percent."""
        probabilities = outputs.double().softmax(1).nan_to_num(0)
        return 100 * float(probabilities.gather(1, targets[:, None]).mean())

    def compare(self, scores: Scores, baseline: Scores | None) -> Figures:
        """Gives top-1's Wilson interval, and the agreement and McNemar's test with the baseline."""
        is_right = _is_right(scores)
        low, high = wilson_interval(int(is_right.sum()), len(is_right))
        figures = {"top1_low": low, "top1_high": high}
        if baseline is None:
            return figures
        figures["agreement"] = _percent(scores["prediction"] == baseline["prediction"])
        if baseline is not scores:
            was_right = _is_right(baseline)
            gained, lost = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
            figures["p_value"] = mcnemar_p(gained, lost)
        return figures

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Gives the mean Kullback-Leibler divergence from the reference's predictions, in nats."""
        from mpbench.tasks.classification.logits import divergence

        return divergence(outputs, reference)

    def check_trained(
        self, model: ModelUnderTest, data: Data, outputs: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        """Refuses weights that are no better than chance."""
        from mpbench.tasks.classification.chance import check_better_than_chance

        check_better_than_chance(model, data, outputs)


def _is_right(scores: Scores) -> NDArray[np.bool_]:
    return scores["prediction"] == scores["label"]


def _percent(flags: NDArray[np.generic]) -> float:
    return 100 * int(np.count_nonzero(flags)) / len(flags)
