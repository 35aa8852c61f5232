"""Reads a segmentation data set from its folder, and checks every mask."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torchvision.models.segmentation import FCN_ResNet50_Weights

from mpbench.data.class_maps import mapped_classes
from mpbench.data.dataset import Data, Split
from mpbench.data.image_files import entries_in
from mpbench.data.mask_files import (
    FileMask,
    MaskCoding,
    MaskScan,
    check_are_class_numbers,
    check_palettes_agree,
)
from mpbench.data.mask_layouts import MaskFolders, MaskLayout, find_mask_layout
from mpbench.data.masks import with_blank_masks
from mpbench.data.sources import SYNTHETIC, load_data
from mpbench.data.splits import check_splits_are_apart
from mpbench.data.upright_sizes import upright_size
from mpbench.errors import InputError

_CLASS_FILES = (
    *("classes.txt", "class_names.txt", "labels.txt"),
    *("classes.json", "class_names.json", "id2label.json"),
)
_LABELME_IGNORE = "__ignore__"  # the first line of labelme's list, which is no class


@dataclass(frozen=True)
class _Sample:
    image: Path
    mask: MaskScan


def load_mask_data(name: str) -> Data:
    """Loads the images and masks in the folder of this name, or synthetic ones.

    Raises:
        InputError: There is no such data, or its masks cannot be read with certainty.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir() and name.lower() == SYNTHETIC:
        data = load_data(SYNTHETIC)
        split = with_blank_masks(data.test)
        return replace(data, test=split, train=split, numbered=True)
    try:
        layout = find_mask_layout(folder) if folder.is_dir() else None
        if layout is None:
            what = "has no image files of masks" if folder.is_dir() else "is no folder"
            raise InputError(
                f"{name} {what}; segmentation takes --data with images/val and masks/val, with "
                "val/images and val/masks, or in Pascal VOC's layout"
            )
        data = _read(layout, folder.resolve().name)
        check_splits_are_apart(data)
    except OSError as error:
        raise InputError(f"cannot read the data: {error}") from None
    return data


def _read(layout: MaskLayout, name: str) -> Data:
    evaluated = layout.splits.get("val") or layout.splits.get("test")
    if evaluated is None:
        raise InputError(f"{layout.root} has a training split but no val or test to evaluate on")
    names = _class_names(layout)
    test = _scanned(evaluated)
    train = _scanned(layout.splits["train"]) if "train" in layout.splits else []
    check_palettes_agree(sample.mask for sample in test + train)
    values = frozenset[int]().union(*(sample.mask.values for sample in test + train))
    coding = MaskCoding.of(values, len(names) or None)
    if not any(coding.classes_of(sample.mask.values) for sample in test):
        raise InputError(f"every pixel of the masks in {evaluated.masks} is void")
    classes = coding.classes_of(values)
    highest = max(classes)
    if len(classes) == 1:
        raise InputError(f"the masks of {name} have only the class {highest}, and need two or more")
    example = next(
        sample.mask.path
        for sample in test + train
        if highest in coding.classes_of(sample.mask.values)
    )
    if not names:
        check_are_class_numbers(classes, example)
    elif highest >= len(names):
        raise InputError(
            f"the mask {example} has the class {highest}, and {name} names {len(names)} classes, "
            f"which count from 0; name every class, or mark void pixels with {coding.special}"
        )
    return Data(
        name,
        names or tuple(map(str, range(max(highest + 1, 2)))),
        _split_of(test, coding),
        _split_of(train, coding) if train else None,
        numbered=not names,
    )


def _class_names(layout: MaskLayout) -> tuple[str, ...]:
    """Gives the names in the data's list of classes, or else VOC's own, or else none."""
    files = {path.name.lower(): path for path in entries_in(layout.root)}
    for file_name in _CLASS_FILES:
        if file_name in files:
            names = mapped_classes(files[file_name])
            return tuple(names[1:] if names[0] == _LABELME_IGNORE else names)
    return tuple(FCN_ResNet50_Weights.DEFAULT.meta["categories"]) if layout.is_voc else ()


def _scanned(folders: MaskFolders) -> list[_Sample]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(_scan, folders.pairs()))


def _scan(pair: tuple[Path, Path]) -> _Sample:
    image, mask_path = pair
    mask = MaskScan.of(mask_path)
    size = upright_size(image)
    if size != mask.size:
        image_size, mask_size = (f"{width}x{height}" for height, width in (size, mask.size))
        raise InputError(
            f"the mask {mask_path} is {mask_size} pixels, and its image is {image_size} as a "
            "viewer shows it"
        )
    return _Sample(image, mask)


def _split_of(samples: list[_Sample], coding: MaskCoding) -> Split:
    images = np.array([sample.image for sample in samples], dtype=object)
    masks = np.array([FileMask.of(sample.mask, coding) for sample in samples], dtype=object)
    return Split(images, np.zeros(len(samples), np.int64), annotations=masks)
