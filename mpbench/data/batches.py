"""8-bit batches of a split: in order for evaluation, shuffled and augmented for training."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpbench.data.inputs import Inputs, Preprocessing
from mpbench.ops.coded import Codes


@dataclass(frozen=True)
class Selection:
    """Some of the samples of `inputs`, whose decoded images it shares."""

    inputs: Inputs
    places: Tensor  # their indices in `inputs`

    def __len__(self) -> int:
        return len(self.places)

    @property
    def targets(self) -> Tensor:
        """Each selected sample's target."""
        return self.inputs.targets[self.places]

    def pixels(self, indices: Tensor) -> Tensor:
        """Gives the 8-bit images at these indices of the selection."""
        return self.inputs.pixels(self.places[indices])


Samples = Inputs | Selection


@dataclass(frozen=True)
class Coding:
    """How 8-bit pixels are sent to the device, as codes that are normalised there.

    A code is the pixel itself, or for `int8` the pixel less its mean. With `uint8` or `int8`, a
    first layer that computes in 8-bit integers takes the codes as they are.
    """

    preprocessing: Preprocessing
    dtype: str = "float32"  # or "uint8" or "int8": the suite's data_dtype
    mean_image: Tensor | None = None  # if given, int8 subtracts it, and not each channel's mean

    def encode(self, pixels: Tensor) -> Codes | Tensor:
        """Gives a batch as 8-bit codes, with what it takes to normalise them on the device.

        Ready inputs, which are in floating point, stay as they are.
        """
        if pixels.is_floating_point():
            return pixels
        mean = torch.tensor(self.preprocessing.mean).view(-1, 1, 1)
        std = torch.tensor(self.preprocessing.std).view(-1, 1, 1)
        if self.dtype != "int8":
            centre = torch.zeros_like(mean)
            return Codes(pixels, centre, mean, std, for_first_layer=self.dtype == "uint8")
        centre = (255 * mean).round() if self.mean_image is None else self.mean_image
        centred = (pixels - centre.to(torch.int16)).clamp_(-128, 127)
        return Codes(centred.to(torch.int8), centre, mean, std)


def mean_image(inputs: Samples) -> Tensor:
    """Averages each pixel over the samples, and rounds it to a whole number."""
    batches = torch.arange(len(inputs)).split(64)
    total = sum(inputs.pixels(indices).sum(0) for indices in batches)
    return torch.round(torch.as_tensor(total) / len(inputs))


class InOrder:
    """Batches of codes and targets, in the samples' own order."""

    def __init__(self, inputs: Samples, batch_size: int, coding: Coding) -> None:
        self.inputs = inputs
        self.batch_size = batch_size
        self._coding = coding

    def __iter__(self) -> Iterator[tuple[Codes | Tensor, Tensor]]:
        targets = self.inputs.targets
        for indices in torch.arange(len(self.inputs)).split(self.batch_size):
            yield self._coding.encode(self.inputs.pixels(indices)), targets[indices]


class Shuffled(InOrder):
    """Shuffled and augmented batches, for training.

    An epoch depends on the seed and its number alone, whatever else draws random numbers.
    """

    def __init__(
        self, inputs: Inputs, batch_size: int, coding: Coding, seed: int, augment: Sequence[str]
    ) -> None:
        super().__init__(inputs, batch_size, coding)
        self._seed = seed
        self._augment = augment
        self._epoch = 0

    @property
    def samples(self) -> int:
        """The number of samples in an epoch.

        A last batch of one sample is dropped, since batch normalisation would refuse it.
        """
        count = len(self.inputs)
        ends_with_lone_sample = count > self.batch_size > 1 and count % self.batch_size == 1
        return count - 1 if ends_with_lone_sample else count

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose batches the next iteration gives."""
        self._epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Codes | Tensor, Tensor]]:
        generator = np.random.default_rng([self._seed, self._epoch])
        order = torch.from_numpy(generator.permutation(len(self.inputs)))[: self.samples]
        for indices in order.split(self.batch_size):
            pixels = self.inputs.pixels(indices)
            if "crop" in self._augment:
                pixels = _random_crops(pixels, generator)
            if "flip" in self._augment:
                flipped = torch.from_numpy(generator.random(len(pixels)) < 0.5)
                pixels[flipped] = pixels[flipped].flip(-1)
            yield self._coding.encode(pixels), self.inputs.targets[indices]


def _random_crops(pixels: Tensor, generator: np.random.Generator) -> Tensor:
    """Pads each image with black, and crops it back to its size at a random offset.

    The margin is an eighth of the shorter side: 4 pixels for CIFAR.
    """
    height, width = pixels.shape[2:]
    margin = max(min(height, width) // 8, 1)
    padded = torch.nn.functional.pad(pixels, [margin] * 4)
    corners = generator.integers(2 * margin + 1, size=(len(pixels), 2))
    crops = [
        image[:, top : top + height, left : left + width]
        for image, (top, left) in zip(padded, corners, strict=True)
    ]
    return torch.stack(crops)
