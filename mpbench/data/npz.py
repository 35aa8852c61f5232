"""Reads images and labels from NumPy's `.npz` files, and never unpickles."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpbench.data.dataset import Data, Split
from mpbench.data.labels import MAX_CLASSES
from mpbench.data.shards import cached_path, check_is_downloaded, check_room_to_unpack
from mpbench.data.splits import Role, role_of
from mpbench.errors import InputError, first_line
from mpbench.files import replacing

_IMAGE_WORDS = "images?|imgs?|inputs?|data|x"
_LABEL_WORDS = "labels?|targets?|y"
_CHANNEL_COUNTS = (1, 3)
_VALUES_PER_CHUNK = 2**20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)

Keys = dict[Role | None, str]  # an array's name, by its split


def read_npz(path: Path) -> Data:
    """Reads arrays named like `x_test` and `y_test`, or like `images` and `labels`.

    Raises:
        InputError: The file is damaged, or what its arrays mean is unclear.
    """
    image_keys, label_keys = _find_keys(path)
    roles = [_evaluated_role(image_keys)]
    if "train" in image_keys and roles != ["train"]:
        roles.append("train")
    for role in roles:
        if role not in label_keys:
            raise InputError(f"{path} has no labels for {image_keys[role]!r}")
    labels = [_read_labels(path, label_keys[role]) for role in roles]
    classes = _classes_of(path, labels)
    splits = []
    for role, stored in zip(roles, labels, strict=True):
        images = _read_images(path, image_keys[role])
        if len(images) != len(stored):
            raise InputError(
                f"{path} has {len(images)} images in {image_keys[role]!r}, "
                f"and {len(stored)} labels in {label_keys[role]!r}"
            )
        splits.append(Split(images, np.searchsorted(classes, stored).astype(np.int64)))
    if len({split.images.shape[1:] for split in splits}) > 1:
        raise InputError(f"{path} has images of different shapes to train and to evaluate on")
    train = splits[1] if len(splits) > 1 else None
    return Data(path.stem, tuple(map(str, classes)), splits[0], train, in_npz=True)


def read_calibration_npz(path: Path) -> Split:
    """Reads the training images, or else the evaluated ones. Any labels only spread a sample."""
    image_keys, label_keys = _find_keys(path)
    role = "train" if "train" in image_keys else _evaluated_role(image_keys)
    images = _read_images(path, image_keys[role])
    labels = np.zeros(len(images), np.int64)
    if role in label_keys:
        with suppress(InputError):  # such as several labels for an image
            stored = _read_labels(path, label_keys[role])
            if len(stored) == len(images):
                labels = np.unique(stored, return_inverse=True)[1]
    return Split(images, labels)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    check_is_downloaded(path)
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except _DAMAGE as error:
        if "object" in str(error).lower():  # NumPy has no class for this error
            raise InputError(
                f"{path} holds pickled objects, which could run code; save plain arrays"
            ) from None
        raise InputError(f"{path} is cut short or damaged ({first_line(error)})") from None


def _find_keys(path: Path) -> tuple[Keys, Keys]:
    """Finds the arrays of images, and those of labels."""
    with _opened(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if keys == ["arr_0", "arr_1"]:  # as np.savez(path, images, labels) names them
        return {None: "arr_0"}, {None: "arr_1"}
    image_keys = _keys_with(path, keys, _IMAGE_WORDS)
    if not image_keys and len(keys) == 1:
        image_keys = {None: keys[0]}
    if not image_keys:
        raise InputError(
            f"{path} has no array named like 'images' or 'x_test', among {', '.join(keys[:10])}"
        )
    return image_keys, _keys_with(path, keys, _LABEL_WORDS)


def _keys_with(path: Path, keys: list[str], words: str) -> Keys:
    """Finds the keys that are one of the words, with perhaps a split's name before or after it."""
    by_role: Keys = {}
    for key in keys:
        match = re.fullmatch(rf"(?:{words})[_-]?(.*)|(.*?)[_-]?(?:{words})", key.lower())
        if match is None:
            continue
        rest = match[1] or match[2] or ""
        if rest and not role_of(rest):
            continue
        if by_role.setdefault(role_of(rest), key) != key:
            raise InputError(f"{path} has both {by_role[role_of(rest)]!r} and {key!r}; keep one")
    return by_role


def _evaluated_role(image_keys: Keys) -> Role | None:
    preferred: tuple[Role | None, ...] = ("val", "test", None, "train")
    return next(role for role in preferred if role in image_keys)


def _read_labels(path: Path, key: str) -> NDArray[Any]:
    """Gives a number or a name for each sample, from a row, a column or one-hot rows."""
    with _opened(path) as archive, archive.open(f"{key}.npy") as file:
        labels = np.lib.format.read_array(file, allow_pickle=False)
    if labels.ndim == 2 and 1 in labels.shape and not _is_one_hot(labels):
        labels = labels.ravel()
    if _is_one_hot(labels):
        return labels.argmax(1)
    if labels.ndim != 1 or not len(labels):
        raise InputError(
            f"{key!r} in {path} has the shape {labels.shape} and is not one-hot; "
            "each image needs one class"
        )
    if labels.dtype.kind in "SU":
        return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    is_numeric = labels.dtype.kind in "buif"
    is_in_range = is_numeric and 0 <= labels.min() <= float(labels.max()) < MAX_CLASSES
    if not (is_in_range and np.array_equal(labels, labels.astype(np.int64))):
        raise InputError(f"{key!r} in {path} must be whole numbers from 0 to under {MAX_CLASSES:,}")
    return labels.astype(np.int64)


def _is_one_hot(labels: NDArray[Any]) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "buif":
        return False
    ones = (labels == 1).sum(1)
    return bool(len(labels) and (ones == 1).all() and np.count_nonzero(labels) == len(labels))


def _classes_of(path: Path, labels: list[NDArray[Any]]) -> NDArray[Any]:
    """Gives the sorted names, or else every number up to the largest."""
    are_names = {split.dtype.kind == "U" for split in labels}
    if len(are_names) > 1:
        raise InputError(f"{path} has names for one split's labels, and numbers for the other's")
    classes = np.unique(np.concatenate(labels))
    return classes if are_names.pop() else np.arange(classes[-1] + 1)


def _read_images(path: Path, key: str) -> NDArray[np.uint8]:
    """Maps images from the cache, into which they are unpacked once, with their channels first."""
    with _opened(path) as archive:
        member = archive.getinfo(f"{key}.npy")
        unpacked = cached_path(path, f".{member.header_offset}.npy")
        if not unpacked.exists():
            check_room_to_unpack(path, 2 * member.file_size)
            with (
                replacing(unpacked) as target,
                tempfile.TemporaryDirectory(dir=target.parent) as at,
            ):
                copy = Path(at, "stored.npy")
                with archive.open(member) as source, copy.open("wb") as file:
                    shutil.copyfileobj(source, file)
                _write_pixels(f"{key!r} in {path}", np.load(copy, mmap_mode="r"), target)
    return np.asarray(np.load(unpacked, mmap_mode="r"))


def _write_pixels(source: str, stored: NDArray[Any], target: Path) -> None:
    if stored.dtype.kind not in "buif" or not stored.size:
        raise InputError(f"{source} is empty, or does not hold numbers")
    images = _channels_first(source, stored)
    is_scaled = stored.dtype.kind in "bf" and stored.max() <= 1
    # Shades that were divided by 255 come back to within their type's rounding.
    tolerance = 0.07 if is_scaled and stored.dtype == np.float16 else 1e-3
    step = max(_VALUES_PER_CHUNK // images[0].size, 1)
    with target.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": images.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(images), step):
            chunk = images[start : start + step]
            if chunk.dtype != np.uint8:
                shades = chunk.astype(np.float64) * (255 if is_scaled else 1)
                chunk = shades.round().clip(0, 255)
                if not (np.abs(shades - chunk) <= tolerance).all():
                    raise InputError(
                        f"{source} has values from {stored.min():.4g} to {stored.max():.4g} that "
                        "are not 8-bit shades, so black and white are unknown; save it as uint8, "
                        "before any normalisation"
                    )
            file.write(chunk.astype(np.uint8).tobytes())


def _channels_first(source: str, images: NDArray[Any]) -> NDArray[Any]:
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4:
        are_first = images.shape[1] in _CHANNEL_COUNTS
        are_last = images.shape[3] in _CHANNEL_COUNTS
        if are_first and are_last:
            raise InputError(f"{source} has the shape {images.shape}, so its channels are unclear")
        if are_first or are_last:
            return images if are_first else images.transpose(0, 3, 1, 2)
    raise InputError(
        f"{source} has the shape {images.shape}; images are (N, H, W), (N, H, W, C) or "
        "(N, C, H, W), with 1 or 3 channels"
    )
