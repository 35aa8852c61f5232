"""Boxes, which say where an image's objects are, and of what class."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mpbench.data.dataset import Annotation, Split
from mpbench.data.targets import LazyTargets
from mpbench.transforms.detections import BOX, COLUMNS, LABEL, padded_rows

# An object is laid out as a detection is. In place of a confidence, it says whether it is a crowd:
# a region of many objects, in which a detection is neither right nor wrong.
IS_CROWD = 4


@dataclass(frozen=True, eq=False)
class Boxes(Annotation):
    """One image's objects."""

    size: tuple[int, int]  # the image's height and width
    objects: NDArray[np.float64]  # left, top, right, bottom, whether it is a crowd, and its class

    @property
    def classes(self) -> frozenset[int]:
        """The classes of its objects."""
        return frozenset(self.objects[:, LABEL].astype(int).tolist())

    @cached_property
    def digest(self) -> bytes:
        """A hash of the objects."""
        return hashlib.sha256(self.objects.tobytes()).digest()


def split_with_boxes(images: NDArray[np.generic], boxes: Sequence[Boxes]) -> Split:
    """Makes a split of images and their objects."""
    return Split(images, np.zeros(len(images), np.int64), annotations=np.array(boxes, object))


def with_no_objects(split: Split) -> Split:
    """Gives synthetic images their boxes, of which they have none."""
    empty = Boxes((split.images.shape[2], split.images.shape[3]), np.zeros((0, COLUMNS)))
    return split_with_boxes(split.images, [empty] * len(split))


class BoxTargets(LazyTargets):
    """A split's objects, in the pixels of a model's inputs and with that model's labels."""

    def __init__(
        self, boxes: Sequence[Boxes], labels: Sequence[int], resized: tuple[int, int] | None
    ) -> None:
        """Takes the model's label for each class, and the size of its inputs if they have one."""
        self._boxes = boxes
        self._labels = torch.tensor(labels, dtype=torch.float64)
        self._resized = resized

    def __len__(self) -> int:
        return len(self._boxes)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return padded_rows([self._objects(index) for index in indices.tolist()])

    def stored_size(self, index: int) -> tuple[int, int]:
        """Gives the size of the image that the model is shown."""
        return self._resized or self._boxes[index].size

    def _objects(self, index: int) -> Tensor:
        boxes = self._boxes[index]
        objects = torch.tensor(boxes.objects)
        down, across = np.divide(self.stored_size(index), boxes.size)
        objects[:, BOX] *= torch.tensor([across, down, across, down])
        objects[:, LABEL] = self._labels[objects[:, LABEL].long()]
        return objects
