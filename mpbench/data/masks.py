"""Masks, which give the class of each of an image's pixels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpbench.data.dataset import Annotation, Split
from mpbench.data.targets import LazyTargets

VOID = -1  # marks a pixel that is neither trained on nor scored
STORED_VOID = 255


@dataclass(frozen=True, eq=False)
class Mask(Annotation):
    """One sample's mask, which is read again whenever it is needed."""

    size: tuple[int, int]  # its height and width
    classes: frozenset[int]  # those that its pixels have
    contents: bytes  # a hash

    @property
    def digest(self) -> bytes:
        """A hash of the mask, and of how it is read."""
        return self.contents

    @abstractmethod
    def load(self) -> Tensor:
        """Gives each pixel's class, or VOID."""


@dataclass(frozen=True, eq=False)
class BlankMask(Mask):
    """The mask of a synthetic image, whose pixels are all of class 0."""

    def load(self) -> Tensor:
        """Gives zeros."""
        return torch.zeros(self.size, dtype=torch.int64)


def with_blank_masks(split: Split) -> Split:
    """Gives synthetic images their masks."""
    mask = BlankMask((split.images.shape[2], split.images.shape[3]), frozenset([0]), b"blank")
    return Split(split.images, split.labels, annotations=np.full(len(split), mask, object))


class MaskTargets(LazyTargets):
    """For each pixel of a split's samples, the model's output for its class, or VOID."""

    def __init__(self, masks: Sequence[Mask], class_outputs: Sequence[int]) -> None:
        self._masks = masks
        self._outputs = torch.tensor([*class_outputs, VOID])  # VOID is the index of the last

    def __len__(self) -> int:
        return len(self._masks)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self._outputs[torch.stack([self._masks[i].load() for i in indices.tolist()])]

    def stored_size(self, index: int) -> tuple[int, int]:
        """Gives the size of a sample's mask."""
        return self._masks[index].size
