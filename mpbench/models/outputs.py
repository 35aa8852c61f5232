"""Runs a model on a batch of images, whatever it wraps its output in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from mpbench.errors import InputError
from mpbench.transforms.detections import are_detections, stacked_detections

_MAIN_KEYS = ("out", "logits")  # of torchvision's segmentation models, and of Hugging Face's


def main_output(model: nn.Module, images: Tensor) -> Tensor:
    """Runs a model, and leaves out the auxiliary outputs that some add in training.

    A detector's dict for each image becomes one tensor, as `stacked_detections` lays it out.

    Raises:
        InputError: The model returns no tensor, no sequence that starts with one, no dict with one
            under a usual key, and no detections.
    """
    output = _first_tensor(model(images))
    if output.ndim == 1 and isinstance(images, Tensor) and len(images) == 1:
        return output.unsqueeze(0)  # a last `squeeze()` has taken the batch's dimension too
    return output


def _first_tensor(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if are_detections(output):
        return stacked_detections(output)
    for key in _MAIN_KEYS:
        if isinstance(output, Mapping) and isinstance(output.get(key), Tensor):
            return output[key]
    with suppress(LookupError, TypeError):
        if isinstance(output[0], Tensor):
            return output[0]
    keys = f" with the keys {list(output)[:5]}" if isinstance(output, Mapping) else ""
    raise InputError(
        f"the model returns a {type(output).__name__}{keys}, not a tensor of logits; "
        "wrap it in a module that returns the logits"
    )
