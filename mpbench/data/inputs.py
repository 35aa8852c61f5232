"""Turns a split into the images that one model takes."""

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import IO

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import resize, rgb_to_grayscale

from mpbench.data.dataset import Data, Split
from mpbench.data.image_files import open_image
from mpbench.data.workers import decoding_threads
from mpbench.errors import InputError
from mpbench.files import cache_dir

MAX_DECODED_BYTES = 8 * 2**30  # holds ImageNet's validation set at 224 pixels
MAX_SIDE = 8192
_MAX_UNRESIZED_SIDE = 512  # larger images are taken for photographs, which a model resizes
_PROFILED_ARRAYS = 2000
_PROFILED_FILES = 64


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input. The fields mean what they do in timm."""

    input_size: tuple[int, ...] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    crop_pct: float = 1.0
    crop_mode: str = "center"

    def with_channels(self, count: int) -> "Preprocessing":
        """Gives the same for `count` channels, which share the average mean and deviation."""
        if count == self.input_size[0]:
            return self
        mean = round(sum(self.mean) / len(self.mean), 4)
        std = round(sum(self.std) / len(self.std), 4)
        size = (count, *self.input_size[1:])
        return replace(self, input_size=size, mean=(mean,) * count, std=(std,) * count)

    def plainly_resized(self) -> "Preprocessing":
        """Gives the same with no crop, as data sets of arrays are taken by default."""
        return replace(self, interpolation="bilinear", crop_pct=1.0, crop_mode="center")


def per_channel(
    source: str, values: Sequence[float] | float | None, channels: int
) -> tuple[float, ...]:
    """Gives a mean or deviation for each channel, repeating a single one, or () if given none.

    Raises:
        InputError: There are several values, but not one a channel. It names their `source`.
    """
    if values is None:
        return ()
    values = tuple(values) if isinstance(values, Sequence) else (values,)
    if len(values) not in (0, 1, channels):
        raise InputError(f"{source} has {len(values)} values for {channels} channel(s)")
    return values * channels if len(values) == 1 else values


def crop_share(crop: int, resized: int) -> float:
    """Gives the `crop_pct` that resizes an image to `resized` pixels, and then crops it."""
    # timm resizes to floor(crop / crop_pct), which must not fall just short of `resized`.
    return crop / (resized + 0.01)


@dataclass(frozen=True)
class DataProfile:
    """What a sample of a data set's images have in common."""

    channels: int
    # Has the images' own size, and for arrays their measured mean and deviation too. It is None if
    # the images differ in size, or are large enough to be photographs.
    preprocessing: Preprocessing | None


def profile_of(data: Data) -> DataProfile:
    """Profiles a sample of the training images, or else of the test images."""
    return _profile_of(data.train or data.test)


@lru_cache(maxsize=1)  # each of a suite's models asks about the same split
def _profile_of(split: Split) -> DataProfile:
    if split.in_files:
        return _profile_of_files(split.sample(_PROFILED_FILES, seed=0))
    pixels = split.sample(_PROFILED_ARRAYS, seed=0).images.astype(np.float64) / 255
    mean = pixels.mean((0, 2, 3)).round(4)
    std = pixels.std((0, 2, 3)).round(4).clip(min=1e-4)
    measured = Preprocessing(pixels.shape[1:], tuple(mean.tolist()), tuple(std.tolist()))
    return DataProfile(pixels.shape[1], measured)


def _profile_of_files(sample: Split) -> DataProfile:
    headers = [open_image(path, decode=False) for path in sample.images]
    channels = 1 if all(Image.getmodebase(image.mode) == "L" for image in headers) else 3
    if any(max(image.size) > _MAX_UNRESIZED_SIDE for image in headers):
        return DataProfile(channels, None)
    # These are decoded, since a header gives the size from before an image is turned upright.
    sizes = {open_image(path).size for path in sample.images}
    if len(sizes) > 1:
        return DataProfile(channels, None)
    width, height = sizes.pop()
    return DataProfile(channels, Preprocessing((3, height, width)).with_channels(channels))


class Inputs:
    """A split's images at one model's size.

    Image files are decoded once, into a temporary file, so that memory stays flat.
    """

    def __init__(self, split: Split, preprocessing: Preprocessing, targets: Tensor) -> None:
        self.targets = targets
        self._split = split
        self._preprocessing = preprocessing
        self._image_bytes = math.prod(preprocessing.input_size)
        self._file_positions: dict[int, int] = {}  # in the temporary file, by the sample's index

    def __len__(self) -> int:
        return len(self.targets)

    def pixels(self, indices: Tensor) -> Tensor:
        """Gives images in uint8, at the model's size. A grey array may keep its one channel.

        Ready inputs come as they are.
        """
        if self._split.is_ready:
            return torch.stack([image.load() for image in self._split.images[indices.numpy()]])
        if self._split.in_files or self._preprocessing != self._preprocessing.plainly_resized():
            return self._read_or_decode(indices.tolist())
        pixels = torch.from_numpy(self._split.images[indices.numpy()])
        channels, *size = self._preprocessing.input_size
        if channels == 1 and pixels.shape[1] == 3:
            pixels = rgb_to_grayscale(pixels)
        return pixels if list(pixels.shape[2:]) == size else resize(pixels, size)

    def _read_or_decode(self, indices: list[int]) -> Tensor:
        """Reads images from the temporary file, or decodes them and adds them while it has room."""
        file, capacity = self._temporary_file
        missing = [index for index in indices if index not in self._file_positions]
        with ThreadPoolExecutor(decoding_threads()) as threads:
            decoded = dict(zip(missing, threads.map(self._decode, missing), strict=True))
        pixels = torch.empty(len(indices), *self._preprocessing.input_size, dtype=torch.uint8)
        for image, index in zip(pixels, indices, strict=True):
            if index in self._file_positions:
                file.seek(self._file_positions[index] * self._image_bytes)
                file.readinto(image.numpy())  # type: ignore[attr-defined]
                continue
            image.copy_(decoded[index])
            if len(self._file_positions) < capacity:
                file.seek(len(self._file_positions) * self._image_bytes)
                file.write(image.numpy().tobytes())
                self._file_positions[index] = len(self._file_positions)
        return pixels

    def _decode(self, index: int) -> Tensor:
        stored = self._split.images[index]
        if self._split.in_files:
            image = open_image(stored)
        else:
            planes = np.broadcast_to(stored, (3, *stored.shape[1:]))
            image = Image.fromarray(planes.transpose(1, 2, 0))
        if self._preprocessing.input_size[0] == 1:
            image = image.convert("L")
        return self._resize_and_crop(image)

    @cached_property
    def _resize_and_crop(self) -> Callable[[Image.Image], Tensor]:
        return timm.data.create_transform(**vars(self._preprocessing), normalize=False)

    @cached_property
    def _temporary_file(self) -> tuple[IO[bytes], int]:
        """A file that vanishes with this object, and the number of images that it may hold."""
        cache_dir().mkdir(parents=True, exist_ok=True)
        budget = min(MAX_DECODED_BYTES, shutil.disk_usage(cache_dir()).free // 4)
        return tempfile.TemporaryFile(dir=cache_dir()), budget // self._image_bytes
