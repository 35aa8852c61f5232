"""Accuracy and throughput of a model on labelled samples."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpbench.train.loop import Advance, Samples, Throughput, logits_of

NO_PREDICTION = -1  # for a sample with a logit that is not finite
_LEAST_TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Evaluation:
    labels: list[int]
    predictions: list[int]
    top1: float
    top5: float
    nonfinite: float
    samples_per_sec: float | None


def score(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each prediction, and whether the label is in the top five. Ties go to lower classes."""
    finite = logits.isfinite().all(1)
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
    return best[:, 0].where(finite, NO_PREDICTION), (best == labels[:, None]).any(1) & finite


@torch.no_grad()
def evaluate(
    model: nn.Module, samples: Samples, batch_size: int, device: torch.device, advance: Advance
) -> Evaluation:
    model.eval()
    throughput = Throughput(device)

    def run(indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images, labels = samples.batch(indices)
        images = images.to(device)
        with throughput.timing(len(images)):
            logits = logits_of(model, images)
        return labels, *score(logits.cpu(), labels)

    batches, scores = torch.arange(len(samples)).split(batch_size), []
    for indices in batches:
        scores.append(run(indices))
        advance(len(indices))
    while throughput.seconds < _LEAST_TIMED_SECONDS:
        run(batches[0])

    def percent(hits: Tensor) -> float:
        return 100 * int(hits.sum()) / len(hits)

    labels, predictions, in_top5 = map(torch.cat, zip(*scores, strict=True))
    return Evaluation(
        labels.tolist(),
        predictions.tolist(),
        top1=percent(predictions == labels),
        top5=percent(in_top5),
        nonfinite=percent(predictions == NO_PREDICTION),
        samples_per_sec=throughput.per_second,
    )
