"""A labelled image data set, however it is stored."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
TEST_NAMES = ("val", "validation", "valid", "test")


@dataclass(frozen=True, eq=False)
class Split:
    images: NDArray[np.generic]  # uint8 [sample, channel, row, column], or one Path a sample
    labels: Indices  # into the data set's classes
    chosen: Indices | None = None  # the places of these samples in the split that they are from

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def in_files(self) -> bool:
        return self.images.ndim == 1

    def subset(self, chosen: Indices) -> "Split":
        return Split(self.images[chosen], self.labels[chosen], chosen)

    def without(self, other: "Split") -> "Split":
        """The samples that `other`, which was taken from this split, left."""
        every = np.arange(len(self))
        return self.subset(np.setdiff1d(every, every if other.chosen is None else other.chosen))

    def sample(self, limit: int | None, seed: int) -> "Split":
        """At most `limit` samples, taken from the classes in turn."""
        if limit is None or limit >= len(self):
            return self
        shuffled = np.random.default_rng(seed).permutation(len(self))
        turn = np.empty(len(self), np.int64)
        by_class = np.argsort(self.labels[shuffled], kind="stable")
        ordered = self.labels[shuffled][by_class]
        turn[by_class] = np.arange(len(self)) - np.searchsorted(ordered, ordered)
        return self.subset(np.sort(shuffled[np.argsort(turn, kind="stable")[:limit]]))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the labels and the pixels. A file's size and time stand for its pixels."""
        digest = hashlib.sha256(self.labels.tobytes())
        if self.in_files:
            for path in map(Path, self.images):
                status = path.stat()
                digest.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
        else:
            digest.update(repr(self.images.shape).encode() + self.images.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Data:
    name: str
    classes: tuple[str, ...]
    test: Split
    train: Split | None = None
    mapped: bool = False  # a class map has put the classes in the order of the model's outputs
    numbered: bool = False  # the classes' names are the numbers of the model's outputs
    synthetic: bool = False  # random, so that only throughput means anything
