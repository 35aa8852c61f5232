"""Matches a batch's detections to its objects, with pycocotools.

Each score has a row for each image, which zeros fill up:

- `confidences` and `labels` are those of its detections. A label counts from 1 here.
- `hits` has a bit for each threshold of overlap at which a detection finds an object.
- `ignored` has one for each at which it lies in a crowd.
- `objects` has the labels of the objects that are no crowds.
"""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mpbench.errors import InputError
from mpbench.tasks.base import Scores
from mpbench.transforms.detections import LABEL, real_rows

_DTYPES: dict[str, type[np.generic]] = {
    "confidences": np.float32,
    "labels": np.int32,
    "hits": np.uint16,
    "ignored": np.uint16,
    "objects": np.int32,
}
_MOST_DETECTIONS = 100  # of one class in one image, as in COCO's own evaluation


def check_installed() -> None:
    """Raises InputError if pycocotools is missing."""
    if not find_spec("pycocotools"):
        raise InputError("detection needs pycocotools: pip install 'mpbench[coco]'")


def score_detections(detections: Tensor, objects: Tensor) -> Scores:
    """Scores each image. A detection that is not finite is left out, and marks its image."""
    is_finite = detections.isfinite().all(2)
    finite_detections = [
        real_rows(rows[finite]) for rows, finite in zip(detections, is_finite, strict=True)
    ]
    rows: dict[str, list[list[float]]] = {name: [[] for _ in finite_detections] for name in _DTYPES}
    for match in _matches(finite_detections, [real_rows(rows) for rows in objects]):
        image, label = match["image_id"], match["category_id"] + 1
        is_ignored = match["dtIgnore"].astype(bool)
        rows["confidences"][image] += match["dtScores"]
        rows["labels"][image] += [label] * len(match["dtScores"])
        rows["hits"][image] += _bits((match["dtMatches"] > 0) & ~is_ignored)
        rows["ignored"][image] += _bits(is_ignored)
        rows["objects"][image] += [label] * int(np.count_nonzero(match["gtIgnore"] == 0))
    scores = {name: _filled_up(rows[name], dtype) for name, dtype in _DTYPES.items()}
    return {**scores, "nonfinite": ~is_finite.all(1).numpy()}


def _matches(detections: Sequence[Tensor], objects: Sequence[Tensor]) -> list[dict[str, Any]]:
    """Gives pycocotools' result for each image and class that has an object or a detection."""
    from pycocotools.cocoeval import COCOeval

    labels = {int(label) for rows in (*detections, *objects) for label in rows[:, LABEL].tolist()}
    with redirect_stdout(io.StringIO()):  # on which it reports its progress
        truth, results = _coco(objects, "iscrowd"), _coco(detections, "score")
        evaluation = COCOeval(truth, results, "bbox")
        evaluation.params.catIds = sorted(labels)
        evaluation.params.areaRng = [[-np.inf, np.inf]]
        evaluation.params.maxDets = [_MOST_DETECTIONS]
        evaluation.evaluate()
    return [match for match in evaluation.evalImgs if match]


def _coco(by_image: Sequence[Tensor], fifth_column: str) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, object]] = []
    for image, rows in enumerate(by_image):
        for left, top, right, bottom, fifth, label in rows.tolist():
            annotation = {
                "id": len(annotations) + 1,  # it takes 0 for no match
                "image_id": image,
                "category_id": int(label),
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                fifth_column: fifth,
            }
            annotations.append(annotation)
    coco = COCO()
    images = [{"id": image} for image in range(len(by_image))]
    coco.dataset = {"images": images, "annotations": annotations, "categories": []}
    coco.createIndex()
    return coco


def _bits(flags: NDArray[np.bool_]) -> list[float]:
    """Packs [threshold, detection] into one number a detection."""
    return (2 ** np.arange(len(flags)) @ flags).tolist()


def _filled_up(rows: list[list[float]], dtype: type[np.generic]) -> NDArray[np.generic]:
    table = np.zeros((len(rows), max(1, *map(len, rows))), dtype)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return table
