"""Image folders: a subfolder for each class, perhaps inside train/ and val/, or a label file."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from mpbench.errors import InputError, first_line
from mpbench.zoo.data import TEST_NAMES, Data, Split
from mpbench.zoo.labels import MAX_CLASSES, comparable, read_labels

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif")
MAX_PIXELS = 80 * 10**6
LABEL_SUFFIXES = (".csv", ".tsv")
_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def read_folder(folder: Path) -> Data:
    files = sorted(path for path in folder.iterdir() if path.is_file() and _visible(path.name))
    tables = [path for path in files if path.suffix.lower() in LABEL_SUFFIXES]
    loose = any(path.suffix.lower() in EXTENSIONS for path in files)
    # One subfolder, such as images/, is no set of classes.
    if tables and len(_subfolders(folder)) < 2:
        if len(tables) > 1:
            raise InputError(f"{folder} has several label files; give one as --data {tables[0]}")
        return read_label_file(tables[0])
    if loose and not _subfolders(folder):
        raise InputError(
            f"the images in {folder} have no labels: put them in a subfolder for each class, "
            "or add a labels.csv of file names and labels"
        )
    inside = {path.name.lower(): path for path in _subfolders(folder)}
    test_folder = next((inside[name] for name in TEST_NAMES if name in inside), None)
    if test_folder is None and "train" in inside and _subfolders(inside["train"]):
        raise InputError(f"{folder} has train/ but no val/ or test/ to evaluate on")
    test = _files_by_class(test_folder or folder)
    if test_folder is None or "train" not in inside:
        return Data(folder.name, tuple(test), _split(test, list(test)))
    train = _files_by_class(inside["train"])
    if strangers := [name for name in test if name not in train]:
        raise InputError(f"{test_folder} has the class {strangers[0]!r}, which train/ lacks")
    return Data(folder.name, tuple(train), _split(test, list(train)), _split(train, list(train)))


def read_label_file(path: Path) -> Data:
    """Labels that are all whole numbers are the classes' own numbers."""
    found = read_labels(path, _images_under(path.parent, ()))
    test, training = found["val"] or found["test"], found["train"]
    if not test:
        raise InputError(f"{path} has no val or test rows to evaluate on")
    for image in sorted(test.keys() & training.keys()):
        raise InputError(f"{path} has {image.name!r} both to train and to evaluate on")
    classes = sorted({*(training or test).values()})
    for label in sorted(set(test.values()).difference(classes)):
        raise InputError(f"{path} has the class {label!r}, which its train rows lack")
    numbered = all(
        name.isdecimal() and len(name) < 10 and int(name) < MAX_CLASSES for name in classes
    )
    classes.sort(key=int if numbered else str)
    place = {name: i for i, name in enumerate(classes)}

    def split(labels: dict[Path, str]) -> Split:
        images = sorted(labels, key=lambda image: (place[labels[image]], image))
        return Split(np.array(images, object), np.array([place[labels[i]] for i in images]))

    train = split(training) if training else None
    return Data(path.parent.name, tuple(classes), split(test), train, numbered=numbered)


def open_image(path: Path, decode: bool = True) -> Image.Image:
    """The image in RGB, or just its header."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels")
            if not decode:
                return image
            if image.mode.startswith("I;16"):  # Pillow would clip these to 255
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path} ({first_line(error)})") from None


def _visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in _SYSTEM_NAMES


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _visible(path.name))


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    found = {comparable(path.name): _images_under(path, ()) for path in _subfolders(folder)}
    if not any(found.values()):
        raise InputError(
            f"{folder} holds no data set: expected a subfolder of images for each class, "
            "a label file in CSV, MNIST's IDX files, or CIFAR's unpacked batches"
        )
    return found


def _images_under(folder: Path, parents: tuple[Path, ...]) -> list[Path]:
    real = folder.resolve()
    if real in parents:  # a link that loops
        return []
    images = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _visible(entry.name) and entry.is_dir():
            images += _images_under(Path(entry), (*parents, real))
        elif _visible(entry.name) and entry.name.lower().endswith(EXTENSIONS):
            images.append(Path(entry))
    return images


def _split(files: dict[str, list[Path]], classes: list[str]) -> Split:
    paths = np.array([path for paths in files.values() for path in paths], dtype=object)
    counts = [len(paths) for paths in files.values()]
    return Split(paths, np.repeat([classes.index(name) for name in files], counts))
