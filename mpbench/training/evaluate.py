"""Scores a model on labelled samples, and times it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpbench.data.workers import ahead_of
from mpbench.errors import InputError
from mpbench.models.outputs import main_output
from mpbench.ops.float32 import full_precision_for_models
from mpbench.tasks.base import Scores, joined_scores
from mpbench.training.loop import Advance, Batches, split_batch
from mpbench.training.timing import Timer


@dataclass(frozen=True)
class Evaluation:
    """Each sample's scores, in their order."""

    scores: Scores
    batch_size: int  # of the largest batch


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Batches,
    device: torch.device,
    score: Callable[[Tensor, Tensor], Scores],
    advance: Advance = lambda samples: None,
    timer: Timer | None = None,
) -> Evaluation:
    """Runs a model in evaluation mode on every batch.

    Args:
        model: The model, which is on `device`.
        batches: Pairs of inputs and targets.
        device: Where the inputs are sent.
        score: A task's function from a batch's outputs and targets to its samples' scores.
        advance: Called after each batch with its number of samples, to show progress.
        timer: Times the batches, and may repeat the largest.

    Raises:
        InputError: No sample was scored.
    """
    model.eval()
    timer = timer or Timer(device)
    largest = None
    by_batch: list[Scores] = []
    for inputs, targets in map(split_batch, ahead_of(device, timer.between_turns(batches))):
        images = inputs.to(device)
        if largest is None or len(images) > len(largest[0]):
            largest = images, targets
        with full_precision_for_models(device), timer.timing(images):
            outputs = main_output(model, images)
        by_batch.append(score(outputs.cpu(), targets))
        del outputs  # which may be large, and the baseline needs room for its own
        with full_precision_for_models(device):
            timer.offer_turn(images, targets)
        advance(len(targets))
    if largest is None or not any(map(_has_samples, by_batch)):
        raise InputError("the test loader gave no labelled samples")
    with full_precision_for_models(device):
        timer.finish(lambda images, _targets: main_output(model, images), *largest)
    return Evaluation(joined_scores(by_batch), len(largest[0]))


def _has_samples(scores: Scores) -> bool:
    return any(len(values) > 0 for values in scores.values())
