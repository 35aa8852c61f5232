"""Trains a classifier with SGD."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from mpbench.optim.scaling import LossScaler
from mpbench.train.loop import Advance, Samples, Throughput, logits_of

MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4
_WARM_UP_SHARE = 0.15
_PATIENCE = 30  # skipped steps in a row, enough for the loss scale to fall from 2^10 to 2^-20


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    lr: float
    seed: int  # of the data order

    def rate(self, progress: float) -> float:
        """A linear warm-up, then a cosine down to zero."""
        if progress < _WARM_UP_SHARE:
            return self.lr * progress / _WARM_UP_SHARE
        return (
            self.lr
            * (1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE)))
            / 2
        )


@dataclass(frozen=True)
class Training:
    divergence: str  # empty if there was none
    samples_per_sec: float | None
    skipped_steps: int
    loss_scale: float


def fit(
    model: nn.Module,
    samples: Samples,
    schedule: Schedule,
    scaler: LossScaler,
    device: torch.device,
    advance: Advance,
) -> Training:
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), 0, MOMENTUM, weight_decay=WEIGHT_DECAY)
    # Its own generator, so that stochastic rounding's draws do not shift the order.
    shuffler = torch.Generator().manual_seed(schedule.seed)
    batches = (
        indices
        for _ in range(schedule.epochs)
        for indices in torch.randperm(len(samples), generator=shuffler).split(schedule.batch_size)
    )
    steps = schedule.epochs * math.ceil(len(samples) / schedule.batch_size)
    throughput, in_a_row, divergence = Throughput(device), 0, ""
    for step, indices in enumerate(batches):
        if len(indices) == 1 < schedule.batch_size:  # batch normalisation refuses a lone sample
            advance(1)
            continue
        images, labels = (tensor.to(device) for tensor in samples.batch(indices))
        optimizer.param_groups[0]["lr"] = schedule.rate((step + 0.5) / steps)
        statistics = [buffer.clone() for buffer in model.buffers()]
        with throughput.timing(len(indices)):
            loss = nn.functional.cross_entropy(logits_of(model, images), labels)
            in_a_row = 0 if scaler.step(loss, optimizer) else in_a_row + 1
        advance(len(indices))
        if in_a_row:  # a skipped step must not leave NaN in the running statistics
            for buffer, saved in zip(model.buffers(), statistics, strict=True):
                buffer.copy_(saved)
        if in_a_row == min(_PATIENCE, steps):
            what = "gradients were" if loss.isfinite() else "loss was"
            divergence = f"the {what} not finite for {in_a_row} steps, up to step {step + 1}"
            break
    return Training(divergence, throughput.per_second, scaler.skipped, scaler.scale)
