"""Judges a fitted model as a whole, since a step that helps each layer may still harm the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn

from mpbench.transforms.calibration_batches import sample_count
from mpbench.transforms.detections import are_detections, detection_gap, stacked_detections
from mpbench.transforms.model_inputs import ModelInputs, results_in
from mpbench.transforms.post_training.samples import held_out_counts

_MOST_SAMPLES = 16  # of the held-out ones


@dataclass(frozen=True)
class _Outputs:
    values: Tensor  # of all the batches, end to end
    detections: list[Tensor]  # of each batch, in place of values


class HeldOutOutputs:
    """Compares a model's outputs with float32's, on samples that no step was fitted to."""

    def __init__(self, float32_model: nn.Module, batches: Sequence[ModelInputs]) -> None:
        self._batches: list[tuple[ModelInputs, int]] = []
        for batch, count in zip(batches, held_out_counts(map(sample_count, batches)), strict=True):
            if count and sum(taken for _, taken in self._batches) < _MOST_SAMPLES:
                self._batches.append((batch, count))
        self._expected = self._outputs(float32_model)

    def distance(self, model: nn.Module) -> float:
        """Returns one less the correlation of the outputs, or infinity if they cannot be compared.

        Narrow sums shrink all outputs alike, which changes no prediction, so a scale is no error.
        A detector's boxes come in no fixed order, so they are matched to float32's instead.
        """
        outputs, expected = self._outputs(model), self._expected
        if expected.detections:
            return fmean(map(detection_gap, outputs.detections, expected.detections))
        if outputs.values.shape != expected.values.shape or len(outputs.values) < 2:
            return math.inf
        both = torch.stack([outputs.values, expected.values])[:, expected.values.isfinite()]
        correlation = float(both.corrcoef()[0, 1])
        return 1 - correlation if math.isfinite(correlation) else math.inf

    def _outputs(self, model: nn.Module) -> _Outputs:
        values = [torch.zeros(0, dtype=torch.float64)]
        detections = []
        for batch, count in self._batches:
            output = batch.run(model)
            if are_detections(output):
                detections.append(stacked_detections(output[-count:]).cpu())
                continue
            for result in results_in(output):
                has_samples = result.shape[:1] == (sample_count(batch),)
                held_out = result[-count:] if has_samples else result
                values.append(held_out.double().flatten().cpu())
        return _Outputs(torch.cat(values), detections)
