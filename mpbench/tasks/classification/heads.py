"""Matches a data set's classes to a classifier's outputs, or says why that cannot be done."""

import re
from dataclasses import dataclass
from typing import Literal

from mpbench.data.dataset import Data
from mpbench.data.labels import is_class_number
from mpbench.data.shard_sets import OrderedData
from mpbench.errors import InputError
from mpbench.models.base import Model, synsets
from mpbench.models.settings import ModelSettings


@dataclass(frozen=True)
class Head:
    """A classifier's outputs, and which of them stands for each class of the data."""

    output_count: int
    class_outputs: list[int]  # the output for each class of the data
    # How each class's output was decided: stated by a label or a class map, or else guessed from
    # its folder's name, which is read as a number or sorted among the others.
    basis: Literal["stated", "folder numbers", "sorted names"] = "stated"


def fresh_head(data: Data, settings: ModelSettings) -> Head:
    """Gives the outputs of a classifier that is yet to be trained.

    Raises:
        InputError: `--num-classes` is too small for the data.
    """
    if data.numbered:
        outputs = [int(name) for name in data.classes]
    else:
        outputs = list(range(len(data.classes)))
    count = max(outputs) + 1
    if settings.num_classes and settings.num_classes < count:
        raise InputError(f"--num-classes is {settings.num_classes}, and {data.name} has {count}")
    stated = data.numbered or data.mapped or isinstance(data, OrderedData) or not data.test.in_files
    return Head(
        settings.num_classes or count, outputs, basis="stated" if stated else "sorted names"
    )


def named_head(data: Data, names: list[str], num_classes: int | None) -> Head | None:
    """Finds the data's classes among outputs that have `names`.

    A class map's order is trusted over the names. With `num_classes` and no training split, a class
    such as "3" may be the number of its output. Gives None if a class is missing, or if
    `num_classes` is not the number of names.
    """
    if num_classes not in (None, len(names)):
        return None
    if data.mapped and (len(data.classes) == len(names) or num_classes):
        fits = len(data.classes) <= len(names)
        return Head(len(names), list(range(len(data.classes)))) if fits else None
    output_of = {name: index for index, name in enumerate(names)}
    if num_classes and data.train is None:
        numbers = filter(is_class_number, data.classes)
        output_of |= {name: int(name) for name in numbers if int(name) < len(names)}
    if any(name not in output_of for name in data.classes):
        return None
    return Head(len(names), [output_of[name] for name in data.classes])


def imagenet_head(model: Model, data: Data, settings: ModelSettings) -> Head | None:
    """Finds the data's classes among those that the model's published weights would have."""
    return named_head(
        data, model.pretrained_classes or synsets("imagenet-1k"), settings.num_classes
    )


def possible_heads(data: Data, settings: ModelSettings) -> list[Head]:
    """Lists the heads that weights with no class names may have, the likeliest first.

    Folders named 2, 5 and 7 could be the outputs 0 to 2, or those three among eight outputs.
    """
    in_order = fresh_head(data, settings)
    if in_order.basis == "stated" or not all(map(is_class_number, data.classes)):
        return [in_order]
    numbers = list(map(int, data.classes))
    count = settings.num_classes or max(numbers) + 1
    if max(numbers) >= count or count == len(numbers):
        return [in_order]
    by_number = Head(count, numbers, basis="folder numbers")
    return [by_number] if settings.num_classes else [in_order, by_number]


def check_head(head: Head, data: Data) -> None:
    """Raises InputError if trained weights could have the data's classes at other outputs."""
    if head.basis == "stated":
        return
    names = list(data.classes)
    if head.basis == "folder numbers":
        width = min(map(len, names))
        names = sorted(str(number).zfill(width) for number in range(head.output_count))
    elif head.output_count != len(names):
        raise InputError(
            f"the weights have {head.output_count} outputs and {data.name} has {len(names)} "
            "classes, so which is which is unknown; give --class-map, with the class of each output"
        )
    # torchvision sorts class folders as text, and timm reads the numbers in them as numbers.
    if names != sorted(names, key=_natural_key):
        raise InputError(
            f"timm and torchvision put the classes of {data.name} in different orders; "
            "give --class-map, with the order that the weights were trained in"
        )


def is_wider_than_imagenet(names: list[str], data: Data, settings: ModelSettings) -> bool:
    """Tells whether data of ImageNet-1k's classes would be scored over more than 1000 outputs.

    `names` has the class of each output. It is False if the user chose the count with
    `--num-classes`.
    """
    imagenet = set(synsets("imagenet-1k"))
    return len(names) > len(imagenet) and not settings.num_classes and imagenet >= set(data.classes)


def check_label_space(label: str, names: list[str], data: Data, settings: ModelSettings) -> None:
    """Refuses to score ImageNet-1k over a larger head, where a broader class would often win."""
    if is_wider_than_imagenet(names, data, settings):
        raise InputError(
            f"{label} has {len(names):,} outputs, and {data.name} has ImageNet-1k's classes; "
            f"choose weights for ImageNet-1k, or give --num-classes {len(names)} to score over all"
        )


def _natural_key(name: str) -> list[str | int]:
    """Gives a key that sorts the numbers in names by value, as timm does."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]
