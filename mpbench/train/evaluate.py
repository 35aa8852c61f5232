"""Accuracy and throughput of a model on labelled samples."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpbench.train.loop import Advance, Batches, Throughput, logits_of

NO_PREDICTION = -1  # for a sample with a logit that is not finite


@dataclass(frozen=True)
class Evaluation:
    labels: list[int]
    predictions: list[int]
    top1: float
    top5: float
    top1_tied: float
    nonfinite: float
    samples_per_sec: float | None


def percent(flags: Tensor) -> float:
    return 100 * int(flags.sum()) / max(flags.numel(), 1)


def has_classes(logits: Tensor, labels: Tensor) -> bool:
    return logits.dim() == 2 and labels.dim() == 1 and not labels.is_floating_point()


def score(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each prediction, and whether the label is in the top five and among the tied best."""
    finite = logits.isfinite().all(1)
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :5]  # a tie goes to the lowest
    own = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    tied = (own & (logits == logits.amax(1, keepdim=True))).any(1)
    in_top5 = (best == labels[:, None]).any(1)
    return best[:, 0].where(finite, NO_PREDICTION), in_top5 & finite, tied & finite


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Batches,
    device: torch.device,
    advance: Advance = lambda samples: None,
    least_seconds: float = 0,
) -> Evaluation:
    """The first batch runs again until the throughput rests on `least_seconds` of work."""
    model.eval()
    throughput, scores, first = Throughput(device), [], None

    def run(images: Tensor) -> Tensor:
        with throughput.timing(len(images)):
            return logits_of(model, images)

    for images, labels in batches:
        images, labels = images.to(device), labels.cpu()
        first = images if first is None else first
        scores.append((labels, *score(run(images).cpu(), labels)))
        advance(len(labels))
    while first is not None and throughput.seconds < least_seconds:
        run(first)

    labels, predictions, in_top5, tied = map(torch.cat, zip(*scores, strict=True))
    return Evaluation(
        labels.tolist(),
        predictions.tolist(),
        top1=percent(predictions == labels),
        top5=percent(in_top5),
        top1_tied=percent(tied),
        nonfinite=percent(predictions == NO_PREDICTION),
        samples_per_sec=throughput.per_second,
    )
