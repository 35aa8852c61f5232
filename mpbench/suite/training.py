"""Trains a group's model as the suite and an entry's steps say, and saves its weights."""

import re
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from mpbench.data.batches import Coding
from mpbench.data.inputs import Inputs
from mpbench.data.mask_batches import shuffling_for
from mpbench.errors import DamagedFileError
from mpbench.models.weights import Weights, save_weights
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup
from mpbench.training.checkpoint import read_checkpoint
from mpbench.training.epochs import History
from mpbench.training.schedule import Schedule
from mpbench.training.timing import Timer
from mpbench.training.trainer import trainer
from mpbench.transforms.base import TrainingSetup
from mpbench.transforms.fine_tuning import FineTuning

_SGD_RATE = 0.05
_ADAM_RATE = 0.001
_FINE_TUNING_DIVISOR = 10
_LONGEST_NAME = 120


def train(
    group: CellGroup,
    model: nn.Module,
    entry: Entry,
    key: str,
    coding: Coding,
    timer: Timer | None = None,
) -> History:
    """Trains a model in place, from where a stopped run left off, and saves its weights.

    No weights are saved if training diverges.

    Args:
        group: The model's data and settings.
        model: The network, after the entry's steps that come before training.
        entry: Its steps may replace the optimizer, the loss and the loss scale.
        key: Names the checkpoint and the file of weights.
        coding: How pixels reach the model.
        timer: What times the steps.
    """
    config = group.config
    schedule = schedule_of(group)
    inputs = group.images.train
    batches = shuffling_for(inputs)(
        inputs, config.batch_size, coding, group.seed, config.augment, partial(_redrawn, group)
    )
    setup = TrainingSetup(schedule.optimizer(model.parameters()), group.task.loss)
    for step in entry.needed_steps:
        setup = step.adapt_training(setup, model)
    checkpoint = group.store.checkpoint_path(key)
    logs = group.store.folder / "tensorboard" / _file_name(group, entry, key)
    epochs_done = resumable_epochs(checkpoint)
    what = f"{group.model.label}: training in {entry.label}"
    if epochs_done:
        group.display.say(f"{what} goes on after epoch {epochs_done}")
    with group.display.working(what, (config.epochs - epochs_done) * batches.samples) as advance:
        history = trainer(
            model,
            batches,
            group.test_batches(entry, group.images.whole) if group.training else None,
            config.epochs,
            optimizer=setup.optimizer,
            device=group.device,
            init_scale=setup.init_scale,
            dynamic_scale=setup.dynamic_scale,
            loss=setup.loss,
            lr_factor=schedule.factor,
            checkpoint=checkpoint,
            log_dir=logs if config.tensorboard else None,
            progress=advance,
            task=group.task if group.task.headline.unit == "%" else None,
            timer=timer,
        )
    if not history.divergence:
        names = group.model.output_names(group.images.data)
        architecture = str(group.model.architecture)
        weights = Weights(model.state_dict(), coding.preprocessing, names, architecture)
        weights = replace(weights, fine_tuning=fine_tuning_of(group, model, entry))
        save_weights(weights_path(group, entry, key), weights)
    return history


def _redrawn(group: CellGroup, indices: Tensor, epoch: int) -> Inputs | None:
    """Gives some training samples as they are in one epoch, or None if they never change."""
    split = group.images.data.train
    assert split is not None
    redrawn = split.redrawn(indices.numpy(), group.seed, epoch)
    return None if redrawn is None else group.images.inputs(redrawn)


def fine_tuning_of(group: CellGroup, model: nn.Module, entry: Entry) -> FineTuning | None:
    """Describes what a model has just been fine-tuned with, if it was, and in a spec."""
    start = entry.start_of_fine_tuning
    if group.fine_tunes and start:
        return FineTuning.of(model, start.method, start.steps)
    return None


def weights_path(group: CellGroup, entry: Entry, key: str) -> Path:
    """Gives the file that `train` saves its weights in."""
    return group.store.folder / "weights" / f"{_file_name(group, entry, key)}.safetensors"


def _file_name(group: CellGroup, entry: Entry, key: str) -> str:
    words = f"{group.model.architecture.name}-{entry.label}-seed{group.seed}"
    safe_words = re.sub(r"[^A-Za-z0-9.-]+", "_", words)
    return f"{safe_words[:_LONGEST_NAME]}-{key[:12]}"


def schedule_of(group: CellGroup) -> Schedule:
    """Returns the suite's training schedule, with a default learning rate if it sets none."""
    config = group.config
    schedule = Schedule(**{item.name: getattr(config, item.name) for item in fields(Schedule)})
    if config.lr:
        return schedule
    rate = _ADAM_RATE if config.opt in ("adam", "adamw") else _SGD_RATE
    if group.model.has_trained_weights:
        rate /= _FINE_TUNING_DIVISOR
    return replace(schedule, lr=rate)


def resumable_epochs(checkpoint: Path) -> int:
    """Counts the epochs in a checkpoint. A damaged one is removed, so that its run starts again."""
    try:
        return read_checkpoint(checkpoint).epochs
    except DamagedFileError:
        checkpoint.unlink(missing_ok=True)
        return 0
