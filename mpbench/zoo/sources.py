"""Finds the data set that `--data` names."""

from dataclasses import replace
from pathlib import Path

import torchvision

from mpbench.errors import InputError, first_line, nearest
from mpbench.files import cache_dir
from mpbench.zoo.arrays import SUBSET_NAME, read_arrays, read_subset
from mpbench.zoo.data import Data
from mpbench.zoo.folders import read_folder

DOWNLOADS = {
    "fashion-mnist": "FashionMNIST",
    "mnist": "MNIST",
    "cifar-10": "CIFAR10",
    "cifar-100": "CIFAR100",
}


def load_data(name: str) -> Data:
    """A folder if there is one of that name, and otherwise a known data set."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        try:
            data = read_arrays(folder) or read_folder(folder)
        except OSError as error:
            raise InputError(f"cannot read the data folder {folder}: {error}") from None
        return replace(data, name=folder.resolve().name)
    if _letters(name) == _letters(SUBSET_NAME):
        return read_subset()
    for known in DOWNLOADS:
        if _letters(name) == _letters(known):
            return _download(known)
    if folder.exists():
        raise InputError(f"the data {name!r} is a file; give the folder that holds the data set")
    choices = [SUBSET_NAME, *DOWNLOADS]
    if len(folder.parts) > 1:
        choices = [str(path) for path in folder.parent.glob("*") if path.is_dir()]
    raise InputError(f"there is no data set or folder {name!r}{nearest(name, choices)}")


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _download(name: str) -> Data:
    folder = cache_dir() / "data" / name
    try:
        getattr(torchvision.datasets, DOWNLOADS[name])(folder, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download {name} ({first_line(error)}); give --data a folder of its files"
        ) from None
    data = read_arrays(folder)
    assert data is not None
    return replace(data, name=name)
