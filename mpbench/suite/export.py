"""Exports the one model of a suite, in its one spec, as a run would evaluate it."""

from pathlib import Path

import torch
from torch import nn

from mpbench.errors import InputError
from mpbench.exporting.destination import is_onnx
from mpbench.exporting.origin import Origin
from mpbench.exporting.writing import write_export
from mpbench.models.factories import FactoryModel
from mpbench.ops.float32 import strict_float32
from mpbench.suite.cells import deployed, prepared
from mpbench.suite.entries import Entry
from mpbench.suite.group import Display
from mpbench.suite.plan import Run
from mpbench.suite.starting_weights import StartingWeights
from mpbench.transforms.model_inputs import ModelInputs
from mpbench.transforms.steps import Calibrate


def export_run(run: Run, path: Path, display: Display) -> list[str]:
    """Writes the export, and returns notes on the layers that a step left as they were."""
    _check_exportable(run)
    group = run.group(0, display)
    model = group.model
    entry = group.plan.entries[-1]  # the one spec, or the baseline if the grid has no other
    weights = StartingWeights(group)
    with strict_float32(run.device):
        example = ModelInputs(args=(model.example(samples=2).to(run.device),), kwargs={})
        torch.manual_seed(group.seed)  # as a cell does
        network = prepared(weights.network, entry, model.example().to(run.device))
        if is_onnx(path) and entry.calibrates:
            _check_before_calibration(network, entry, example)
        weights.check()
        network = deployed(group, network, entry, group.images.whole)
        origin = Origin(str(model.architecture), model.output_names(run.data), model.preprocessing)
        # `load` never calls a factory, so the file is checked on a model that is built here.
        # It gets another seed, so that a random value that the file lacks cannot match by luck.
        torch.manual_seed(group.seed + 1)
        skeleton = model.skeleton() if isinstance(model.architecture, FactoryModel) else None
        write_export(network, path, example, origin, skeleton)
    return entry.notes(network)


def _check_before_calibration(network: nn.Module, entry: Entry, example: ModelInputs) -> None:
    """Refuses what ONNX cannot express, before the minutes that a fit may take."""
    from mpbench.exporting.onnx.writing import check_expressible  # which needs the onnx extra

    calibration = entry.find(Calibrate)
    check_expressible(network, example, calibration is not None and calibration.fixes_scales)


def _check_exportable(run: Run) -> None:
    entries_besides_baseline = len(run.plans[0].entries) - 1
    if run.group_count > 1 or entries_besides_baseline > 1:
        raise InputError(
            "an export holds one model in one spec; give one each to --models and --grid"
        )
    if run.config.data_dtype != "float32":
        raise InputError("an exported model takes float32 images, so leave --data-dtype out")
    if run.config.mode == "train" or run.data.synthetic:
        raise InputError(
            "export takes weights that are trained already; "
            "train with `mpbench run`, and give --checkpoint its file from weights/"
        )
