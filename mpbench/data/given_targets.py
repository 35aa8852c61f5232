"""The targets of a user's `Dataset`, which stay in it until a batch needs them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mpbench.data.dataset import Annotation, Split
from mpbench.errors import InputError

IF_BATCHES = "if its items are batches, give the DataLoader itself, or single samples"


@dataclass(frozen=True)
class Examples:
    """One split of a `Dataset`, before a task has read its targets."""

    images: NDArray[np.object_]  # one `ReadyInput` a sample
    targets: Sequence[object]  # as the `Dataset` gives them; it may fetch each on demand

    def annotated(self, annotate: Callable[[Sequence[object], int], Annotation]) -> Split:
        """Makes a split with no labels. `annotate` is given the targets, and a sample's index."""
        annotations = np.empty(len(self.images), object)
        annotations[:] = [annotate(self.targets, index) for index in range(len(self.images))]
        return Split(self.images, np.zeros(len(self.images), np.int64), annotations=annotations)

    def check_targets_are_finite(self, sample_name: str) -> None:
        """Raises InputError for the first target with NaN or infinity, and names its sample."""
        for index in range(len(self.images)):
            what = f"the target of {sample_name} {index}"
            target = tensor_of(self.targets[index], what)
            if not target.isfinite().all():
                value = "NaN" if target.isnan().any() else "infinity"
                raise InputError(f"{what} holds {value}; leave that sample out, or fill it in")


@dataclass(frozen=True, eq=False)
class GivenTarget(Annotation):
    """One sample's target, which is a number, an array or a tensor."""

    targets: Sequence[object]
    index: int

    def load(self) -> Tensor:
        """Fetches the target."""
        return tensor_of(self.targets[self.index], f"the target of sample {self.index}")

    @cached_property
    def digest(self) -> bytes:
        """A hash of its shape, type and values."""
        return tensor_digest(self.load())


def tensor_of(value: object, what: str) -> Tensor:
    """Copies a number, an array, an image or a tensor to a plain tensor on the CPU.

    Raises:
        InputError: It is none of those. The message calls it `what`.
    """
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor).to("cpu", copy=True)
    try:
        is_array = isinstance(value, Image.Image | np.ndarray)
        return torch.tensor(np.array(value) if is_array else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{what} is a {type(value).__name__}, not a tensor") from None


def tensor_digest(tensor: Tensor) -> bytes:
    """Hashes a tensor's shape, type and values."""
    digest = hashlib.sha256(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
    digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
