"""Scores a model on labelled samples, and times it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from mpbench.data.workers import ahead_of
from mpbench.errors import InputError
from mpbench.models.outputs import main_output
from mpbench.ops.float32 import full_precision_for_models
from mpbench.tasks.base import Scores
from mpbench.training.loop import Advance, Batches, Throughput, split_batch


@dataclass(frozen=True)
class Evaluation:
    """Each sample's scores, in their order, and the model's speed."""

    scores: Scores
    samples_per_sec: float | None


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Batches,
    device: torch.device,
    score: Callable[[Tensor, Tensor], Scores],
    advance: Advance = lambda samples: None,
    least_seconds: float = 0,
) -> Evaluation:
    """Runs a model in evaluation mode on every batch.

    Args:
        model: The model, which is on `device`.
        batches: Pairs of inputs and targets.
        device: Where the inputs are sent.
        score: A task's function from a batch's outputs and targets to its samples' scores.
        advance: Called after each batch with its number of samples, to show progress.
        least_seconds: The first batch is repeated until this much time has been measured.

    Raises:
        InputError: No sample was scored.
    """
    model.eval()
    throughput = Throughput(device)

    def run(images: Tensor) -> Tensor:
        with full_precision_for_models(device), throughput.timing(len(images)):
            return main_output(model, images)

    first_images = None
    by_batch: list[Scores] = []
    for inputs, targets in map(split_batch, ahead_of(device, batches)):
        images = inputs.to(device)
        if first_images is None:
            first_images = images
        by_batch.append(score(run(images).cpu(), targets))
        advance(len(targets))
    if first_images is None or not any(map(_has_samples, by_batch)):
        raise InputError("the test loader gave no labelled samples")
    while throughput.seconds < least_seconds:
        run(first_images)
    scores = {name: np.concatenate([part[name] for part in by_batch]) for name in by_batch[0]}
    return Evaluation(scores, throughput.per_second)


def _has_samples(scores: Scores) -> bool:
    return any(len(values) > 0 for values in scores.values())
