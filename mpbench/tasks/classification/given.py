"""Reads the labels of a user's `Dataset`."""

from collections.abc import Sequence

import numpy as np

from mpbench.data.dataset import Data, Split
from mpbench.data.given_targets import IF_BATCHES, Examples, tensor_of
from mpbench.data.labels import MAX_CLASSES
from mpbench.errors import InputError

_OTHER_TASKS = "for other targets give task=, or your own metric="


def labelled_data(
    name: str, test: Examples, train: Examples | None, classes: Sequence[str]
) -> Data:
    """Makes a data set whose labels are the numbers of the model's outputs.

    Its classes have the given names if those cover the labels, and are otherwise numbered.
    """
    evaluated = _labelled(test)
    training = _labelled(train) if train else None
    count = 1 + max(int(split.labels.max()) for split in (evaluated, training) if split)
    if len(set(classes)) == len(classes) >= count:
        return Data(name, tuple(classes), evaluated, training, mapped=True)
    return Data(name, tuple(map(str, range(count))), evaluated, training, numbered=True)


def _labelled(examples: Examples) -> Split:
    _check_not_batches(examples)
    labels = [_label(examples.targets[index], index) for index in range(len(examples.images))]
    return Split(examples.images, np.array(labels, np.int64))


def _check_not_batches(examples: Examples) -> None:
    """Refuses items that have a row of labels, one for each entry of the input's first axis."""
    target = examples.targets[0]
    if not (isinstance(target, np.ndarray) and target.ndim == 1 and target.dtype.kind in "iu"):
        return
    shape = tuple(examples.images[0].load().shape)
    if len(shape) > 1 and len(target) == shape[0] > 1:
        raise InputError(
            f"the data's first item has an input of shape {shape} and {len(target)} labels; "
            f"{IF_BATCHES}"
        )


def _label(target: object, index: int) -> int:
    what = f"the target of sample {index}"
    try:
        tensor = tensor_of(target, what)
    except InputError as error:
        raise InputError(f"{error} with a class number; {_OTHER_TASKS}") from None
    if tensor.numel() != 1 or tensor.is_floating_point():
        raise InputError(
            f"{what} has shape {tuple(tensor.shape)} in {tensor.dtype}, and is not a class "
            f"number; {_OTHER_TASKS}"
        )
    if not 0 <= int(tensor) < MAX_CLASSES:
        raise InputError(f"{what} is {int(tensor)}, and classes count from 0 to {MAX_CLASSES - 1}")
    return int(tensor)
