"""Finds the data set that `--data` names."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torchvision

from mpbench.data.arrays import SUBSET_NAME, read_arrays, read_subset
from mpbench.data.class_maps import apply_class_map
from mpbench.data.dataset import Data, Split, is_synset
from mpbench.data.hub import HUB_PREFIXES, fetch_shards
from mpbench.data.layouts import LABEL_SUFFIXES, read_folder, read_label_file
from mpbench.data.npz import read_npz
from mpbench.data.shard_files import ShardFiles, find_shards
from mpbench.data.shard_sets import read_shards
from mpbench.data.splits import check_classes_are_trained, check_splits_are_apart, folder_name
from mpbench.errors import InputError, first_line, nearest
from mpbench.files import cache_dir

SYNTHETIC = "synthetic"
DOWNLOADS = {
    "fashion-mnist": "FashionMNIST",
    "mnist": "MNIST",
    "cifar-10": "CIFAR10",
    "cifar-100": "CIFAR100",
}


def load_data(name: str, class_map: str | None = None, flag: str = "--data") -> Data:
    """Loads the folder or the files of this name if there are any, or else a known data set.

    Args:
        name: What `--data` takes.
        class_map: A file that gives the class of each of the model's outputs.
        flag: The flag that gave the name, for messages.

    Raises:
        InputError: There is no such data, or its labels or splits cannot be read with certainty.
    """
    try:
        data = _read_named(name, flag)
        if class_map:
            data = apply_class_map(data, Path(class_map).expanduser())
        check_splits_are_apart(data)
    except OSError as error:
        raise InputError(f"cannot read the data: {error}") from None
    # A class map, a number or a synset ties a class to an output, whatever the training split has.
    if not (data.mapped or data.numbered or all(map(is_synset, data.classes))):
        check_classes_are_trained(data)
    return data


def shards_named(name: str, to_calibrate: bool = False) -> ShardFiles | None:
    """Finds or fetches the shards that a name means, or gives None if it means none."""
    path = Path(name).expanduser()
    if name.startswith(HUB_PREFIXES) and not path.exists():
        return fetch_shards(name, to_calibrate)
    return find_shards(path)


def is_npz(path: Path) -> bool:
    """Tells whether a path is an `.npz` file."""
    return path.is_file() and path.suffix.lower() == ".npz"


def _read_named(name: str, flag: str) -> Data:
    """Reads a folder, a file, shards or a known data set, which it may download."""
    path = Path(name).expanduser()
    if path.is_dir() and (arrays := read_arrays(path)):
        return replace(arrays, name=folder_name(path))
    if shards := shards_named(name):
        return read_shards(shards)
    if path.is_dir():
        return replace(read_folder(path), name=folder_name(path))
    if is_npz(path):
        return read_npz(path)
    if path.is_file() and path.suffix.lower() in (*LABEL_SUFFIXES, ".txt"):
        return read_label_file(path.absolute())
    if _loose_spelling(name) == _loose_spelling(SUBSET_NAME):
        return read_subset()
    if name.lower() == SYNTHETIC:
        return _synthetic()
    for download_name in DOWNLOADS:
        if _loose_spelling(name) == _loose_spelling(download_name):
            return _download(download_name, flag)
    raise InputError(_why_not_found(name, path, flag))


def _synthetic() -> Data:
    count = 256
    images = np.random.default_rng(0).integers(256, size=(count, 3, 224, 224), dtype=np.uint8)
    split = Split(images, np.arange(count) % 10)
    return Data(SYNTHETIC, tuple("0123456789"), split, split, synthetic=True)


def _why_not_found(name: str, path: Path, flag: str) -> str:
    if path.exists():
        return (
            f"the data {name!r} is not a label file, a tar or Parquet shard, or an .npz file; "
            "give the folder that holds it"
        )
    if _loose_spelling(name) == "imagenet":  # as the shipped suites name it
        return f"ImageNet cannot be downloaded; give {flag} a folder of its images or shards"
    choices = [SUBSET_NAME, SYNTHETIC, *DOWNLOADS]
    if len(path.parts) > 1:
        choices = [str(sibling) for sibling in path.parent.glob("*") if sibling.is_dir()]
    hint = nearest(name, choices) or f"; give {flag} one"
    return f"there is no data set or folder {name!r}{hint}"


def _loose_spelling(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _download(name: str, flag: str) -> Data:
    folder = cache_dir() / "data" / name
    try:
        getattr(torchvision.datasets, DOWNLOADS[name])(folder, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download {name} ({first_line(error)}); give {flag} a folder of its files"
        ) from None
    data = read_arrays(folder)
    assert data is not None
    return replace(data, name=name)
