"""Compares a segmentation model's logits with masks, at the masks' own resolution."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate

from mpbench.data.masks import VOID
from mpbench.tasks.base import Scores
from mpbench.tasks.classification.logits import divergence as classifiers_divergence


def loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Gives the mean cross-entropy of the pixels that are not void, or 0 if all are."""
    total = cross_entropy(_for_masks(logits, masks), masks, ignore_index=VOID, reduction="sum")
    return total / (masks != VOID).sum().clamp(min=1)


def score_logits(logits: Tensor, masks: Tensor, scored_outputs: tuple[int, ...] | None) -> Scores:
    """Counts each image's pixels by class. One with a logit that is not finite predicts nothing.

    A pixel that is given to an output outside `scored_outputs` is wrong, but makes no class of it.
    """
    intersections, unions, pixels = [], [], []
    for labelled_logits, labels in _labelled_pixels(logits, masks):
        count = len(labelled_logits)
        is_finite = labelled_logits.isfinite().all(0)
        predictions = labelled_logits.max(0).indices
        right = labels[is_finite & (predictions == labels)].bincount(minlength=count)
        predicted = predictions[is_finite].bincount(minlength=count)
        if scored_outputs is not None:
            predicted *= torch.isin(torch.arange(count), torch.tensor(scored_outputs))
        intersections.append(right)
        unions.append(labels.bincount(minlength=count) + predicted - right)
        pixels.append(len(labels))
    return {
        "intersections": torch.stack(intersections).int().numpy(),
        "unions": torch.stack(unions).int().numpy(),
        "pixels": torch.tensor(pixels).int().numpy(),
        "nonfinite": logits.isfinite().flatten(1).all(1).logical_not().numpy(),
    }


def right_probability(logits: Tensor, masks: Tensor) -> float:
    """Gives the right class's probability, averaged by class within an image, and then by image."""
    total = 0.0
    for labelled_logits, labels in _labelled_pixels(logits, masks):
        if len(labels):
            right = labelled_logits.softmax(0).nan_to_num(0).gather(0, labels[None])[0]
            counts = labels.bincount()
            total += float((labels.bincount(right.double()) / counts)[counts > 0].mean())
    return total / len(masks)


def divergence(logits: Tensor, reference: Tensor) -> float:
    """Gives the pixels' mean Kullback-Leibler divergence from the reference, in nats."""
    by_image = (
        classifiers_divergence(image.flatten(1).T, expected.flatten(1).T)
        for image, expected in zip(_by_class(logits), _by_class(reference), strict=True)
    )
    return sum(by_image) / len(reference)


def _labelled_pixels(logits: Tensor, masks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each image's logits as [class, pixel] and its labels, without the void pixels.

    One image is enlarged at a time, since a mask may be far larger than the logits.
    """
    for image_logits, mask in zip(logits.split(1), masks.split(1), strict=True):
        is_labelled = mask.flatten() != VOID
        by_pixel = _for_masks(image_logits, mask)[0].flatten(1)
        yield by_pixel[:, is_labelled], mask.flatten()[is_labelled]


def _for_masks(logits: Tensor, masks: Tensor) -> Tensor:
    """Gives a logit for each class at each pixel of the masks."""
    logits = _by_class(logits).float()
    if logits.shape[2:] == masks.shape[1:]:
        return logits
    return interpolate(logits, masks.shape[1:], mode="bilinear")


def _by_class(logits: Tensor) -> Tensor:
    """Turns the one logit of a model for two classes into a logit for each."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
