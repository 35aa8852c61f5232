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
from mpbench.training.loop import Advance, Batches, Throughput, split_batch


@dataclass(frozen=True)
class Evaluation:
    """Each sample's scores, in their order, and the model's speed."""

    scores: Scores
    samples_per_sec: float | None
    batch_size: int  # of the largest batch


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
        least_seconds: The largest batch is repeated until this much time has been measured.

    Raises:
        InputError: No sample was scored.
    """
    model.eval()
    throughput = Throughput(device)

    def run(images: Tensor) -> Tensor:
        with full_precision_for_models(device), throughput.timing(len(images)):
            return main_output(model, images)

    largest = None
    by_batch: list[Scores] = []
    for inputs, targets in map(split_batch, ahead_of(device, batches)):
        images = inputs.to(device)
        if largest is None or len(images) > len(largest):
            largest = images
        by_batch.append(score(run(images).cpu(), targets))
        advance(len(targets))
    if largest is None or not any(map(_has_samples, by_batch)):
        raise InputError("the test loader gave no labelled samples")
    while throughput.seconds < least_seconds:
        run(largest)
    return Evaluation(joined_scores(by_batch), throughput.per_second, len(largest))


def _has_samples(scores: Scores) -> bool:
    return any(len(values) > 0 for values in scores.values())
