"""What the training and evaluation loops share: the form of a batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from mpbench.errors import InputError

Advance = Callable[[int], None]  # called after each batch with its number of samples
Batches = Iterable[Sequence[Any]]  # of inputs and labels; `to(device)` makes an input a tensor


def split_batch(batch: object) -> tuple[Any, Tensor]:
    """Gives a batch's inputs and targets. Raises InputError for anything but such a pair."""
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        raise InputError("each batch must be a pair of tensors: the inputs and their targets")
    return batch[0], batch[1]
