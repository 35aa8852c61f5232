"""Reads the masks of a user's `Dataset`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mpbench.data.dataset import Data
from mpbench.data.given_targets import Examples, tensor_digest, tensor_of
from mpbench.data.labels import MAX_CLASSES
from mpbench.data.masks import STORED_VOID, VOID, Mask
from mpbench.errors import InputError


@dataclass(frozen=True, eq=False)
class GivenMask(Mask):
    """A mask that a `Dataset` holds."""

    targets: Sequence[object]
    index: int
    void: int

    @classmethod
    def of(cls, targets: Sequence[object], index: int, void: int) -> "GivenMask":
        """Reads and checks one target."""
        mask = _class_numbers(targets[index], index, void)
        classes = frozenset(mask.unique().tolist()) - {VOID}
        return cls((len(mask), mask.shape[1]), classes, tensor_digest(mask), targets, index, void)

    def load(self) -> Tensor:
        """Fetches the mask."""
        return _class_numbers(self.targets[self.index], self.index, self.void)


def data_with_masks(
    name: str, test: Examples, train: Examples | None, classes: Sequence[str]
) -> Data:
    """Makes a data set whose masks hold class numbers.

    Negative numbers are void. So is 255, unless there are more classes than that.

    Raises:
        InputError: A target is no mask, or the masks have fewer than two classes and none is named.
    """
    data = _annotated(name, test, train, VOID if len(classes) > STORED_VOID else STORED_VOID)
    used = data.annotated_classes()
    if len(classes) > max(used, default=0):
        return replace(data, classes=tuple(classes))
    if max(used, default=0) > STORED_VOID:
        data = _annotated(name, test, train, VOID)
    elif len(used) < 2:
        raise InputError(
            f"the masks of {name} have fewer than two classes, since {STORED_VOID} marks void "
            "pixels; give masks of black and white as 0 and 1"
        )
    return replace(data, classes=tuple(map(str, range(max(used) + 1))), numbered=True)


def _annotated(name: str, test: Examples, train: Examples | None, void: int) -> Data:
    annotate = partial(GivenMask.of, void=void)
    return Data(name, (), test.annotated(annotate), train.annotated(annotate) if train else None)


def _class_numbers(target: object, index: int, void: int) -> Tensor:
    what = f"the mask of sample {index}"
    mask = tensor_of(target, what)
    if mask.dim() == 3 and len(mask) == 1:
        mask = mask[0]
    if mask.dim() != 2:
        raise InputError(
            f"{what} has shape {tuple(mask.shape)}; segmentation takes a class number for each "
            "pixel, as [height, width]"
        )
    if mask.is_floating_point() and not mask.equal(mask.round()):
        raise InputError(
            f"{what} has fractions, as ToTensor or a smooth resizing would give it; keep its "
            "class numbers whole"
        )
    if (mask.double() >= MAX_CLASSES).any():
        raise InputError(f"{what} has a class number of {MAX_CLASSES:,} or more")
    mask = mask.long()
    return torch.where((mask < 0) | (mask == void), VOID, mask)
