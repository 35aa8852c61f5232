"""Stops a segmentation model whose weights only guess, which means that something was misread."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from mpbench.errors import InputError
from mpbench.models.under_test import ModelUnderTest
from mpbench.tasks.base import Scores, joined_scores
from mpbench.tasks.segmentation.logits import score_logits

# Limits on Cohen's kappa, which is 0 for guesses that ignore the image, and 1 for perfect masks.
_CLEARLY_BETTER = 0.2
_LEAST_KAPPA = 0.02
_FEWEST_IMAGES = 4
_ENOUGH_IMAGES = 32


def check_better_than_chance(
    model: ModelUnderTest, outputs: Iterable[tuple[Tensor, Tensor]]
) -> None:
    """Reads logits and masks until it is clear that the model does not guess: usually one batch.

    Raises:
        InputError: It is no better than chance, on enough images to tell.
    """
    by_batch: list[Scores] = []
    true_counts = 0
    images = 0
    for logits, masks in outputs:
        by_batch.append(score_logits(logits, masks, scored_outputs=None))
        class_count = by_batch[0]["unions"].shape[1]
        true_counts += masks[masks >= 0].bincount(minlength=class_count).numpy()
        images += len(masks)
        scores = joined_scores(by_batch)
        right = scores["intersections"].sum(0, dtype=np.int64)
        predicted = scores["unions"].sum(0, dtype=np.int64) - true_counts + right
        pixels = max(int(np.sum(true_counts)), 1)
        accuracy = right.sum() / pixels
        chance = float((true_counts / pixels * predicted / pixels).sum())
        if accuracy - chance > _CLEARLY_BETTER * (1 - chance):
            return
        if images >= _ENOUGH_IMAGES:
            break
    can_tell = images >= _FEWEST_IMAGES and np.count_nonzero(true_counts) > 1
    if can_tell and accuracy - chance < _LEAST_KAPPA * (1 - chance):
        raise InputError(
            f"in float32, {model.label} gets {100 * accuracy:.0f}% of the pixels of {images} "
            f"images right, which is no better than chance; {_likely_causes(model)}. "
            "--allow-chance runs it anyway"
        )


def _likely_causes(model: ModelUnderTest) -> str:
    if model.needs_training:
        return "its training learnt nothing: check the masks, or change --epochs or --lr"
    return (
        "the classes may be in another order (--class-map), the model may give probabilities in "
        "place of logits, or the weights may need other preprocessing (--input-size, --mean, --std)"
    )
