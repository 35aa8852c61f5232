"""Reads the targets of a user's `Dataset` as boxes, in either of torchvision's conventions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2.functional import convert_bounding_box_format
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from mpbench.data.box_sets import check_are_pixels
from mpbench.data.boxes import Boxes, split_with_boxes
from mpbench.data.dataset import Data, Split
from mpbench.data.given_targets import Examples, tensor_of
from mpbench.data.labels import MAX_CLASSES
from mpbench.errors import InputError
from mpbench.transforms.detections import COLUMNS


def data_with_boxes(
    name: str, test: Examples, train: Examples | None, classes: Sequence[str]
) -> Data:
    """Makes a data set whose labels are the model's own, unless `classes` names them.

    Raises:
        InputError: A target is neither a dict of `boxes` and `labels`, nor a list of COCO's
            annotations.
    """
    boxes = [_boxes_of(test, index) for index in range(len(test.images))]
    labels = frozenset[int]().union(*(image.classes for image in boxes))
    if not labels:
        raise InputError(f"{name} has no objects to find")
    if classes and max(labels) >= len(classes):
        raise InputError(f"{name} has the label {max(labels)}, and names {len(classes)} classes")
    check_are_pixels(boxes, name)
    return Data(
        name,
        tuple(classes) or tuple(map(str, range(max(labels) + 1))),
        split_with_boxes(test.images, boxes),
        Split(train.images, np.zeros(len(train.images), np.int64)) if train else None,
        numbered=not classes,
    )


def _boxes_of(examples: Examples, index: int) -> Boxes:
    what = f"the target of sample {index}"
    target = examples.targets[index]
    if isinstance(target, list) and all(map(_is_coco_annotation, target)):
        target = _from_coco_annotations(target)
    if not isinstance(target, Mapping) or not target.keys() & {"boxes", "image_id"}:
        raise InputError(f"{what} is a {type(target).__name__}, not a dict of boxes and labels")
    height, width = examples.images[index].load().shape[-2:]
    if "boxes" not in target:  # torchvision's wrapper leaves them out if there are none
        return Boxes((height, width), np.zeros((0, COLUMNS)))
    return Boxes((height, width), _objects(target, what).numpy())


def _objects(target: Mapping[str, Any], what: str) -> torch.Tensor:
    boxes = target["boxes"]
    if isinstance(boxes, BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format=BoundingBoxFormat.XYXY)
    corners = tensor_of(boxes, what).double()
    labels = tensor_of(target.get("labels", []), what).double().reshape(-1, 1)
    crowds = tensor_of(target.get("iscrowd", [0] * len(labels)), what).double().reshape(-1, 1)
    if corners.numel() != 4 * len(labels) or len(crowds) != len(labels):
        raise InputError(f"{what} needs four numbers in `boxes` for each of its `labels`")
    corners = corners.reshape(len(labels), 4)
    if not (corners.isfinite().all() and (corners[:, :2] <= corners[:, 2:]).all()):
        raise InputError(f"{what} has a box that is not left, top, right and bottom")
    if not ((labels >= 0) & (labels < MAX_CLASSES) & (labels == labels.round())).all():
        raise InputError(f"{what} has a label that is no class's number")
    return torch.cat([corners, crowds, labels], 1)


def _is_coco_annotation(item: object) -> bool:
    return isinstance(item, Mapping) and {"bbox", "category_id"} <= item.keys()


def _from_coco_annotations(items: list[Mapping[str, Any]]) -> dict[str, Any]:
    boxes = np.array([item["bbox"] for item in items], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return {
        "boxes": boxes,
        "labels": [item["category_id"] for item in items],
        "iscrowd": [item.get("iscrowd", 0) for item in items],
    }
