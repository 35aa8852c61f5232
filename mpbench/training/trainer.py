"""`trainer`, which takes a model through a whole training, for scripts and for suites."""

import math
import os
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mpbench.conversion.convert import is_settled, precisions_in, settle
from mpbench.conversion.copies import sparing_generators
from mpbench.errors import InputError
from mpbench.ops.float32 import deterministic_kernels, full_precision_for_models
from mpbench.optim.scaling import INITIAL_SCALE, LossScaler
from mpbench.tasks.base import Task
from mpbench.tasks.classification.logits import NotClassesError
from mpbench.tasks.classification.task import Classification
from mpbench.training import identity
from mpbench.training.checkpoint import Generators, PythonGenerators, write_checkpoint
from mpbench.training.epochs import EpochFigures, History, TrainingLoop
from mpbench.training.evaluate import evaluate
from mpbench.training.loop import Advance, Batches, split_batch
from mpbench.training.resuming import SavedRun
from mpbench.training.tensorboard import Board
from mpbench.training.timing import Timer


def trainer(
    model: nn.Module,
    train_loader: Batches | Dataset[Any],
    test_loader: Batches | Dataset[Any] | None = None,
    num_epochs: int = 10,
    lr: float = 0.05,
    batch_size: int = 64,
    optimizer: torch.optim.Optimizer | None = None,
    device: torch.device | str | None = None,
    init_scale: float | Literal["auto"] | None = "auto",
    *,
    dynamic_scale: bool = True,
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
    scheduler: Any = None,
    lr_factor: Callable[[float], float] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool | Advance = True,
    task: Task | None = None,
    timer: Timer | None = None,
) -> History:
    """Trains a model in place, with loss scaling where its arithmetic needs it.

    A step whose loss or gradients are not finite is skipped, and a run that diverges stops early.

    Args:
        model: The model, converted or not.
        train_loader: Batches of inputs and targets, or a `Dataset` of such pairs.
        test_loader: The same, to score the model on after each epoch.
        num_epochs: The number of epochs, counting those that a checkpoint holds.
        lr: The learning rate of plain SGD, which is used if there is no `optimizer`.
        batch_size: The size of a `Dataset`'s batches. A loader keeps its own.
        optimizer: An optimizer of this model's weights.
        device: Where to train; by default, where the model is.
        init_scale: The first loss scale, or None for no scaling. "auto" scales the loss of a
            converted model, unless its backward spec would hide an overflow.
        dynamic_scale: Whether the scale halves at an overflow and doubles after good steps.
        loss: A function of a batch's outputs and targets.
        scheduler: One of PyTorch's, which is stepped after each epoch.
        lr_factor: In place of a scheduler, a function from the epochs done so far to a share of
            the learning rate, which is applied at each step.
        checkpoint: A file that is written after each epoch, and resumed from if it is there.
        log_dir: A folder for TensorBoard's logs.
        progress: True for a bar and a line for each epoch, False for silence, or a function that
            is told the number of each batch's samples when they are done.
        task: What scores `test_loader`, if not top-1. Its first metric is the `test_accuracy`.
        timer: What times the steps. A suite gives one that takes turns with float32.

    Returns:
        A list with a dictionary of figures for each epoch. See `History`.

    Raises:
        InputError: The arguments do not go together, a batch is not a pair, there are no samples,
            or the checkpoint is not one of this run.

    Example:
        >>> model = mpbench.convert(model, "e5m2/fp16")
        >>> history = trainer(model, train_loader, test_loader, num_epochs=3)
        >>> history[-1]["test_accuracy"]
    """
    train_batches = _as_batches(train_loader, batch_size, shuffle=True)
    test_batches = None
    if test_loader is not None:
        test_batches = _as_batches(test_loader, batch_size, shuffle=False)
    if num_epochs > 1 and any(isinstance(part, Iterator) for part in (train_batches, test_batches)):
        raise InputError("a loader must start afresh for each epoch, which an iterator cannot")
    if lr_factor and (scheduler or not isinstance(train_batches, Sized)):
        raise InputError("lr_factor needs a loader with a length, and no scheduler beside it")

    device = next(model.parameters()).device if device is None else torch.device(device)
    model.to(device)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr)
    _check_optimizer(optimizer, model)
    scaler = _choose_scaler(model, init_scale, dynamic_scale)
    timer = timer or Timer(device)
    loop = TrainingLoop(model, optimizer, scaler, loss, device, lr_factor, timer)
    saved_run = None
    if checkpoint:
        saved_run = _saved_run(Path(checkpoint), loop, train_batches, scheduler)
        saved_run.resume(num_epochs)

    history = loop.history
    board = Board(Path(log_dir), loop.steps) if log_dir else None
    with (
        board.writer if board else nullcontext(),
        full_precision_for_models(device),
        deterministic_kernels(device),
    ):
        while len(history) < num_epochs and not history.divergence:
            is_last = len(history) + 1 == num_epochs
            with _showing_progress(progress, train_batches, history, num_epochs) as advance:
                figures = loop.train_epoch(train_batches, advance, board, is_last)
                accuracy = _test_accuracy(loop, test_batches, task or Classification())
                figures = replace(figures, test_accuracy=accuracy)
                history.append(asdict(figures))
            _step_scheduler(scheduler, figures)
            if board and figures.test_accuracy is not None:
                board.writer.add_scalar("test_accuracy", figures.test_accuracy, loop.steps - 1)
            if saved_run:
                with saved_run.saving() as contents:
                    write_checkpoint(saved_run.path, contents)
    history.samples_per_sec = timer.speed.samples_per_sec
    return history


def _step_scheduler(scheduler: Any, figures: EpochFigures) -> None:
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        scheduler.step(math.inf if figures.loss is None else figures.loss)
    elif scheduler:
        scheduler.step()


def _saved_run(path: Path, loop: TrainingLoop, loader: Batches, scheduler: Any) -> SavedRun:
    """Gathers the parts that a checkpoint holds, and the settings that identify this training."""
    parts: dict[str, Any] = {
        "loop": loop,
        "model": loop.model,
        "optimizer": loop.optimizer,
        "scaler": loop.scaler,
        "generators": Generators(loop.device, loader),
        "python_generators": PythonGenerators(),
    }
    if scheduler:
        parts["scheduler"] = scheduler
    settings = {
        **identity.describe_data(loader),
        **identity.describe_optimizer(loop.optimizer, scheduler),
        **identity.describe_loss(loop.loss),
        "the loss scale": f"{loop.scaler.scale} {loop.scaler.dynamic}",
    }

    def describe(epochs: int) -> dict[str, str]:
        if not is_settled(loop.model):  # a layer's spec may depend on which one runs first
            first_batch = next(iter(loader), None)
            if first_batch is not None:
                images, _ = split_batch(first_batch)
                settle(loop.model, [images.to(loop.device)])
        factors = []
        if loop.lr_factor:
            factors = [float(loop.lr_factor(epoch + 0.5)) for epoch in range(epochs)]
        return identity.describe_model(loop.model) | settings | {"lr_factor": str(factors)}

    return SavedRun(path, parts, describe, identity.chosen_seed())


def _as_batches(source: Batches | Dataset[Any], batch_size: int, shuffle: bool) -> Batches:
    """Makes a loader for a `Dataset`. Anything else gives batches already."""
    if not isinstance(source, Dataset):
        return source
    # Its own generator, so that stochastic rounding's draws do not shift the order.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    shuffle = shuffle and not isinstance(source, IterableDataset)
    return DataLoader(source, batch_size, shuffle, generator=generator)


def _test_accuracy(loop: TrainingLoop, batches: Batches | None, task: Task) -> float | None:
    """Scores the task's main metric, if there are test batches whose targets suit it."""
    if batches is None:
        return None
    try:
        with sparing_generators(loop.model):
            evaluation = evaluate(loop.model, batches, loop.device, task.score)
        return task.headline_of(evaluation.scores)
    except NotClassesError:
        return None


def _check_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
    if optimized.isdisjoint(model.parameters()):
        raise InputError(
            "the optimizer has none of this model's weights; "
            "convert makes a copy, so make the optimizer after it"
        )
    unwrapped = getattr(optimizer, "optimizer", optimizer)  # OptimMP wraps one of PyTorch's
    if isinstance(unwrapped, torch.optim.LBFGS):
        raise InputError("LBFGS runs the model itself, so it needs a loop of your own")


def _choose_scaler(model: nn.Module, init_scale: float | str | None, dynamic: bool) -> LossScaler:
    """Makes the loss scaler.

    Its scale is static if a backward pass can overflow without leaving an infinity or a NaN, as a
    saturating format does. A dynamic scale would see no overflow there, and grow without end.
    """
    hides_overflow = any(precision.hides_overflow for precision in precisions_in(model))
    if init_scale == "auto":
        init_scale = INITIAL_SCALE if precisions_in(model) and not hides_overflow else None
    if init_scale is None:
        return LossScaler(1.0, dynamic=False)
    if isinstance(init_scale, str) or not 0 < init_scale < math.inf:
        raise InputError(f"init_scale is a positive number, 'auto' or None, not {init_scale!r}")
    return LossScaler(float(init_scale), dynamic and not hides_overflow)


def _showing_progress(
    progress: bool | Advance, batches: Batches, history: History, epochs: int
) -> AbstractContextManager[Advance]:
    """Shows one epoch's progress in the way that `trainer` was asked to."""
    if progress is True:
        return _bar(len(batches) if isinstance(batches, Sized) else None, history, epochs)
    return nullcontext(progress or (lambda samples: None))


@contextmanager
def _bar(steps: int | None, history: History, epochs: int) -> Iterator[Advance]:
    """Shows a bar while an epoch runs, and a line of its figures when it has ended."""
    console = Console(stderr=True, highlight=False)
    name = f"epoch {len(history) + 1}/{epochs}"
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task(name, total=steps)
        yield lambda samples: bars.advance(bar)
    console.print(f"{name}: {_describe_last_epoch(history)}", soft_wrap=True)


def _describe_last_epoch(history: History) -> str:
    figures = history[-1]
    parts = [f"{name} {value:.4g}" for name, value in figures.items() if isinstance(value, float)]
    parts.append(f"skipped_steps {figures['skipped_steps']}")
    ending = f"; diverged: {history.divergence}" if history.divergence else ""
    return ", ".join(parts) + ending
