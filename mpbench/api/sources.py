"""Reads a `Dataset` or a `DataLoader` in a fixed order, with its random transforms seeded.

A sample's place is its number in that order. A draw is one outcome of the random transforms.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from mpbench.api.items import Sample, plain_target, sample_of, samples_of
from mpbench.errors import InputError

Draw = tuple[int, ...]  # the numbers that seed it
FIRST_DRAW: Draw = ()

_ITEMS_AT_ONCE = 16


@dataclass(frozen=True)
class Indexed:
    """Samples that can be read in any order.

    Attributes:
        indices: Each place's index in the `Dataset`.
        collate: A loader's own function from items to a batch, if it has one.
        block_size: The items that are read together.
    """

    dataset: Any
    indices: Sequence[Any]
    collate: Callable[[list[Any]], object] | None = None
    block_size: int = _ITEMS_AT_ONCE

    def read(self, places: Iterable[int], draw: Draw = FIRST_DRAW) -> list[Sample]:
        """Reads some samples. The same places and draw get the same global random numbers."""
        items = []
        with _keeping_generators():
            for place in places:
                _seed_generators(*draw, place)
                item = self.dataset[self.indices[place]]
                # Taken apart at once, since a Dataset may reuse its tensor for the next item.
                items.append(item if self.collate else sample_of(item))
            return samples_of(self.collate(items)) if self.collate else items

    def __iter__(self) -> Iterator[Sample]:
        places = range(len(self.indices))
        for start in range(0, len(places), self.block_size):
            yield from self.read(places[start : start + self.block_size])

    def known_targets(self) -> Callable[[int], object] | None:
        """Gives a function from a place to its target, if that needs no input to be decoded."""
        targets = None if self.collate else _targets_of(self.dataset)
        if targets is None:
            return None
        return lambda place: plain_target(targets(self.indices[place]))


@dataclass(frozen=True)
class Streamed:
    """Samples that can be read only once, and in their own order."""

    parts: Iterable[Any]
    in_batches: bool

    def __iter__(self) -> Iterator[Sample]:
        with _keeping_generators(), _seeded_own_generators(self.parts):
            _seed_generators(0)
            for part in self.parts:
                yield from samples_of(part) if self.in_batches else [sample_of(part)]


def source_of(given: Any) -> Indexed | Streamed:
    """Finds how to read a `Dataset`, a `DataLoader`, tensors, a list or any stream of items."""
    if isinstance(given, DataLoader):
        return _of_loader(given)
    if isinstance(given, tuple) and len(given) == 2 and all(map(_is_array, given)):
        inputs, targets = map(torch.as_tensor, given)
        if len(inputs) != len(targets):
            raise InputError(f"there are {len(inputs):,} inputs and {len(targets):,} targets")
        given = TensorDataset(inputs, targets)
    if not isinstance(given, IterableDataset) and hasattr(given, "__getitem__"):
        if not hasattr(given, "__len__"):
            raise InputError(f"a {type(given).__name__} has no __len__")
        return Indexed(given, range(len(given)))
    if isinstance(given, Iterable):
        return Streamed(given, in_batches=False)
    raise InputError(f"it takes a name, a Dataset or a DataLoader, not {given!r:.40}")


def dataset_in(given: Any) -> Any:
    """Gives what a loader or a subset draws on."""
    return dataset_in(given.dataset) if isinstance(given, DataLoader | Subset) else given


def spread_over(count: int, most: int) -> list[int]:
    """Picks a few of so many places, evenly, since data is often sorted by class."""
    return np.linspace(0, count - 1, min(count, most), dtype=int).tolist()


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _of_loader(loader: DataLoader[Any]) -> Indexed | Streamed:
    """Takes the samples that a loader's sampler picks, in the `Dataset`'s own order."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return Streamed(loader, in_batches=True)
    with _keeping_generators(), _seeded_own_generators(loader):
        _seed_generators(0)
        if loader.batch_size is None:  # it has a batch sampler of its own
            batches = [list(batch) for batch in loader.batch_sampler]
        else:
            batches = [list(loader.sampler)]
    indices = sorted(_plain_index(index) for batch in batches for index in batch)
    if loader.collate_fn is default_collate:
        return Indexed(loader.dataset, indices)
    block_size = loader.batch_size or max(map(len, batches), default=1)
    return Indexed(loader.dataset, indices, loader.collate_fn, block_size)


def _plain_index(index: Any) -> Any:
    return index.item() if isinstance(index, Tensor | np.generic) else index


def _targets_of(dataset: Any) -> Callable[[int], object] | None:
    """Finds the targets of PyTorch's and torchvision's own data sets, which list them."""
    if type(dataset) is Subset:
        inner = _targets_of(dataset.dataset)
        return (lambda index: inner(dataset.indices[index])) if inner else None
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return dataset.tensors[1].__getitem__
    is_torchvisions = type(dataset).__module__.startswith("torchvision.")
    if not is_torchvisions or getattr(dataset, "target_transform", True) is not None:
        return None
    if type(dataset).__name__ in ("ImageFolder", "ImageNet", "DatasetFolder"):
        return lambda index: dataset.samples[index][1]
    if type(dataset).__name__ in ("MNIST", "FashionMNIST", "KMNIST", "CIFAR10", "CIFAR100"):
        return lambda index: int(dataset.targets[index])
    return None


def _seed_generators(*numbers: int) -> None:
    (seed,) = np.random.SeedSequence([len(numbers), *numbers]).generate_state(1).tolist()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _keeping_generators() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _seeded_own_generators(loader: object) -> Iterator[None]:
    """Seeds the generators that a loader and its sampler were given, and then puts them back."""
    sampler = getattr(loader, "sampler", None)
    batched = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    owned = (getattr(owner, "generator", None) for owner in (loader, sampler, batched))
    states = {each: each.get_state() for each in owned if isinstance(each, torch.Generator)}
    try:
        for generator in states:
            generator.manual_seed(0)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
