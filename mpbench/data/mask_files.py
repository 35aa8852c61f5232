"""Reads masks from image files, in which each pixel's value is its class number."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from mpbench.data.image_files import open_image
from mpbench.data.masks import STORED_VOID, VOID, Mask
from mpbench.errors import InputError, first_line

_DEEP_VOID = 2**16 - 1
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF")
# With no list of classes, values past these limits are taken for shades of grey.
_MOST_UNNAMED_8_BIT_CLASSES = 200
_MOST_SPARSE_CLASSES = 64
_HOW_TO_SAVE = "save the masks as PNG files in which a pixel's value is its class number"


@dataclass(frozen=True)
class MaskScan:
    """What one reading of a mask's file found."""

    path: Path
    size: tuple[int, int]
    values: frozenset[int]
    digest: bytes
    colours: Mapping[int, bytes]  # of each of those values, if they are places in a palette

    @classmethod
    def of(cls, path: Path) -> "MaskScan":
        """Reads a mask, or raises InputError if it does not hold class numbers."""
        pixels, palette = _stored_values(path)
        values = np.flatnonzero(np.bincount(pixels.ravel())).tolist()
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
        colours = {value: palette[value].tobytes() for value in values if value < len(palette)}
        return cls(path, (len(pixels), pixels.shape[1]), frozenset(values), digest, colours)


@dataclass(frozen=True)
class MaskCoding:
    """What a data set's masks mean by the one value that is no class number."""

    special: int  # 255, or 65535
    meaning: int  # VOID, or class 1 in masks of black and white

    @classmethod
    def of(cls, values: Collection[int], class_count: int | None) -> "MaskCoding":
        """Decides from all the masks' values, and the number of named classes if there are any."""
        needs_16_bits = max(*values, (class_count or 0) - 1) >= STORED_VOID + 1
        special = _DEEP_VOID if needs_16_bits or class_count == STORED_VOID + 1 else STORED_VOID
        is_binary = set(values) <= {0, special} and (class_count or 2) <= 2
        return cls(special, 1 if is_binary else VOID)

    def classes_of(self, values: Collection[int]) -> frozenset[int]:
        """Gives the classes that some stored values stand for."""
        classes = {self.meaning if value == self.special else value for value in values}
        return frozenset(classes - {VOID})


@dataclass(frozen=True, eq=False)
class FileMask(Mask):
    """A mask in an image file."""

    path: Path
    coding: MaskCoding

    @classmethod
    def of(cls, scan: MaskScan, coding: MaskCoding) -> "FileMask":
        """Makes the annotation of a mask that has been scanned."""
        contents = hashlib.sha256(scan.digest + f"{coding.special} {coding.meaning}".encode())
        return cls(scan.size, coding.classes_of(scan.values), contents.digest(), scan.path, coding)

    def load(self) -> Tensor:
        """Decodes the file."""
        pixels, _ = _stored_values(self.path)
        values = torch.from_numpy(pixels.astype(np.int64))
        return values.where(values != self.coding.special, self.coding.meaning)


def check_are_class_numbers(classes: Collection[int], example: Path) -> None:
    """Refuses masks with no list of classes whose values look like shades of grey.

    Blurred edges give nearly every value, and a few classes spread from black to white leave most
    values out. `example` has the highest.
    """
    highest = max(classes)
    is_blurred = _MOST_UNNAMED_8_BIT_CLASSES < highest < STORED_VOID
    is_spread = highest >= _MOST_SPARSE_CLASSES and 2 * len(classes) < highest
    if is_blurred or is_spread:
        raise InputError(
            f"the masks have {len(classes)} values up to {highest}, as in {example}, which look "
            f"like shades of grey; {_HOW_TO_SAVE}, or if they are that, name the classes in "
            "classes.txt"
        )


def check_palettes_agree(scans: Iterable[MaskScan]) -> None:
    """Refuses masks whose palettes were each made to fit, so that a place in one is no class."""
    first_with: dict[int, MaskScan] = {}
    for scan in scans:
        for value, colour in scan.colours.items():
            first = first_with.setdefault(value, scan)
            if first.colours[value] != colour:
                raise InputError(
                    f"the palettes of {first.path} and {scan.path} give the value {value} "
                    f"different colours, so it may mean different classes; {_HOW_TO_SAVE}"
                )


def _stored_values(path: Path) -> tuple[NDArray[np.uint16], NDArray[np.uint8]]:
    """Gives each pixel's place in a palette and that palette, or its shade of grey and none."""
    header = open_image(path, decode=False)  # which refuses what is too large, or no image
    if _is_lossy(path, header):
        raise InputError(
            f"the mask {path} has lossy compression, which alters values; {_HOW_TO_SAVE}"
        )
    try:
        with Image.open(path, formats=[str(header.format)]) as image:
            ImageOps.exif_transpose(image, in_place=True)
            values = np.asarray(image).astype(np.uint16)
            palette = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
            if _is_grey(palette):  # as an optimiser saves a grey file
                return np.asarray(image.convert("L"), np.uint16), palette[:0]
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read the mask {path} ({first_line(error)})") from None
    if values.ndim == 2:
        return values, palette
    if header.mode not in ("LA", "PA") and (values[..., 1:3] != values[..., :1]).any():
        raise InputError(
            f"the mask {path} is in colours, whose classes are unknown; {_HOW_TO_SAVE}, in grey or "
            "with a palette"
        )
    return values[..., 0], palette


def _is_lossy(path: Path, header: Image.Image) -> bool:
    if header.format == "WEBP":
        return b"VP8L" not in path.read_bytes()  # the tag of a lossless one's pixels
    return header.format in _LOSSY_FORMATS or header.info.get("compression") == "jpeg"


def _is_grey(palette: NDArray[np.uint8]) -> bool:
    """Tells whether a palette has only shades of grey. One that is all black was never set."""
    return bool(palette.any() and (palette == palette[:, :1]).all())
