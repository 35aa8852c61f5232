"""Computes one cell, which is one model and seed in one entry of the grid.

The entry's steps transform the model, and an audit checks that no product escapes the simulation
into float32. The model is then trained, if the suite trains, and scored.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from mpbench.conversion.audit import audit
from mpbench.conversion.copies import copy_of
from mpbench.conversion.counting import count_by_arithmetic
from mpbench.data.batches import InOrder
from mpbench.errors import InputError, first_line
from mpbench.exporting.writing import weight_bytes
from mpbench.files import file_digest
from mpbench.formats.costs import Datapath, MacCount, factors_name, merged
from mpbench.heap import keeping_freed_memory
from mpbench.quant.lookup import fallbacks
from mpbench.suite.baselines import training_baseline
from mpbench.suite.entries import Entry
from mpbench.suite.group import CellGroup
from mpbench.suite.images import ScoringSet
from mpbench.suite.methods import describe_calibration, describe_method
from mpbench.suite.records import Identity, Measurements, Record
from mpbench.suite.starting_weights import StartingWeights
from mpbench.suite.training import fine_tuning_of, schedule_of, train, weights_path
from mpbench.tasks.base import Scores, Task, joined_scores
from mpbench.training.epochs import History
from mpbench.training.evaluate import Evaluation, evaluate
from mpbench.training.loop import Advance
from mpbench.training.timing import Speed, Timer
from mpbench.transforms.base import Context, Fitting, Phase
from mpbench.transforms.fine_tuning import FineTuning
from mpbench.transforms.steps import TrainWithWage

_BATCH_SIZE_TO_FIT = 16  # which decides the samples that are held out, so no setting may change it
_AUDITED_SAMPLES = 2
_MOST_NAMED_ESCAPES = 3


@dataclass(frozen=True)
class _Scored:
    """The evaluation of all the scoring sets."""

    model: nn.Module  # as it was deployed for the last of them
    scores: Scores
    batch_size: int  # less than the suite's if memory ran out
    largest_batch: int  # less than that if the images are few, large or of different sizes


def prepared(network: nn.Module, entry: Entry, example: torch.Tensor) -> nn.Module:
    """Returns a copy of `network` after the entry's steps that come before any training."""
    model = entry.apply(Phase.BEFORE_TRAINING, network, Context(example))
    return copy_of(network) if model is network else model


def ready_to_train(group: CellGroup, model: nn.Module, entry: Entry) -> nn.Module:
    """Returns a prepared model as its training starts from it.

    Trained weights are calibrated and fitted first, and are then fine-tuned under those fixed
    ranges. Random weights have no ranges worth fixing, so they train with dynamic scales.
    """
    start = entry.start_of_fine_tuning
    if not (group.fine_tunes and start and start.is_needed(entry.steps)):
        return model
    context = _context(group, entry, group.images.whole, group.model.fine_tuning)
    torch.manual_seed(group.seed)
    return start.apply(model.eval(), context)


def deployed(
    group: CellGroup,
    model: nn.Module,
    entry: Entry,
    scoring_set: ScoringSet,
    fitting: Fitting = Fitting.DEPLOYED,
) -> nn.Module:
    """Returns `model` after the entry's steps that follow any training, such as calibration.

    Those steps calibrate on the scoring set's calibration samples, unless the model was fine-tuned
    in the same formats, here or by the run that wrote its checkpoint.
    """
    fine_tuning = fine_tuning_of(group, model, entry) if group.training else group.model.fine_tuning
    context = replace(_context(group, entry, scoring_set, fine_tuning), fitting=fitting)
    torch.manual_seed(group.seed)  # so that a fit repeats, whatever was drawn before it
    return entry.apply(Phase.AFTER_TRAINING, model, context)


def _context(
    group: CellGroup, entry: Entry, scoring_set: ScoringSet, fine_tuning: FineTuning | None
) -> Context:
    """Gathers what an entry's steps need to calibrate a model."""

    def working(what: str, total: int) -> AbstractContextManager[Advance]:
        return group.display.working(f"{group.model.label}: {entry.label}: {what}", total)

    example = group.model.example().to(group.device)
    context = Context(example, working=working, fine_tuning=fine_tuning)
    if not entry.calibrates:
        return context
    coding = group.coding(entry, scoring_set)
    batch_size = _BATCH_SIZE_TO_FIT if entry.post_training_steps else group.config.batch_size
    batches = InOrder(scoring_set.calibration, batch_size, coding)
    return replace(context, calibration_batches=batches)


def complete(weights: StartingWeights, entry: Entry, identity: Identity) -> Record:
    """Computes a cell, writes its record and returns the record.

    An error in the cell gives a failed record. If another process finished the cell while this one
    waited for the lock, that process's record is returned.
    """
    store = weights.group.store
    with store.locked(identity.key):
        record = store.reusable_record(identity.key)
        if record is None:
            try:
                record = _compute(weights, entry, identity)
            except (Exception, SystemExit) as error:  # the other cells must still run
                record = Record(identity, status="failed", error=first_line(error))
            store.write_record(record)
        if record.status != "failed":
            store.checkpoint_path(identity.key).unlink(missing_ok=True)
    return record


def _compute(weights: StartingWeights, entry: Entry, identity: Identity) -> Record:
    group = weights.group
    network = weights.network
    baseline = training_baseline(group, network) if group.training else weights.baseline
    timer = Timer(group.device, baseline, is_baseline=not entry.steps)
    weights.check()
    torch.manual_seed(group.seed)  # so that no earlier cell changes this one's random numbers
    model = prepared(network, entry, group.model.example().to(group.device))
    if failed := _escape_record(group, model, entry, identity):
        return failed
    history = History()
    if group.training:
        model = ready_to_train(group, model, entry)
        history = train(group, model, entry, identity.key, group.coding(entry), timer)
    scored = _score(group, model, entry, Timer(group.device) if group.training else timer)
    measurements = _measurements(group, entry, scored, timer.speed)
    if group.training:
        measurements = _with_training(measurements, group, history)
    if group.training and not history.divergence:
        path = weights_path(group, entry, identity.key)
        measurements = replace(
            measurements, weights_file=path.name, weights_sha256=file_digest(path)
        )
    record = Record(identity, status="ok", measurements=measurements)
    if history.divergence:
        record = replace(record, status="diverged", error=history.divergence)
    if group.images.data.synthetic:  # whose scores mean nothing
        return record
    metrics = group.task.summarise(scored.scores)
    return replace(record, metrics=metrics, scores=group.task.for_record(scored.scores))


def _escape_record(
    group: CellGroup, model: nn.Module, entry: Entry, identity: Identity
) -> Record | None:
    """Returns a failed record if a product escaped the simulation into float32, or else None."""
    if not any(step.simulates for step in entry.steps):
        return None
    example = group.model.example(_AUDITED_SAMPLES).to(group.device)
    counted = audit(model.train(group.training), example, backward=group.training)
    if not counted.escapes:
        return None
    cause = f"products escaped the simulation: {'; '.join(counted.escapes[:_MOST_NAMED_ESCAPES])}"
    measurements = Measurements(mac_coverage=counted.coverage)
    return Record(identity, status="failed", error=cause, measurements=measurements)


def _score(group: CellGroup, model: nn.Module, entry: Entry, timer: Timer) -> _Scored:
    scoring_sets = group.images.scoring_sets(entry.calibrates)
    evaluations = []
    batch_size = group.config.batch_size
    for scoring_set in scoring_sets:
        deployed_model = deployed(group, model, entry, scoring_set)
        evaluation, batch_size = _evaluate(
            group, deployed_model, entry, scoring_set, batch_size, timer
        )
        evaluations.append(evaluation)
    sample_indices = np.concatenate(
        [scoring_set.scored.places.numpy() for scoring_set in scoring_sets]
    )
    order = sample_indices.argsort()  # which puts the sets' samples back as they are in the data
    joined = joined_scores([evaluation.scores for evaluation in evaluations])
    scores = {name: values[order] for name, values in joined.items()}
    largest_batch = max(evaluation.batch_size for evaluation in evaluations)
    return _Scored(deployed_model, scores, batch_size, largest_batch)


def _evaluate(
    group: CellGroup,
    model: nn.Module,
    entry: Entry,
    scoring_set: ScoringSet,
    batch_size: int,
    timer: Timer,
) -> tuple[Evaluation, int]:
    """Returns one scoring set's evaluation, and the batch size that was used.

    The batch size is halved each time that memory runs out.
    """
    what = f"{group.model.label}: {entry.label}"
    while True:
        batches = InOrder(scoring_set.scored, batch_size, group.coding(entry, scoring_set))
        try:
            torch.manual_seed(group.seed)  # whatever training or an earlier attempt drew
            with (
                group.display.working(what, len(scoring_set.scored)) as advance,
                keeping_freed_memory(group.device),
            ):
                score = partial(_checked_scores, group.task)
                evaluation = evaluate(model, batches, group.device, score, advance, timer)
            return evaluation, batch_size
        except (MemoryError, RuntimeError) as error:
            if batch_size == 1 or not _is_out_of_memory(error):
                raise
        batch_size = max(min(batch_size, len(scoring_set.scored)) // 2, 1)
        timer.restart()


def _checked_scores(task: Task, outputs: torch.Tensor, targets: torch.Tensor) -> Scores:
    """Scores a batch, and raises InputError unless each score has one value for each sample."""
    scores = task.score(outputs, targets)
    if not isinstance(scores, Mapping):
        raise InputError(f"{type(task).__name__}.score must return a dict of arrays")
    for name, values in scores.items():
        shape = tuple(np.shape(values))
        if (shape[:1] if task.scores_in_rows else shape) != (len(targets),):
            raise InputError(
                f"{type(task).__name__}.score must give {name!r} one value for each of the "
                f"{len(targets)} samples, and not the shape {shape}"
            )
    return scores


def _is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator has no error type of its own.
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or "can't allocate memory" in str(error)


def _measurements(group: CellGroup, entry: Entry, scored: _Scored, speed: Speed) -> Measurements:
    notes = entry.notes(scored.model)
    if scored.batch_size < group.config.batch_size:
        notes.append(f"out of memory, so evaluated in batches of {scored.batch_size}")
    return Measurements(
        samples=len(group.images.evaluated),
        batch_size=scored.largest_batch,
        device=str(group.device),
        threads=group.slot.threads,
        shared_device=group.slot.shared,
        samples_per_sec=speed.samples_per_sec,
        slowdown=speed.slowdown,
        slowdown_spread=speed.slowdown_spread,
        timing_seconds=speed.timing_seconds,
        mac_coverage=100.0,  # a cell with any escaped product has failed already
        method=describe_method(group, entry, scored.model),
        calibration=describe_calibration(group, entry, scored.model),
        fallbacks="; ".join(f"{name}={to}" for name, to in fallbacks(scored.model).items()),
        data_dtype=group.config.data_dtype,
        weight_bytes=_weight_bytes(group, scored.model, entry),
        notes="; ".join(notes),
        mac_counts=_mac_counts(group, scored.model, entry),
        learning_rate=schedule_of(group).lr if group.training or group.pretrains else None,
    )


def _with_training(measurements: Measurements, group: CellGroup, history: History) -> Measurements:
    """Returns the measurements with training's batch size and epochs put in."""
    return replace(
        measurements,
        batch_size=min(group.config.batch_size, len(group.images.train)),
        epochs=list(history),
    )


def _weight_bytes(group: CellGroup, model: nn.Module, entry: Entry) -> int:
    """Returns the weights' size as a step states it, or else as an export would pack them."""
    for step in entry.steps:
        if (size := step.weight_bytes(model)) is not None:
            return size
    return weight_bytes(model, group.model.example().to(group.device))


def _mac_counts(group: CellGroup, model: nn.Module, entry: Entry) -> tuple[MacCount, ...]:
    """Counts the MACs of one sample, by their arithmetic."""
    layers = count_by_arithmetic(model.eval(), group.model.example().to(group.device))
    counts = [count for layer in layers.values() for count in layer]
    if wage := entry.find(TrainWithWage):  # whose functions round, so its products look float32
        weight_bits, input_bits = wage.widths.weights, wage.widths.activations
        datapath = Datapath(factors_name(f"int{weight_bits}", f"int{input_bits}"), "int32")
        counts = [
            replace(count, datapath=datapath, weight_bits=weight_bits, input_bits=input_bits)
            for count in counts
        ]
    return tuple(merged(counts))
