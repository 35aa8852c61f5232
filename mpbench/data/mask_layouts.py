"""Finds the images and the masks in a segmentation data set's folder, and pairs them.

The layouts are `images/val` with `masks/val`, `val/images` with `val/masks`, `val` with
`val_masks`, `images` with `masks` and perhaps `val.txt`, and Pascal VOC's.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from mpbench.data.image_files import images_under, subfolders_of
from mpbench.data.image_index import comparable
from mpbench.data.splits import Role, role_of
from mpbench.data.tables import read_text
from mpbench.errors import InputError

_IMAGE_WORDS = r"images?|imgs?|img[ _-]?dir|jpegimages|leftimg8bit|rgb|sat"
_MASK_WORDS = (
    r"masks?|labels?|annotations?|annot|anns?|ann[ _-]?dir|segmentations?|segmentationclass|segs?"
    r"|gt|gtfine|ground[ _-]?truth"
)
_MASK_AFFIXES = rf"{_MASK_WORDS}|l|gtfine_labeltrainids"  # as CamVid and Cityscapes have
_VOC_PLACES = (".", "VOC2012", "VOCdevkit/VOC2012", "VOC2007", "VOCdevkit/VOC2007")


@dataclass(frozen=True)
class MaskFolders:
    """Where one split's files are."""

    images: Path
    masks: Path
    listing: Path | None = None  # a file that names the split's images, if the folders have others

    def pairs(self) -> list[tuple[Path, Path]]:
        """Lists each image with its mask. A mask with no image is passed over.

        Raises:
            InputError: There are no images, or one has no mask or several.
        """
        masks: dict[str, list[Path]] = defaultdict(list)
        for mask in images_under(self.masks):
            for name in _names(mask, self.masks, _MASK_AFFIXES):
                masks[name].append(mask)
        pairs = []
        for image in self._images():
            names = _names(image, self.images, _IMAGE_WORDS)
            matches = next((masks[name] for name in names if name in masks), [])
            if not matches:
                raise InputError(f"the image {image} has no mask of that name in {self.masks}")
            if len(matches) > 1:
                raise InputError(f"both {matches[0]} and {matches[1]} could be {image.name}'s mask")
            pairs.append((image, matches[0]))
        if not pairs:
            raise InputError(f"{self.listing or self.images} has no images")
        return pairs

    def _images(self) -> list[Path]:
        images = images_under(self.images)
        if self.listing is None:
            return images
        by_name = {
            comparable(name): image
            for image in images
            for name in (image.stem, image.name, image.relative_to(self.images.parent).as_posix())
        }
        lines = dict.fromkeys(map(comparable, read_text(self.listing).splitlines()))
        for line in filter(None, lines):
            if line not in by_name:
                raise InputError(f"{self.listing} names {line[:60]!r}, which {self.images} lacks")
        return [by_name[line] for line in lines if line]


@dataclass(frozen=True)
class MaskLayout:
    """The folders of a segmentation data set."""

    root: Path  # where a list of its classes may be
    splits: dict[Role, MaskFolders]
    is_voc: bool = False


def find_mask_layout(folder: Path) -> MaskLayout | None:
    """Finds the layout of a folder, or gives None if it has no masks beside images."""
    for place in _VOC_PLACES:
        if splits := _voc_splits(folder / place):
            return MaskLayout(folder / place, splits, is_voc=True)
    splits = _splits_named_by_folders(folder)
    if not splits and (folders := _images_and_masks(folder)):
        splits = _splits_inside(folders) or _listed_splits(folders, folder) or {"val": folders}
    return MaskLayout(folder, splits) if splits else None


def images_with_masks(folder: Path) -> list[Path]:
    """Lists a segmentation data set's images, of training if it has that. Others give none."""
    try:
        layout = find_mask_layout(folder)
        if layout is None:
            return []
        split = layout.splits.get("train") or next(iter(layout.splits.values()))
        return [image for image, _ in split.pairs()]
    except (InputError, OSError):  # nothing pairs up, so a folder such as `masks` may be a class
        return []


def _voc_splits(root: Path) -> dict[Role, MaskFolders]:
    images, masks = root / "JPEGImages", root / "SegmentationClass"
    if not (images.is_dir() and masks.is_dir()):
        return {}
    return _listed_splits(MaskFolders(images, masks), root / "ImageSets" / "Segmentation")


def _listed_splits(folders: MaskFolders, lists: Path) -> dict[Role, MaskFolders]:
    """Finds splits that files such as `val.txt` name, in the folder `lists` or its `splits`."""
    return {
        role: replace(folders, listing=listing)
        for listing in sorted([*lists.glob("*"), *lists.glob("splits/*")])
        if listing.suffix.lower() == ".txt" and (role := role_of(listing.stem))
    }


def _splits_named_by_folders(folder: Path) -> dict[Role, MaskFolders]:
    """Finds splits like `val/images` with `val/masks`, or like `val` with `val_masks`."""
    subfolders = subfolders_of(folder)
    masks = {
        role: path
        for path in subfolders
        if (role := role_of(re.sub(rf"[ _-]?({_MASK_WORDS})$", "", path.name.lower())))
        and not role_of(path.name)
        and images_under(path)
    }
    splits = {}
    for path in subfolders:
        role = role_of(path.name)
        if role and (folders := _images_and_masks(path)):
            splits[role] = folders
        elif role in masks:
            splits[role] = MaskFolders(path, masks[role])
    return splits


def _images_and_masks(folder: Path) -> MaskFolders | None:
    images, masks = (_subfolder_named(folder, words) for words in (_IMAGE_WORDS, _MASK_WORDS))
    return MaskFolders(images, masks) if images and masks else None


def _subfolder_named(folder: Path, words: str) -> Path | None:
    """Finds the one subfolder of images whose name is among some words."""
    named = [path for path in subfolders_of(folder) if re.fullmatch(words, path.name.lower())]
    filled = [path for path in named if images_under(path)]
    if len(filled) > 1:
        raise InputError(
            f"{folder} has both {filled[0].name}/ and {filled[1].name}/; rename the one that is "
            "not meant"
        )
    return filled[0] if filled else None


def _splits_inside(folders: MaskFolders) -> dict[Role, MaskFolders]:
    """Finds splits like `images/val` with `masks/val`. A test split often has no masks."""
    images, masks = (
        {role: path for path in subfolders_of(folder) if (role := role_of(path.name))}
        for folder in (folders.images, folders.masks)
    )
    for role, path in images.items():
        if role not in masks and (role != "test" or "val" not in images):
            raise InputError(f"{path} has no folder of masks in {folders.masks}")
    return {role: MaskFolders(images[role], masks[role]) for role in images if role in masks}


def _names(path: Path, folder: Path, affixes: str) -> list[str]:
    """Gives a file's path with no extension, and then without a word such as `_mask` too."""
    inside = path.relative_to(folder)
    stem = comparable(inside.stem)
    bare = re.sub(rf"[ _.-]({affixes})$|^({affixes})[ _.-]", "", stem, flags=re.IGNORECASE)
    return [comparable(str(inside.parent / name)) for name in dict.fromkeys([stem, bare])]
