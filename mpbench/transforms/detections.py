"""A detector's outputs as one tensor, and how far two such tensors are from each other.

The tensor is [sample, detection, 6]. A detection is its box's left, top, right and bottom, its
confidence and its label. Rows with the label NO_LABEL fill up the samples that have fewer.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torchvision.ops import box_iou

from mpbench.errors import InputError

BOX, CONFIDENCE, LABEL = slice(0, 4), 4, 5
COLUMNS = 6
NO_LABEL = -1

_KEYS = ("boxes", "scores", "labels")


def are_detections(output: object) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    """Tells whether a model's output has a dict of boxes for each image, as torchvision's has."""
    if not (isinstance(output, list | tuple) and output):
        return False
    return all(isinstance(item, Mapping) and set(_KEYS) <= item.keys() for item in output)


def stacked_detections(output: Sequence[Mapping[str, Any]]) -> Tensor:
    """Turns a dict for each image into one tensor.

    Raises:
        InputError: The boxes, scores and labels of an image do not go together.
    """
    by_image = []
    for detections in output:
        boxes, scores, labels = (torch.as_tensor(detections[key]).float() for key in _KEYS)
        count = scores.numel()
        if boxes.shape[:1] != (count,) or boxes.numel() != 4 * count or labels.numel() != count:
            shapes = ", ".join(str(tuple(part.shape)) for part in (boxes, scores, labels))
            raise InputError(
                f"the model's boxes, scores and labels have the shapes {shapes}, and not (N, 4), "
                "(N,) and (N,)"
            )
        parts = boxes.reshape(count, 4), scores.reshape(count, 1), labels.reshape(count, 1)
        by_image.append(torch.cat(parts, 1))
    return padded_rows(by_image)


def padded_rows(by_image: Sequence[Tensor]) -> Tensor:
    """Stacks each image's rows, and fills up with rows that have no label."""
    first = by_image[0]
    stacked = first.new_zeros(len(by_image), max(map(len, by_image)), first.shape[1])
    stacked[..., LABEL] = NO_LABEL
    for index, rows in enumerate(by_image):
        stacked[index, : len(rows)] = rows
    return stacked


def real_rows(rows: Tensor) -> Tensor:
    """Gives one image's rows without those that fill it up."""
    return rows[rows[:, LABEL] >= 0]


def overlaps(rows: Tensor, others: Tensor) -> Tensor:
    """Gives the intersection over union of each pair of boxes, or 0 if their labels differ."""
    same_label = rows[:, None, LABEL] == others[None, :, LABEL]
    return box_iou(rows[:, BOX].double(), others[:, BOX].double()).nan_to_num(0) * same_label


def detection_gap(detections: Tensor, reference: Tensor) -> float:
    """Measures how unlike two batches of detections are, from 0 to 1, whatever their order.

    A detection's likeness to another is their overlap, times the ratio of their confidences. The
    gap is the mean square of what each one's best likeness lacks, weighted by its confidence.
    """
    pairs = zip(detections, reference, strict=True)
    return sum(_gap(real_rows(rows), real_rows(others)) for rows, others in pairs) / len(reference)


def _gap(rows: Tensor, others: Tensor) -> float:
    if not (len(rows) and len(others)):
        return float(len(rows) != len(others))
    if not rows.isfinite().all():
        return 1.0
    confidences, other_confidences = (
        part[:, CONFIDENCE].double().nan_to_num(0).abs() for part in (rows, others)
    )
    ratios = confidences[:, None] / other_confidences[None]
    likeness = overlaps(rows, others) * torch.minimum(ratios, 1 / ratios).nan_to_num(1)
    # A box with no area overlaps nothing, not even its own copy.
    likeness[(rows[:, None] == others[None]).all(2)] = 1
    lacks = 1 - torch.cat([likeness.amax(1), likeness.amax(0)])
    weights = torch.cat([confidences, other_confidences])
    return float((weights * lacks.square()).sum().div(weights.sum()).nan_to_num(0))
