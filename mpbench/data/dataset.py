"""A labelled image data set, however it is stored."""

import hashlib
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mpbench.data.image_files import file_digests, open_image

if TYPE_CHECKING:
    from torch import Tensor

Indices = NDArray[np.int64]

_IMAGES_PER_CHUNK = 256


class ReadyInput(ABC):
    """A sample that its owner has prepared for the model, so that no preprocessing applies."""

    @property
    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the input."""

    @abstractmethod
    def load(self) -> "Tensor":
        """Gives the input, in floating point and with no axis of samples."""


class Annotation(ABC):
    """What is known of one sample besides its label, such as its mask or its boxes."""

    @property
    @abstractmethod
    def digest(self) -> bytes:
        """A hash of its contents."""


def is_synset(name: str) -> bool:
    """Tells whether a class's name is a synset: a WordNet id like ImageNet's `n01440764`."""
    return re.fullmatch(r"n\d{8}", name) is not None


@dataclass(frozen=True, eq=False)
class Split:
    """The images of one part of a data set, such as its training part, with their labels."""

    # In uint8 as [sample, channel, row, column]; or one file, or one `ReadyInput`, a sample.
    images: NDArray[np.generic]
    labels: Indices  # into the data set's classes
    chosen: Indices | None = None  # for a subset, its samples' indices in the split it came from
    annotations: NDArray[np.object_] | None = None  # one `Annotation` a sample

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def in_files(self) -> bool:
        """Whether the images are files, which `open_image` decodes."""
        return self.images.ndim == 1 and not self.is_ready

    @property
    def is_ready(self) -> bool:
        """Whether each image is a `ReadyInput`."""
        return len(self.images) > 0 and isinstance(self.images[0], ReadyInput)

    def subset(self, chosen: Indices) -> "Split":
        """Gives the samples at these indices."""
        annotations = None if self.annotations is None else self.annotations[chosen]
        return Split(self.images[chosen], self.labels[chosen], chosen, annotations)

    def redrawn(self, chosen: Indices, seed: int, epoch: int) -> "Split | None":
        """Gives these samples as one epoch trains on them, or None if they are always the same."""
        return None

    def without(self, other: "Split") -> "Split":
        """Gives the samples that are not in `other`, which is this split or a `subset` of it."""
        every = np.arange(len(self))
        taken = every if other.chosen is None else other.chosen
        return self.subset(np.setdiff1d(every, taken))

    def sample(self, limit: int | None, seed: int) -> "Split":
        """Gives at most `limit` samples, taken from the classes in turn."""
        if limit is None or limit >= len(self):
            return self
        return self.subset(np.sort(self._order(seed)[:limit]))

    def sample_apart_from(self, scored: "Split", limit: int, seed: int) -> "Split":
        """Samples as `sample` does, passing over every image that `scored` has a copy of.

        The result is empty if all of them are copies.
        """
        by_pixels = self.in_files != scored.in_files  # a file's bytes never equal an array's
        excluded = set(scored.pixel_digests if by_pixels else scored.digests)
        order = self._order(seed)
        kept: list[int] = []
        for start in range(0, len(order), limit):  # a large split is read only as far as needed
            indices = order[start : start + limit]
            drawn = self.subset(indices)
            digests = drawn.pixel_digests if by_pixels else drawn.digests
            pairs = zip(indices, digests, strict=True)
            kept += [index for index, digest in pairs if digest not in excluded]
            if len(kept) >= limit:
                break
        return self.subset(np.sort(np.array(kept[:limit], np.int64)))

    def _order(self, seed: int) -> Indices:
        """Gives the samples' indices, shuffled so that the classes take turns."""
        shuffled = np.random.default_rng(seed).permutation(len(self))
        labels = self.labels[shuffled]
        by_class = np.argsort(labels, kind="stable")
        class_starts = np.searchsorted(labels[by_class], labels[by_class])
        # A sample's turn is the number of its class's samples that come before it.
        turns = np.empty(len(self), np.int64)
        turns[by_class] = np.arange(len(self)) - class_starts
        return shuffled[np.argsort(turns, kind="stable")]

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash of each sample's file or pixels."""
        if self.is_ready:
            return [image.digest for image in self.images]
        if self.in_files:
            return file_digests(self.images.tolist())
        return [hashlib.sha256(image.tobytes()).digest() for image in self.images]

    @cached_property
    def pixel_digests(self) -> list[bytes]:
        """A hash of each sample's pixels in RGB, which is the same for a file as for an array."""
        if self.is_ready:
            return self.digests
        digests = []
        for image in self.images:
            if self.in_files:
                planes = np.asarray(open_image(image)).transpose(2, 0, 1)
            else:
                planes = np.broadcast_to(image, (3, *image.shape[1:]))
            digests.append(hashlib.sha256(planes.tobytes()).digest())
        return digests

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the labels, the images and any annotations, wherever they are stored."""
        digest = hashlib.sha256(self.labels.tobytes())
        if self.images.ndim == 1:
            digest.update(b"".join(self.digests))
        else:
            digest.update(repr(self.images.shape).encode())
            for start in range(0, len(self), _IMAGES_PER_CHUNK):  # so that memory stays flat
                digest.update(self.images[start : start + _IMAGES_PER_CHUNK].tobytes())
        if self.annotations is not None:
            digest.update(b"".join(annotation.digest for annotation in self.annotations))
        return digest.hexdigest()


@dataclass(frozen=True)
class CalibrationData:
    """Images that were given to calibrate on. Their labels serve only to spread a sample."""

    name: str
    split: Split


@dataclass(frozen=True)
class Data:
    """A data set: the split that is evaluated, and the training split if there is one."""

    name: str
    classes: tuple[str, ...]
    test: Split
    train: Split | None = None
    mapped: bool = False  # a class map has put the classes in the order of the model's outputs
    numbered: bool = False  # the classes' names are the numbers of the model's outputs
    synthetic: bool = False  # random, so that only throughput means anything
    in_npz: bool = False  # its arrays are from an .npz file, and not from IDX or CIFAR files
    calibration: CalibrationData | None = None  # if given, no split is calibrated on
    unlabelled: bool = False  # `test` only shows what the images are like, and cannot be scored
    # Of data with masks or boxes: the class of each of the model's outputs, from a class map.
    output_classes: tuple[str, ...] = ()

    def annotated_classes(self) -> set[int]:
        """Gives the classes that the masks or boxes of either split have."""
        classes: set[int] = set()
        for split in (self.test, self.train):
            if split is not None and split.annotations is not None:
                classes.update(*(annotation.classes for annotation in split.annotations))
        return classes
