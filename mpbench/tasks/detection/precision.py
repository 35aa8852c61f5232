"""COCO's average precision, for many redraws of the images at once.

With each image drawn once, it is the figure of pycocotools' `accumulate`, which would take hours
for a bootstrap's thousand redraws. The scores are those that `matching.py` describes.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mpbench.tasks.base import Scores

THRESHOLDS = 10  # of overlap: 0.50, 0.55 and so on to 0.95
_RECALLS = np.linspace(0, 1, 101)  # at which the precision is read

Counts = NDArray[np.int32]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class _Ranking:
    """One class's detections from the most confident down, and its objects."""

    images: Indices  # of each detection
    hits: NDArray[np.uint16]
    ignored: NDArray[np.uint16]
    object_images: Indices

    def average_precisions(self, draws: Counts) -> NDArray[np.float64]:
        """From [redraw, image] to [redraw, threshold]. A redraw with no object gives NaN."""
        objects = draws[:, self.object_images].sum(1, keepdims=True)
        weights = draws.take(self.images, axis=1)
        detected = weights.cumsum(1, dtype=np.int32)
        by_threshold = []
        for threshold in range(THRESHOLDS):
            # Precision peaks at hits, so the other ranks need no work.
            hits = np.flatnonzero(self.hits >> threshold & 1)
            ignored = np.flatnonzero(self.ignored >> threshold & 1)
            skipped = np.pad(weights[:, ignored].cumsum(1), ((0, 0), (1, 0)))
            counted = detected[:, hits] - skipped[:, ignored.searchsorted(hits)]
            true_positives = weights[:, hits].cumsum(1)
            by_threshold.append(
                _area(true_positives / counted.clip(min=1), true_positives / objects.clip(min=1))
            )
        return np.where(objects > 0, np.stack(by_threshold, 1), np.nan)


def _area(precisions: NDArray[np.float64], recalls: NDArray[np.float64]) -> NDArray[np.float64]:
    """Averages, over `_RECALLS`, the best precision at that recall or a higher one."""
    best = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    newly_reached = np.diff(_RECALLS.searchsorted(recalls, side="right"), axis=1, prepend=0)
    return (best * newly_reached).sum(1) / len(_RECALLS)


class AveragePrecision:
    """The rankings of each class that has an object."""

    def __init__(self, scores: Scores) -> None:
        images, columns = np.nonzero(scores["labels"])
        order = np.argsort(-scores["confidences"][images, columns].astype(float), kind="stable")
        images, columns = images[order], columns[order]
        labels = scores["labels"][images, columns]
        hits, ignored = (
            scores[name][images, columns].astype(np.uint16) for name in ("hits", "ignored")
        )
        self._rankings = []
        for label in np.setdiff1d(scores["objects"], [0]):
            chosen = labels == label
            object_images, _ = np.nonzero(scores["objects"] == label)
            ranking = _Ranking(images[chosen], hits[chosen], ignored[chosen], object_images)
            self._rankings.append(ranking)

    def of_draws(self, draws: NDArray[np.float64]) -> NDArray[np.float64]:
        """Gives the mean over classes in percent, as [redraw, threshold], or NaN with no object.

        Args:
            draws: How often each image was drawn, as [redraw, image].
        """
        total = np.zeros((len(draws), THRESHOLDS))
        classes = np.zeros((len(draws), THRESHOLDS))
        counts = draws.astype(np.int32)
        for ranking in self._rankings:
            precisions = ranking.average_precisions(counts)
            total += np.nan_to_num(precisions)
            classes += ~np.isnan(precisions)
        return 100 * total / np.where(classes > 0, classes, np.nan)
