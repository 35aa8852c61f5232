"""The names that people give to splits, and the checks between a data set's two splits.

A role is what such a name means: train, val or test.
"""

import re
from pathlib import Path
from typing import Literal

import numpy as np

from mpbench.data.dataset import Data, Split
from mpbench.data.image_files import file_size
from mpbench.errors import InputError

Role = Literal["train", "val", "test"]

_ROLES: dict[str, Role] = {
    "train": "train",
    "training": "train",
    "trn": "train",
    "val": "val",
    "validation": "val",
    "valid": "val",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
    "test": "test",
    "testing": "test",
    "tst": "test",
}
_SPLIT_WORD = rf"({'|'.join(_ROLES)})(?:[ _-]?(?:set|data|images|split))?"
_COMPARED_SAMPLES = 1000  # enough to tell copies from accidents, without reading all of ImageNet
_ACCIDENTAL_COUNT = 5
_ACCIDENTAL_SHARE = 0.02


def role_of(name: str) -> Role | None:
    """Gives the split that a whole name means, as `Training` or `test_set` does."""
    match = re.fullmatch(_SPLIT_WORD, name.lower())
    return _ROLES[match[1]] if match else None


def folder_name(folder: Path) -> str:
    """Names a folder for a report, where `val` alone would not say of which data set."""
    folder = folder.resolve()
    if role_of(folder.name):
        return f"{folder.parent.name}/{folder.name}"
    return folder.name


def role_within(name: str) -> Role | None:
    """Gives the split that a name or one word of it means, as in `seg_train` or `val2017`.

    Gives None if no word means a split, or if the words disagree, as in `train_test`.
    """
    if role := role_of(name):
        return role
    roles = {role_of(word) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)} - {None}
    return roles.pop() if len(roles) == 1 else None


def check_classes_are_trained(data: Data) -> None:
    """Raises InputError if a class is evaluated that the training split has no sample of."""
    if data.train is None:
        return
    untrained = np.setdiff1d(data.test.labels, data.train.labels)
    if len(untrained):
        raise InputError(
            f"{data.name} evaluates the class {data.classes[untrained[0]]!r}, "
            "which its training split lacks"
        )


def check_splits_are_apart(data: Data) -> None:
    """Raises InputError if the splits share more images than real data sets do by accident."""
    if data.train is None or data.synthetic:
        return
    smaller, larger = sorted((data.test, data.train), key=len)
    compared = smaller.sample(_COMPARED_SAMPLES, seed=0)
    larger_digests = set(_possible_copies(larger, compared).digests)
    shared = [index for index, digest in enumerate(compared.digests) if digest in larger_digests]
    handful = min(_ACCIDENTAL_COUNT, len(compared) // 2)
    tolerated = max(1, handful, _ACCIDENTAL_SHARE * len(compared))
    if len(shared) > tolerated:
        example = f", such as {compared.images[shared[0]]}" if compared.in_files else ""
        raise InputError(
            f"{data.name} has the same images to train and to evaluate on ({len(shared)} of "
            f"{len(compared)} compared{example}); remove them from one split"
        )


def _possible_copies(split: Split, originals: Split) -> Split:
    """Narrows a split to the files that have an original's size, so that few are read."""
    if not split.in_files:
        return split
    sizes = set(map(file_size, originals.images))
    return split.subset(np.flatnonzero([file_size(path) in sizes for path in split.images]))
