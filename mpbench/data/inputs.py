"""Turns a split into the images that one model takes."""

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
from torchvision.transforms.functional import (
    InterpolationMode,
    pil_to_tensor,
    resize,
    rgb_to_grayscale,
)

from mpbench.data.dataset import Data, Split
from mpbench.data.image_files import open_image
from mpbench.data.targets import LazyTargets, Targets
from mpbench.data.workers import decoding_threads
from mpbench.errors import InputError
from mpbench.files import cache_dir

MAX_DECODED_BYTES = 8 * 2**30  # holds ImageNet's validation set at 224 pixels
MAX_SIDE = 8192
_MAX_UNRESIZED_SIDE = 512  # larger images are taken for photographs, which a model resizes
_PROFILED_ARRAYS = 2000
_PROFILED_FILES = 64

# Two values of `crop_mode` that timm lacks. Under them images are whole and may differ in size, and
# `input_size` is the size of the example and of training's crops.
STORED_SIZE = "stored"
SHORTER_SIDE = "shorter"  # is resized to the shorter side of `input_size`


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

    @property
    def keeps_shapes(self) -> bool:
        """Whether images keep their own proportions, and so may differ in size."""
        return self.crop_mode in (STORED_SIZE, SHORTER_SIDE)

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
    if split.is_ready:
        shape = tuple(split.images[0].load().shape)
        channels = shape[0] if shape else 1
        return DataProfile(channels, Preprocessing(shape, (0.0,) * channels, (1.0,) * channels))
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

    def __init__(self, split: Split, preprocessing: Preprocessing, targets: Targets) -> None:
        self.targets = targets
        self._split = split
        self._preprocessing = preprocessing
        # Each image's first byte in the temporary file and its shape, by the sample's index.
        self._kept: dict[int, tuple[int, torch.Size]] = {}
        self._kept_bytes = 0

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def may_differ_in_size(self) -> bool:
        """Whether the samples' images or targets may not stack."""
        return self._preprocessing.keeps_shapes or isinstance(self.targets, LazyTargets)

    def targets_at(self, indices: Tensor) -> Tensor:
        """Gives the targets of some samples."""
        return self.targets[indices]

    def target_size(self, index: int) -> tuple[int, int] | None:
        """Gives the stored size that a sample's target describes, if it describes any."""
        return self.targets.stored_size(index) if isinstance(self.targets, LazyTargets) else None

    def pixels(self, indices: Tensor) -> Tensor:
        """Gives images of one size in uint8. A grey array may keep its one channel.

        Ready inputs come as they are.
        """
        is_plain = self._preprocessing == self._preprocessing.plainly_resized()
        if self._split.images.ndim == 1 or not is_plain:
            return torch.stack(self.images(indices))
        pixels = torch.from_numpy(self._split.images[indices.numpy()])
        channels, *size = self._preprocessing.input_size
        if channels == 1 and pixels.shape[1] == 3:
            pixels = rgb_to_grayscale(pixels)
        return pixels if list(pixels.shape[2:]) == size else resize(pixels, size)

    def images(self, indices: Tensor) -> list[Tensor]:
        """Gives each image by itself, since they may differ in size."""
        if self._split.is_ready:
            return [image.load() for image in self._split.images[indices.numpy()]]
        missing = [index for index in indices.tolist() if index not in self._kept]
        with ThreadPoolExecutor(decoding_threads()) as threads:
            decoded = dict(zip(missing, threads.map(self._decode, missing), strict=True))
        for index, image in decoded.items():
            self._keep(index, image)
        return [
            decoded[index] if index in decoded else self._read(index) for index in indices.tolist()
        ]

    def _keep(self, index: int, image: Tensor) -> None:
        """Adds an image to the temporary file, while that has room."""
        file, budget = self._temporary_file
        if self._kept_bytes + image.nbytes <= budget:
            file.seek(self._kept_bytes)
            file.write(image.numpy().tobytes())
            self._kept[index] = (self._kept_bytes, image.shape)
            self._kept_bytes += image.nbytes

    def _read(self, index: int) -> Tensor:
        file, _ = self._temporary_file
        start, shape = self._kept[index]
        image = torch.empty(shape, dtype=torch.uint8)
        file.seek(start)
        file.readinto(image.numpy())  # type: ignore[attr-defined]
        return image

    def _decode(self, index: int) -> Tensor:
        stored = self._split.images[index]
        if self._split.in_files:
            image = open_image(stored)
        else:
            planes = np.broadcast_to(stored, (3, *stored.shape[1:]))
            image = Image.fromarray(planes.transpose(1, 2, 0))
        channels, *size = self._preprocessing.input_size
        if channels == 1:
            image = image.convert("L")
        if self._preprocessing.crop_mode == SHORTER_SIDE:
            image = resize(image, [min(size)], InterpolationMode(self._preprocessing.interpolation))
        to_tensor = pil_to_tensor if self._preprocessing.keeps_shapes else self._resize_and_crop
        return to_tensor(image).contiguous()

    @cached_property
    def _resize_and_crop(self) -> Callable[[Image.Image], Tensor]:
        return timm.data.create_transform(**vars(self._preprocessing), normalize=False)

    @cached_property
    def _temporary_file(self) -> tuple[IO[bytes], int]:
        """A file that vanishes with this object, and the number of bytes that it may hold."""
        cache_dir().mkdir(parents=True, exist_ok=True)
        budget = min(MAX_DECODED_BYTES, shutil.disk_usage(cache_dir()).free // 4)
        return tempfile.TemporaryFile(dir=cache_dir()), budget
