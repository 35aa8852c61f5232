"""Writes the test vectors of a suite's one model, in its one spec, as `export` would deploy it."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from mpbench.data.batches import MOST_PIXELS_A_BATCH, InOrder, Samples, Selection
from mpbench.errors import InputError
from mpbench.exporting.vectors.writing import WrittenLayer, chosen_operators, write_vectors
from mpbench.files import Json
from mpbench.ops.float32 import strict_float32
from mpbench.suite.cells import deployed, prepared
from mpbench.suite.group import CellGroup, Display
from mpbench.suite.plan import Run
from mpbench.suite.starting_weights import StartingWeights
from mpbench.transforms.model_inputs import ModelInputs
from mpbench.transforms.steps import Calibrate, Convert


@dataclass(frozen=True)
class VectorsRequest:
    """Which vectors to write, as `write_vectors` takes them."""

    folder: Path
    only: list[str]
    samples: int
    running_sums: int


def vectors_of_run(
    run: Run, request: VectorsRequest, display: Display
) -> tuple[list[WrittenLayer], list[str]]:
    """Writes the vectors. Returns their layers, and notes on what a step left as it was."""
    _check(run)
    group = run.group(0, display)
    entry = group.plan.entries[-1]
    drawn = _drawn(group, request.samples)
    weights = StartingWeights(group)
    example = group.model.example().to(run.device)
    with strict_float32(run.device):
        # A wrong pattern is found before any training or fitting, which take minutes.
        untrained = prepared(group.model.create(group.seed).to(run.device), entry, example)
        chosen_operators(untrained, ModelInputs((example,), {}), request.only)
        network = weights.network
        weights.check()
        torch.manual_seed(group.seed)  # as a cell does
        scoring_set = group.images.whole
        network = deployed(group, prepared(network, entry, example), entry, scoring_set)
        batches = InOrder(drawn, request.samples, group.coding(entry, scoring_set))
        images, _ = next(iter(batches))
        origin: dict[str, Json] = {
            "model": group.model.label,
            "entry": entry.label,
            "data": run.data.name,
            "seed": group.seed,
            "preprocessing": asdict(group.model.preprocessing),
        }
        written = write_vectors(
            network,
            request.folder,
            images.to(run.device),
            only=request.only,
            running_sums=request.running_sums,
            origin=origin,
        )
    return written, entry.notes(network)


def _drawn(group: CellGroup, count: int) -> Samples:
    """Draws the samples. If they are not one batch, it takes the first of the commonest size."""
    images = group.images
    if count > len(images.evaluated):
        raise InputError(
            f"--samples is {count}, and the data has {len(images.evaluated)} to evaluate"
        )
    drawn = images.inputs(images.evaluated.sample(count, group.seed))
    if len(Selection(drawn, torch.arange(count)).of_one_size(MOST_PIXELS_A_BATCH)) == count:
        return drawn
    every = Selection(images.test, torch.arange(len(images.test)))
    alike = every.of_one_size(MOST_PIXELS_A_BATCH)
    if count > len(alike):
        raise InputError(
            f"--samples is {count}, and only {len(alike)} of the images make one batch, for their "
            "sizes; give fewer"
        )
    return Selection(images.test, alike.places[:count])


def _check(run: Run) -> None:
    entries = run.plans[0].entries[1:]  # after the baseline
    if run.group_count > 1 or len(entries) != 1:
        raise InputError(
            "vectors are for one model in one spec; give one each to --models and --grid"
        )
    if run.config.data_dtype != "float32":
        raise InputError(
            "vectors are for a model that takes float32 images; leave --data-dtype out"
        )
    if run.config.mode == "train":
        raise InputError(
            "vectors take weights that are trained already; "
            "train with `mpbench run`, and give --checkpoint its file from weights/"
        )
    conversion, calibration = entries[0].find(Convert), entries[0].find(Calibrate)
    if conversion and conversion.requantises and calibration and not calibration.fixes_scales:
        raise InputError("requant has no fixed multipliers under --calibration dynamic")
