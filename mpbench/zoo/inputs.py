"""Turns a split into the images that one model takes."""

import math
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any

import numpy as np
import timm
import torch
from torch import Tensor
from torchvision.transforms.functional import resize, rgb_to_grayscale

from mpbench.files import cache_dir
from mpbench.zoo.data import Data, Split
from mpbench.zoo.folders import open_image

MAX_DECODED_BYTES = 8 * 2**30  # holds ImageNet's validation set at 224 pixels
MAX_SIDE = 8192
_LARGEST_OWN_SIZE = 512


@dataclass(frozen=True)
class Preprocessing:
    """The fields mean what they do in a timm configuration."""

    input_size: tuple[int, ...] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    crop_pct: float = 1.0
    crop_mode: str = "center"

    def with_channels(self, count: int) -> "Preprocessing":
        if count == self.input_size[0]:
            return self
        mean, std = ((round(sum(v) / len(v), 4),) * count for v in (self.mean, self.std))
        return replace(self, input_size=(count, *self.input_size[1:]), mean=mean, std=std)


def own_preprocessing(data: Data, needs_colour: bool) -> Preprocessing | None:
    """The data's own size, if it has one. Arrays also give their own mean and deviation."""
    split = data.train or data.test
    if split.in_files:
        sizes = {open_image(path, decode=False).size for path in split.sample(64, 0).images}
        width, height = sizes.pop()
        if sizes or max(width, height) > _LARGEST_OWN_SIZE:
            return None
        return Preprocessing((3, height, width))
    pixels = split.sample(2000, 0).images.astype(np.float64) / 255
    mean, std = pixels.mean((0, 2, 3)).round(4), pixels.std((0, 2, 3)).round(4).clip(1e-4)
    own = Preprocessing(pixels.shape[1:], tuple(mean.tolist()), tuple(std.tolist()))
    return own.with_channels(3) if needs_colour else own


class Inputs:
    """Image files are decoded once, into a temporary file, so that memory stays flat."""

    def __init__(self, split: Split, preprocessing: Preprocessing, outputs: list[int]) -> None:
        """`outputs` gives the model's output for each class of the data set."""
        self.labels = torch.tensor(outputs)[torch.from_numpy(split.labels)]
        self._split, self._preprocessing = split, preprocessing
        self._image_bytes = math.prod(preprocessing.input_size)
        self._places: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def pixels(self, indices: Tensor) -> Tensor:
        """In uint8, and in the model's size. A grey array keeps its one channel."""
        if self._split.in_files:
            return self._read(indices.tolist())
        pixels = torch.from_numpy(self._split.images[indices.numpy()])
        channels, *size = self._preprocessing.input_size
        if channels == 1 and pixels.shape[1] == 3:
            pixels = rgb_to_grayscale(pixels)
        return pixels if list(pixels.shape[2:]) == size else resize(pixels, size)

    def _read(self, indices: list[int]) -> Tensor:
        file, room = self._store
        missing = [index for index in indices if index not in self._places]
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            fresh = dict(zip(missing, threads.map(self._decode, missing), strict=True))
        pixels = torch.empty(len(indices), *self._preprocessing.input_size, dtype=torch.uint8)
        for image, index in zip(pixels, indices, strict=True):
            if index in self._places:
                file.seek(self._places[index] * self._image_bytes)
                file.readinto(image.numpy())  # type: ignore[attr-defined]
                continue
            image.copy_(fresh[index])
            if len(self._places) < room:
                file.seek(len(self._places) * self._image_bytes)
                file.write(image.numpy().tobytes())
                self._places[index] = len(self._places)
        return pixels

    def _decode(self, index: int) -> Tensor:
        image = open_image(self._split.images[index])
        return self._transform(
            image.convert("L") if self._preprocessing.input_size[0] == 1 else image
        )

    @cached_property
    def _transform(self) -> Any:
        return timm.data.create_transform(**vars(self._preprocessing), normalize=False)

    @cached_property
    def _store(self) -> tuple[IO[bytes], int]:
        """A file that vanishes with this object, and the number of images that it may hold."""
        cache_dir().mkdir(parents=True, exist_ok=True)
        budget = min(MAX_DECODED_BYTES, shutil.disk_usage(cache_dir()).free // 4)
        return tempfile.TemporaryFile(dir=cache_dir()), budget // self._image_bytes
