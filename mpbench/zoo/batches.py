"""Normalised batches of a split: in order for evaluation, shuffled and augmented for training."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mpbench.zoo.inputs import Inputs, Preprocessing


class InOrder:
    def __init__(self, inputs: Inputs, batch_size: int, preprocessing: Preprocessing) -> None:
        self.inputs, self.batch_size = inputs, batch_size
        self._mean = torch.tensor(preprocessing.mean).view(-1, 1, 1)
        self._std = torch.tensor(preprocessing.std).view(-1, 1, 1)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in torch.arange(len(self.inputs)).split(self.batch_size):
            yield self._normalised(self.inputs.pixels(indices)), self.inputs.labels[indices]

    def _normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self._mean) / self._std


class Shuffled(InOrder):
    """An epoch depends on the seed and its number alone, whatever else draws random numbers."""

    def __init__(
        self,
        inputs: Inputs,
        batch_size: int,
        preprocessing: Preprocessing,
        seed: int,
        augment: Sequence[str],
    ) -> None:
        super().__init__(inputs, batch_size, preprocessing)
        self._seed, self._augment, self._epoch = seed, augment, 0

    @property
    def samples(self) -> int:
        """Leaves out a lone last sample, which batch normalisation would refuse."""
        count = len(self.inputs)
        return count - (count > self.batch_size > 1 and count % self.batch_size == 1)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        draw = np.random.default_rng([self._seed, self._epoch])
        order = torch.from_numpy(draw.permutation(len(self.inputs)))[: self.samples]
        for indices in order.split(self.batch_size):
            pixels = self.inputs.pixels(indices)
            if "crop" in self._augment:
                pixels = _shifted(pixels, draw)
            if "flip" in self._augment:
                flipped = torch.from_numpy(draw.random(len(pixels)) < 0.5)
                pixels[flipped] = pixels[flipped].flip(-1)
            yield self._normalised(pixels), self.inputs.labels[indices]


def _shifted(pixels: Tensor, draw: np.random.Generator) -> Tensor:
    """A random crop from black padding of an eighth of the side: 4 pixels for CIFAR."""
    height, width = pixels.shape[2:]
    margin = max(min(height, width) // 8, 1)
    padded = torch.nn.functional.pad(pixels, [margin] * 4)
    corners = draw.integers(2 * margin + 1, size=(len(pixels), 2))
    crops = (x[:, i : i + height, j : j + width] for x, (i, j) in zip(padded, corners, strict=True))
    return torch.stack(list(crops))
