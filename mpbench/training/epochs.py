"""Trains a model for one epoch at a time, and keeps the figures of each.

A step trains on one batch. It is skipped if its loss or gradients are not finite, and a training
has diverged once too many in a row are.
"""

import math
from collections.abc import Callable, Sized
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mpbench.conversion.convert import precisions_in
from mpbench.data.batches import Shuffled
from mpbench.data.workers import ahead_of
from mpbench.errors import InputError
from mpbench.formats.settings import ROLES
from mpbench.models.outputs import main_output
from mpbench.optim.scaling import LossScaler
from mpbench.tasks.classification.logits import class_numbers, predictions_of
from mpbench.training.loop import Advance, Batches, split_batch
from mpbench.training.tensorboard import Board
from mpbench.training.timing import Timer

_MOST_SKIPS_IN_A_ROW = 30  # enough for the loss scale to fall from 2^10 to 2^-20


@dataclass(frozen=True)
class EpochFigures:
    """The results of one epoch. A `History` holds them as a dictionary with the same names."""

    epoch: int  # from 1
    steps: int
    loss: float | None  # the mean over the batches whose loss was finite
    train_accuracy: float | None
    loss_scale: float
    skipped_steps: int
    test_accuracy: float | None = None


class History(list[dict[str, Any]]):
    """The figures of a training, as a list with a dictionary for each epoch.

    The keys are epoch, steps, loss, train_accuracy, test_accuracy, loss_scale and skipped_steps.
    Accuracy is in percent, and None unless the targets are class numbers. Steps, skipped ones too,
    count from the start of the run.

    Attributes:
        divergence: Why the run stopped early, or empty if it did not.
        samples_per_sec: The throughput of its steps, or None if it took none.
    """

    divergence = ""
    samples_per_sec: float | None = None


@dataclass
class _Tally:
    """Adds up the losses and the right answers of an epoch's batches."""

    samples: int = 0
    last_loss: float = math.nan
    finite_losses: list[float] = field(default_factory=list)
    correct: int = 0
    labelled: int = 0
    has_class_numbers: bool = True

    def add(self, loss: float, logits: Tensor, targets: Tensor) -> None:
        self.samples += len(targets)
        self.last_loss = loss
        if math.isfinite(loss):
            self.finite_losses.append(loss)
        classes = class_numbers(logits, targets)
        if classes is None:
            self.has_class_numbers = False
            return
        is_labelled = classes >= 0
        is_correct = predictions_of(logits).cpu() == classes
        self.correct += int(is_correct[is_labelled].sum())
        self.labelled += int(is_labelled.sum())

    @property
    def mean_loss(self) -> float | None:
        if not self.finite_losses:
            return None
        return sum(self.finite_losses) / len(self.finite_losses)

    @property
    def accuracy(self) -> float | None:
        if not (self.has_class_numbers and self.labelled):
            return None
        return 100 * self.correct / self.labelled


@dataclass
class TrainingLoop:
    """A model in training, with its optimizer and loss scaler, and its progress so far."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: LossScaler
    loss: Callable[[Tensor, Tensor], Tensor]
    device: torch.device
    lr_factor: Callable[[float], float] | None
    timer: Timer
    history: History = field(default_factory=History)
    steps: int = 0
    skipped_in_a_row: int = 0

    def state_dict(self) -> dict[str, Any]:
        """Gives the loop's part of a checkpoint."""
        return {
            "arithmetic": self.arithmetic,
            "history": (list(self.history), self.history.divergence),
            "timed": self.timer.state_dict(),
            "steps": (self.steps, self.skipped_in_a_row),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the history, the timings and the counts of steps."""
        self.history[:], self.history.divergence = state["history"]
        self.timer.load_state_dict(state["timed"])
        self.steps, self.skipped_in_a_row = state["steps"]

    @property
    def arithmetic(self) -> list[str]:
        """A string for each distinct set of specs and formats among the model's layers."""
        distinct = set()
        for precision in precisions_in(self.model):
            formats = [precision.format(role) for role in ROLES]
            distinct.add((precision.forward, precision.backward, *formats))
        return sorted(" ".join(map(str, parts)) for parts in distinct)

    def train_epoch(
        self, batches: Batches, advance: Advance, board: Board | None, is_last: bool
    ) -> EpochFigures:
        """Takes a step on each batch, and notes in the history if the run has diverged.

        Raises:
            InputError: There were no samples.
        """
        epochs_done = len(self.history)
        _tell_epoch(batches, epochs_done)
        self.model.train()
        tally = _Tally()
        # A user's loader may draw from the generator that the model draws from, so it must wait.
        in_turn = batches
        if isinstance(batches, Shuffled):
            in_turn = ahead_of(self.device, self.timer.between_turns(batches))
        for i, batch in enumerate(in_turn):
            images, targets = split_batch(batch)
            images, device_targets = images.to(self.device), targets.to(self.device)
            self._set_learning_rate(batches, i)
            with board.histograms(self.model, self.steps) if board and i == 0 else nullcontext():
                loss, logits = self._step(images, device_targets)
            if board:
                board.writer.add_scalar("loss", loss, self.steps - 1)
                board.writer.add_scalar("loss_scale", self.scaler.scale, self.steps - 1)
            tally.add(loss, logits, targets)
            self.timer.offer_turn(images, device_targets)
            advance(len(targets))
            if self.skipped_in_a_row == _MOST_SKIPS_IN_A_ROW:
                break
        if not tally.samples:
            raise InputError("the training loader gave no samples")
        self._note_divergence(tally, is_last)
        return EpochFigures(
            epoch=epochs_done + 1,
            steps=self.steps,
            loss=tally.mean_loss,
            train_accuracy=tally.accuracy,
            loss_scale=self.scaler.scale,
            skipped_steps=self.scaler.skipped,
        )

    def _set_learning_rate(self, batches: Batches, index: int) -> None:
        """Scales the initial rate by any `lr_factor`, taken at the middle of batch `index`."""
        if not self.lr_factor:
            return
        assert isinstance(batches, Sized)
        factor = self.lr_factor(len(self.history) + (index + 0.5) / len(batches))
        for group in self.optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
            group["lr"] = group["initial_lr"] * factor

    def _step(self, images: Tensor, targets: Tensor) -> tuple[float, Tensor]:
        """Trains on one batch, and gives its loss and logits."""
        saved_buffers = [buffer.clone() for buffer in self.model.buffers()]
        with self.timer.timing(images):
            logits = main_output(self.model, images)
            loss = self.loss(logits, targets).mean()
            was_taken = self.scaler.step(loss, self.optimizer)
        self.steps += 1
        if was_taken:
            self.skipped_in_a_row = 0
        else:
            self.skipped_in_a_row += 1
            # A skipped step must not leave NaN in the running statistics.
            for buffer, saved in zip(self.model.buffers(), saved_buffers, strict=True):
                buffer.copy_(saved)
        return loss.item(), logits.detach()

    def _note_divergence(self, tally: _Tally, is_last_epoch: bool) -> None:
        """Marks the history as diverged, if the training is getting nowhere.

        That is after too many skipped steps in a row, an epoch with no finite loss, or a whole
        training in which every step was skipped.
        """
        never_stepped = is_last_epoch and self.skipped_in_a_row == self.steps
        if (
            self.skipped_in_a_row == _MOST_SKIPS_IN_A_ROW
            or never_stepped
            or not tally.finite_losses
        ):
            what = "gradients were" if math.isfinite(tally.last_loss) else "loss was"
            self.history.divergence = (
                f"the {what} not finite for {self.skipped_in_a_row} steps, up to step {self.steps}"
            )


def _tell_epoch(batches: Batches, epoch: int) -> None:
    """Tells a loader and its sampler the epoch's number, if they shuffle by it."""
    for shuffler in (batches, getattr(batches, "sampler", None)):
        set_epoch = getattr(shuffler, "set_epoch", None)
        if set_epoch is not None:
            set_epoch(epoch)
