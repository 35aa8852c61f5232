"""Reads the images that `--calibration-data` names, which need no labels."""

from pathlib import Path

import numpy as np

from mpbench.data.arrays import read_arrays
from mpbench.data.dataset import CalibrationData, Split
from mpbench.data.image_files import images_under
from mpbench.data.mask_layouts import images_with_masks
from mpbench.data.npz import read_calibration_npz
from mpbench.data.shard_sets import read_calibration_shards
from mpbench.data.sources import is_npz, load_data, shards_named
from mpbench.data.splits import folder_name, role_of
from mpbench.errors import InputError


def load_calibration_data(name: str) -> CalibrationData:
    """Loads a folder's images from any depth, or else whatever `--data` takes.

    Of a data set with a training split, only that split is taken. Masks are left out.

    Raises:
        InputError: There is no such data, or it cannot be read, or it has no images.
    """
    path = Path(name).expanduser()
    try:
        if path.is_dir() and (arrays := read_arrays(path)):
            return CalibrationData(folder_name(path), arrays.train or arrays.test)
        if shards := shards_named(name, to_calibrate=True):
            return CalibrationData(shards.name, read_calibration_shards(shards))
        if is_npz(path):
            return CalibrationData(path.stem, read_calibration_npz(path))
        if path.is_dir():
            return CalibrationData(folder_name(path), _read_folder(path))
        data = load_data(name, flag="--calibration-data")
    except (InputError, OSError) as error:
        raise InputError(f"cannot read the calibration data: {error}") from None
    if data.synthetic:
        raise InputError("--calibration-data takes real images, and synthetic ones are noise")
    return CalibrationData(data.name, data.train or data.test)


def _read_folder(folder: Path) -> Split:
    """Reads image files. Each folder of them is a class, so a sample spans them all."""
    images = images_with_masks(folder) or _without_evaluation_splits(folder, images_under(folder))
    if not images:
        raise InputError(f"{folder} holds no images")
    parents = dict.fromkeys(image.parent for image in images)
    numbers = {parent: number for number, parent in enumerate(parents)}
    labels = [numbers[image.parent] for image in images]
    return Split(np.array(images, dtype=object), np.array(labels))


def _without_evaluation_splits(folder: Path, images: list[Path]) -> list[Path]:
    """Keeps the training images, if all the images are in splits and one is for training."""
    roles = [role_of(image.relative_to(folder).parts[0]) for image in images]
    if None in roles or "train" not in roles:
        return images
    return [image for image, role in zip(images, roles, strict=True) if role == "train"]
