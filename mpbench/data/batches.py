"""8-bit batches of a split: in order for evaluation, shuffled and augmented for training."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from mpbench.data.inputs import Inputs, Preprocessing
from mpbench.errors import InputError
from mpbench.ops.coded import Codes

MOST_PIXELS_A_BATCH = 2**22  # of whole images, which may be many times a classifier's crop
_DECODED_AT_ONCE = 16
_MOST_COMPARED_SIZES = 500

# From some samples' indices and an epoch, to those samples as they are in that epoch. The result
# is None if they never change.
Redraw = Callable[[Tensor, int], Inputs | None]


@dataclass(frozen=True)
class Selection:
    """Some of the samples of `inputs`, whose decoded images it shares."""

    inputs: Inputs
    places: Tensor  # their indices in `inputs`

    def __len__(self) -> int:
        return len(self.places)

    @property
    def may_differ_in_size(self) -> bool:
        """Whether the samples' images or targets may not stack."""
        return self.inputs.may_differ_in_size

    def targets_at(self, indices: Tensor) -> Tensor:
        """Gives the targets at these indices of the selection."""
        return self.inputs.targets_at(self.places[indices])

    def target_size(self, index: int) -> tuple[int, int] | None:
        """Gives the stored size that a sample's target describes, if it describes any."""
        return self.inputs.target_size(int(self.places[index]))

    def pixels(self, indices: Tensor) -> Tensor:
        """Gives the 8-bit images at these indices of the selection."""
        return self.inputs.pixels(self.places[indices])

    def images(self, indices: Tensor) -> list[Tensor]:
        """Gives each of those images by itself."""
        return self.inputs.images(self.places[indices])

    def of_one_size(self, most_pixels: int) -> "Selection":
        """Gives the first samples of the commonest size, as many as hold so many pixels.

        Samples that cannot differ in size are all given.
        """
        if not self.may_differ_in_size:
            return self
        first = Selection(self.inputs, self.places[:_MOST_COMPARED_SIZES])
        by_size: dict[_Size, list[int]] = defaultdict(list)
        for index, _, size in _with_sizes(first):
            by_size[size].append(index)
        size = max(by_size, key=lambda size: len(by_size[size]))
        return Selection(self.inputs, self.places[by_size[size][: size.count_within(most_pixels)]])


Samples = Inputs | Selection


@dataclass(frozen=True)
class _Size:
    """What the samples of one batch share, so that nothing is padded."""

    image: tuple[int, ...]
    target: tuple[int, int] | None

    def count_within(self, most_pixels: int) -> int:
        """Counts the samples that hold no more than so many pixels. It is at least 1."""
        pixels = max(math.prod(self.image[1:]), math.prod(self.target or ()))
        return max(most_pixels // pixels, 1)


def _with_sizes(inputs: Samples) -> Iterator[tuple[int, Tensor, _Size]]:
    """Yields each sample's index, image and size."""
    for indices in torch.arange(len(inputs)).split(_DECODED_AT_ONCE):
        for index, image in zip(indices.tolist(), inputs.images(indices), strict=True):
            yield index, image, _Size(tuple(image.shape), inputs.target_size(index))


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
    """Averages each pixel over the samples, and rounds it to a whole number.

    Raises:
        InputError: The images differ in size.
    """
    total = None
    for _, pixels in _batches_of_pixels(inputs, 64):
        if total is not None and total.shape != pixels.shape[1:]:
            raise InputError("--mean-image needs images of one size; give --input-size")
        total = pixels.sum(0) if total is None else total + pixels.sum(0)
    assert total is not None
    return torch.round(total / len(inputs))


def _batches_of_pixels(inputs: Samples, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields indices and their images, in order. A batch ends early where the size changes."""
    if not inputs.may_differ_in_size:
        for indices in torch.arange(len(inputs)).split(batch_size):
            yield indices, inputs.pixels(indices)
        return
    for size, run in groupby(_with_sizes(inputs), key=lambda sample: sample[2]):
        count = min(batch_size, size.count_within(MOST_PIXELS_A_BATCH))
        while batch := list(islice(run, count)):
            numbers, images, _ = zip(*batch, strict=True)
            yield torch.tensor(numbers), torch.stack(images)


class InOrder:
    """Batches of codes and targets, in the samples' own order."""

    def __init__(self, inputs: Samples, batch_size: int, coding: Coding) -> None:
        self.inputs = inputs
        self.batch_size = batch_size
        self._coding = coding

    def __iter__(self) -> Iterator[tuple[Codes | Tensor, Tensor]]:
        for indices, pixels in _batches_of_pixels(self.inputs, self.batch_size):
            yield self._coding.encode(pixels), self.inputs.targets_at(indices)


class Shuffled(InOrder):
    """Shuffled and augmented batches, for training.

    An epoch depends on the seed and its number alone, whatever else draws random numbers.
    """

    def __init__(
        self,
        inputs: Inputs,
        batch_size: int,
        coding: Coding,
        seed: int,
        augment: Sequence[str],
        redraw: Redraw | None = None,
    ) -> None:
        super().__init__(inputs, batch_size, coding)
        self._seed = seed
        self._augment = augment
        self._redraw = redraw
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
            fresh = self._redraw(indices, self._epoch) if self._redraw else None
            if fresh is None:
                pixels, targets = self._augmented(self.inputs, indices, generator)
            else:
                pixels, targets = self._augmented(fresh, torch.arange(len(fresh)), generator)
            yield self._coding.encode(pixels), targets

    def _augmented(
        self, inputs: Samples, indices: Tensor, generator: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Gives one batch's pixels and targets."""
        pixels = inputs.pixels(indices)
        if "crop" in self._augment:
            pixels = _random_crops(pixels, generator)
        if "flip" in self._augment:
            flipped = torch.from_numpy(generator.random(len(pixels)) < 0.5)
            pixels[flipped] = pixels[flipped].flip(-1)
        return pixels, inputs.targets_at(indices)


def crop_margin(size: Sequence[int]) -> int:
    """Gives how far a random crop may move: an eighth of the shorter side, or 4 for CIFAR."""
    return max(min(size) // 8, 1)


def _random_crops(pixels: Tensor, generator: np.random.Generator) -> Tensor:
    """Pads each image with black, and crops it back to its size at a random offset."""
    height, width = pixels.shape[2:]
    margin = crop_margin((height, width))
    padded = torch.nn.functional.pad(pixels, [margin] * 4)
    corners = generator.integers(2 * margin + 1, size=(len(pixels), 2))
    crops = [
        image[:, top : top + height, left : left + width]
        for image, (top, left) in zip(padded, corners, strict=True)
    ]
    return torch.stack(crops)
