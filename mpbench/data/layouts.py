"""Reads data sets of image files: folders of classes, folders of splits, and label files.

These look like `cat/1.jpg`, like `train/cat/1.jpg` beside `val/cat/2.jpg`, and like a `labels.csv`
with rows such as `1.jpg,cat`.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mpbench.data.dataset import Data, Split, is_synset
from mpbench.data.image_files import entries_in, images_under, is_image, subfolders_of
from mpbench.data.image_index import comparable
from mpbench.data.labels import Labels, SplitLabels, check_agreement, is_class_number, read_labels
from mpbench.data.splits import Role, folder_name, role_of, role_within
from mpbench.errors import InputError

LABEL_SUFFIXES = (".csv", ".tsv")
_LABEL_FILE_WORDS = ("annotations", "labels")  # mark a .txt file as more than a note


def read_folder(folder: Path) -> Data:
    """Reads a folder of classes or of labelled images, or one that holds splits of those kinds.

    Raises:
        InputError: The folder is none of these, or could be read in more than one way.
    """
    splits = _split_folders(folder)
    if not splits:
        return _read_unsplit(folder)
    if _needs_label_file(folder, splits):
        return _read_sole_label_file(folder)
    test_folder = splits.get("val") or splits.get("test")
    if test_folder is None:
        raise InputError(
            f"{folder} has {splits['train'].name}/ but no val/ or test/ to evaluate on"
        )
    data = _read_unsplit(test_folder)
    if "train" in splits:
        data = _joined(folder.name, data, _read_unsplit(splits["train"]))
    for table in _label_files(folder):
        check_agreement(table, images_under(folder), _labels_of(data))
    return data


def read_label_file(path: Path) -> Data:
    """Reads a table of file names and labels.

    If all the labels are whole numbers, they are the numbers of the model's outputs.

    Raises:
        InputError: The table is malformed, or has nothing to evaluate on.
    """
    labels = read_labels(path, images_under(path.parent))
    if not labels.test:
        raise InputError(f"{path} names only training images, and none in val or test")
    if shared := labels.test.keys() & labels.train.keys():
        raise InputError(f"{path} has {min(shared).name!r} both to train and to evaluate on")
    classes = {*labels.test.values(), *labels.train.values()}
    in_order = SplitLabels(dict(sorted(labels.test.items())), dict(sorted(labels.train.items())))
    numbered = all(map(is_class_number, classes))
    return _assemble(folder_name(path.parent), classes, in_order, numbered)


def _assemble(name: str, class_names: Iterable[str], labels: SplitLabels, numbered: bool) -> Data:
    classes = sorted(class_names, key=int if numbered else str)
    test = _split_of(labels.test, classes)
    train = _split_of(labels.train, classes) if labels.train else None
    return Data(name, tuple(classes), test, train, numbered=numbered)


def _split_of(labels: Labels, classes: list[str]) -> Split:
    index_of = {name: index for index, name in enumerate(classes)}
    images = sorted(labels, key=lambda image: index_of[labels[image]])
    indices = [index_of[labels[image]] for image in images]
    return Split(np.array(images, dtype=object), np.array(indices))


def _joined(name: str, evaluated: Data, training: Data) -> Data:
    """Makes one data set of two that were each read from a split's folder."""
    classes = dict.fromkeys(training.classes + evaluated.classes)
    # A folder that is read alone has all its images in `test`, even the training folder.
    labels = SplitLabels(test=_labels_of(evaluated).test, train=_labels_of(training).test)
    return _assemble(name, classes, labels, training.numbered and evaluated.numbered)


def _labels_of(data: Data) -> SplitLabels:
    def labels_in(split: Split) -> Labels:
        pairs = zip(split.images, split.labels, strict=True)
        return {image: data.classes[label] for image, label in pairs}

    return SplitLabels(labels_in(data.test), labels_in(data.train) if data.train else {})


def _split_folders(folder: Path) -> dict[Role, Path]:
    """Finds the subfolder of each split. There are none if the subfolders are classes.

    A name alone cannot tell, since `train` and `test_tube` may be the names of classes.
    """
    named: dict[Role, list[Path]] = {}  # as train/ is
    hinted: dict[Role, list[Path]] = {}  # as seg_train/ is
    for path in subfolders_of(folder):
        if role := role_of(path.name):
            named.setdefault(role, []).append(path)
        elif (role := role_within(path.name)) and _holds_classes(path):
            hinted.setdefault(role, []).append(path)
    if list(named) == ["train"] and not hinted and not _holds_classes(named["train"][0]):
        return {}  # train/ holds pictures of trains
    if not named and len(hinted) == 1:
        (paths,) = hinted.values()
        raise InputError(
            f"{paths[0]} could be a split or a class; give it as --data, or put its images "
            "directly inside it"
        )
    candidates = hinted | named
    for paths in candidates.values():
        if len(paths) > 1:
            raise InputError(
                f"{folder} has both {paths[0].name}/ and {paths[1].name}/; "
                "give --data one of them, or a folder with one of each split"
            )
    return {role: paths[0] for role, paths in candidates.items()}


def _holds_classes(folder: Path) -> bool:
    """Tells whether a folder has subfolders, and no images directly inside it."""
    return bool(subfolders_of(folder) and not _has_loose_images(folder))


def _has_loose_images(folder: Path) -> bool:
    return any(is_image(path.name) for path in entries_in(folder))


def _needs_label_file(folder: Path, splits: dict[Role, Path]) -> bool:
    """Tells whether the splits are flat folders, whose labels are in a file beside them."""
    return bool(_label_files(folder)) and not any(
        subfolders_of(path) or _label_files(path) for path in splits.values()
    )


def _label_files(folder: Path) -> list[Path]:
    """Lists a folder's CSV and TSV files, or else its text files named like `val_labels.txt`."""
    files = [path for path in entries_in(folder) if path.is_file()]
    if (folder / "records").is_dir():  # mpbench has written its results into this folder too
        files = [path for path in files if path.name != "results.csv"]
    tables = [path for path in files if path.suffix.lower() in LABEL_SUFFIXES]
    texts = [path for path in files if path.suffix.lower() == ".txt"]
    return tables or [path for path in texts if path.stem.lower().endswith(_LABEL_FILE_WORDS)]


def _read_sole_label_file(folder: Path) -> Data:
    tables = _label_files(folder)
    if len(tables) > 1:
        likeliest = next((path for path in tables if role_within(path.stem) == "val"), tables[-1])
        raise InputError(f"{folder} has several label files; give one, as in --data {likeliest}")
    return read_label_file(tables[0])


def _read_unsplit(folder: Path) -> Data:
    """Reads a folder of classes, or one whose label file gives the classes."""
    images = {path: images_under(path) for path in subfolders_of(folder)}
    filled = [path for path in images if images[path]]
    tables = _label_files(folder)
    # One subfolder, such as images/, is no set of classes.
    if tables and (len(filled) < 2 or all(role_within(path.name) for path in filled)):
        return _read_sole_label_file(folder)
    if not filled and _has_loose_images(folder):
        raise InputError(
            f"the images in {folder} have no labels: put them in a subfolder for each class, "
            "or add a labels.csv of file names and labels"
        )
    if not filled:
        raise InputError(
            f"{folder} holds no data set: expected a subfolder of images for each class, "
            "a label file in CSV, tar or Parquet shards, MNIST's IDX files, or CIFAR's unpacked "
            "batches; an .npz file is given by its own name"
        )
    classes = [comparable(path.name) for path in filled]
    if not all(map(is_synset, classes)):
        _check_are_classes(filled)
        # An empty folder is a class, so that later classes keep their numbers. A folder that holds
        # only other files, such as results, is not.
        classes += [comparable(path.name) for path in images if not entries_in(path)]
    labels = {image: comparable(path.name) for path in filled for image in images[path]}
    by_folder = SplitLabels(test=labels, train={})
    for table in tables:
        check_agreement(table, list(labels), by_folder)
    return _assemble(folder.name, set(classes), by_folder, numbered=False)


def _check_are_classes(folders: list[Path]) -> None:
    """Refuses folders that all hold the same subfolders, as splits under other names do."""
    if any(map(_has_loose_images, folders)):
        return
    subfolder_names = [{path.name for path in subfolders_of(folder)} for folder in folders]
    inner = set.intersection(*subfolder_names)
    if len(inner) > 1:
        outer_names = ", ".join(f"{folder.name}/" for folder in folders[:3])
        inner_names = ", ".join(f"{name}/" for name in sorted(inner)[:3])
        raise InputError(
            f"in {folders[0].parent}, the classes could be {outer_names} or else {inner_names}; "
            "name the splits train/ and val/, or give --data one split or a label file"
        )
