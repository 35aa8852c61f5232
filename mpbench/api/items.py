"""Takes a `Dataset`'s items and a loader's batches apart, into inputs and targets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import convert_bounding_box_format
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from mpbench.errors import InputError

_INPUT_KEYS = ("pixel_values", "input", "inputs", "image", "images", "img", "x")
_TARGET_KEYS = ("label", "labels", "target", "targets", "mask", "y")
_TO_FLOAT = (
    "items go to the model as they are, so give the Dataset the model's own preprocessing, such "
    "as ToTensor() and Normalize()"
)


@dataclass(frozen=True)
class Sample:
    """An input in float32, and its target or None. Neither shares memory with the user's."""

    input: np.ndarray
    target: object


def sample_of(item: object) -> Sample:
    """Reads an item: an input, a pair of an input and a target, or a mapping that holds them."""
    model_input, target = _parts_of(item)
    return Sample(_input_array(model_input), plain_target(target))


def samples_of(batch: object) -> list[Sample]:
    """Reads a batch, whose inputs and targets are each a tensor or a list."""
    inputs, targets = _parts_of(batch)
    if isinstance(inputs, Tensor | np.ndarray) and inputs.ndim < 2:
        raise InputError(f"a batch's inputs have the shape {tuple(inputs.shape)}, with no samples")
    if not isinstance(inputs, Tensor | np.ndarray | list | tuple):
        raise InputError(f"a batch's inputs are a {type(inputs).__name__}, and not a tensor")
    try:
        by_sample = _split(targets, len(inputs))
    except (TypeError, ValueError):
        raise InputError(f"a batch has {len(inputs)} inputs, and not as many targets") from None
    return [sample_of(pair) for pair in zip(inputs, by_sample, strict=True)]


def plain_target(target: object) -> object:
    """Copies a target into NumPy's arrays and Python's containers, with floats in float32."""
    if isinstance(target, Mapping):
        return {key: plain_target(value) for key, value in target.items()}
    if isinstance(target, BoundingBoxes):  # whose format an array would lose
        target = convert_bounding_box_format(target, new_format=BoundingBoxFormat.XYXY)
    if isinstance(target, Tensor):
        tensor = target.detach().cpu()
        return np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy())
    if isinstance(target, np.ndarray | np.generic | Image.Image):
        array = np.array(target)
        return array.astype(np.float32) if array.dtype.kind == "f" else array
    return target


def _split(targets: Any, count: int) -> list[object]:
    if targets is None:
        return [None] * count
    if isinstance(targets, Mapping):
        columns = [_split(values, count) for values in targets.values()]
        return [dict(zip(targets, row, strict=True)) for row in zip(*columns, strict=True)]
    if len(targets) != count:
        raise ValueError
    return list(targets)


def _parts_of(item: object) -> tuple[object, object]:
    if isinstance(item, Mapping):
        inputs = [item[key] for key in _INPUT_KEYS if key in item]
        targets = [item[key] for key in _TARGET_KEYS if key in item]
        if not inputs or len(targets) > 1:
            raise InputError(
                f"an item has the keys {list(item)[:8]}; let it be a pair of an input and a "
                "target, or have one 'input' and one 'target'"
            )
        return inputs[0], targets[0] if targets else None
    if not isinstance(item, tuple | list):
        return item, None
    if len(item) not in (1, 2):
        raise InputError(f"an item has {len(item)} parts; let it be an input and a target")
    return item[0], item[1] if len(item) == 2 else None


def _input_array(value: object) -> np.ndarray:
    if isinstance(value, Image.Image):
        raise InputError(f"an input is a PIL image, and not a tensor; {_TO_FLOAT}")
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy())
    if not isinstance(value, Tensor):
        raise InputError(f"an input is a {type(value).__name__}, and a suite takes one tensor")
    if not value.is_floating_point():
        raise InputError(f"an input is in {value.dtype}, and not in floating point; {_TO_FLOAT}")
    if not (value.ndim and value.numel()):
        raise InputError(f"an input has the shape {tuple(value.shape)}; give it at least one axis")
    return np.array(value.detach().cpu().float().numpy(), order="C")
