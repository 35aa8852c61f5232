"""Finds a detection data set's file of annotations, and the images that it names.

The layouts are COCO's (`annotations/instances_val2017.json` with `val2017/`), one file beside each
split's images (`valid/_annotations.coco.json`), and one file with a folder of images.
"""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from mpbench.data.image_files import entries_in, images_under, subfolders_of
from mpbench.data.splits import Role, role_within
from mpbench.errors import InputError

_IMAGE_FOLDERS = ("images", "data")
# COCO's downloads hold these beside its boxes.
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_COCO_KEYS = (b'"images"', b'"annotations"')


def find_annotations(folder: Path) -> Path:
    """Finds the file of the split that is evaluated: val, or else test, or else the only one.

    Raises:
        InputError: There is no such file, or there are several.
    """
    files = [
        path
        for place in (folder, *subfolders_of(folder))
        for path in entries_in(place)
        if path.suffix.lower() == ".json" and not path.name.startswith(_OTHER_TASKS)
    ]
    for role in ("val", "test", None):
        matches = [path for path in files if _role(path, folder) == role and _has_coco_keys(path)]
        if len(matches) > 1:
            raise InputError(
                f"both {matches[0]} and {matches[1]} could be meant; give one as --data"
            )
        if matches:
            return matches[0]
    raise InputError(
        f"{folder} has no boxes to evaluate on; detection takes --data with COCO's JSON, such as "
        "annotations/instances_val2017.json beside val2017/"
    )


def has_boxes(folder: Path) -> bool:
    """Tells whether a folder has the files of COCO's own layout, or of Roboflow's export of it."""
    patterns = ("annotations/instances_*.json", "*/_annotations.coco.json")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def root_of(annotations: Path) -> Path:
    """Gives the folder of the whole data set that a file of annotations belongs to."""
    folder = annotations.parent
    is_part = folder.name.lower().startswith("ann") or role_within(folder.name)
    return folder.parent if is_part else folder


def find_images(annotations: Path, file_names: Sequence[str]) -> list[Path]:
    """Finds the file of each name, all in one folder.

    Raises:
        InputError: One is missing, or several folders have them.
    """
    root = root_of(annotations)
    role = _role(annotations, root)
    folders = list(dict.fromkeys([annotations.parent, *_image_folders(root)]))
    of_this_split = [folder for folder in folders if _role(folder, root) == role]
    shared = [
        folder for folder in folders if folder not in of_this_split and not _role(folder, root)
    ]
    names = [PureWindowsPath(name) for name in file_names]  # which takes either slash
    # Labelling tools often write the paths of the machine that they ran on.
    for paths in ([name.as_posix() for name in names], [name.name for name in names]):
        for candidates in (of_this_split, shared, folders):
            holders = [folder for folder in candidates if (folder / paths[0]).is_file()]
            images = {(folder / paths[0]).resolve() for folder in holders}
            if len(images) > 1:
                raise InputError(f"both {holders[0]} and {holders[1]} have the image {paths[0]}")
            if holders:
                return _all_present([holders[0] / path for path in paths], annotations)
    raise InputError(f"{annotations} names the image {file_names[0]!r}, which {root} lacks")


def training_images(annotations: Path) -> list[Path]:
    """Lists the images in any training folder. They serve to calibrate, so they need no boxes."""
    root = root_of(annotations)
    if _role(annotations, root) not in ("val", "test"):
        return []
    folders = [folder for folder in _image_folders(root) if role_within(folder.name) == "train"]
    return [image for folder in folders for image in images_under(folder)]


def _image_folders(root: Path) -> list[Path]:
    folders = [root, *subfolders_of(root)]
    for folder in folders[1:]:
        if folder.name.lower() in _IMAGE_FOLDERS:
            folders += subfolders_of(folder)
        else:
            folders += [folder / name for name in _IMAGE_FOLDERS if (folder / name).is_dir()]
    return folders


def _role(path: Path, root: Path) -> Role | None:
    """Gives the split that a path names, by its last part that names any."""
    roles = [role_within(part) for part in path.relative_to(root).parts]
    return next(filter(None, reversed(roles)), None)


def _has_coco_keys(path: Path) -> bool:
    contents = path.read_bytes().replace(b"\0", b"")  # so that UTF-16 is refused by its own name
    return all(key in contents for key in _COCO_KEYS)


def _all_present(images: list[Path], annotations: Path) -> list[Path]:
    missing = [image for image in images if not image.is_file()]
    if missing:
        raise InputError(
            f"{len(missing)} of the {len(images)} images of {annotations} are missing, such as "
            f"{missing[0]}"
        )
    if len(set(images)) < len(images):
        raise InputError(f"{annotations} names one file for several images")
    return images
