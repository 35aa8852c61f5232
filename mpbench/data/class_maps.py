"""Class maps, which give the class of each of a model's outputs."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpbench.data.dataset import Data, Split, is_synset
from mpbench.data.image_index import comparable
from mpbench.data.labels import MAX_CLASSES
from mpbench.data.tables import read_text
from mpbench.errors import InputError, nearest

# Outputs and their names. An output may have several, and its first is the main one.
Names = list[tuple[int, str]]


def apply_class_map(data: Data, path: Path) -> Data:
    """Renumbers the data's labels, so that each is the output that the file gives its class.

    Names are compared in the form that `comparable` gives them. The result is marked as mapped, so
    that nothing later tries to match its classes to the outputs again.

    Raises:
        InputError: The file is malformed, or does not give a class of the data exactly one number.
    """
    numbers: dict[str, set[int]] = defaultdict(set)
    names = _read_names(path)
    for number, name in names:
        numbers[name].add(number)
    splits = [split for split in (data.test, data.train) if split]
    outputs = np.zeros(len(data.classes), np.int64)
    for index in np.unique(np.concatenate([split.labels for split in splits])):
        name = comparable(data.classes[index])
        if name not in numbers:
            raise InputError(f"{path} lacks the class {name!r}{nearest(name, numbers, 0.5)}")
        if len(numbers[name]) > 1:
            raise InputError(f"{path} has the class {name!r} twice")
        outputs[index] = min(numbers[name])
    classes = tuple(_main_names(names))
    test = Split(data.test.images, outputs[data.test.labels])
    train = Split(data.train.images, outputs[data.train.labels]) if data.train else None
    return replace(data, classes=classes, test=test, train=train, mapped=True, numbered=False)


def mapped_classes(path: Path) -> list[str]:
    """Gives the class of each output in a class map, or raises InputError if it is malformed."""
    return _main_names(_read_names(path))


def output_classes(class_map: str | None) -> tuple[str, ...]:
    """Gives the classes in the file that `--class-map` names, or none if it names no file."""
    return tuple(mapped_classes(Path(class_map).expanduser())) if class_map else ()


def _main_names(names: Names) -> list[str]:
    main_names: dict[int, str] = {}
    for number, name in names:
        main_names.setdefault(number, name)
    return [main_names.get(i, f"unused {i}") for i in range(max(main_names) + 1)]


def _read_names(path: Path) -> Names:
    if not path.is_file():
        raise InputError(f"there is no class map {str(path)!r}")
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty, and should name the classes")
    try:
        names = _names_in_json(text) if path.suffix.lower() == ".json" else _names_in_lines(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is no list of names, nor a map between names and numbers ({error})"
        ) from None
    if not names or not all(0 <= number < MAX_CLASSES for number, _ in names):
        raise InputError(f"{path} must number its classes from 0 to under {MAX_CLASSES:,}")
    return [(number, comparable(name)) for number, name in names]


def _names_in_lines(text: str) -> Names:
    lines = [line for line in map(comparable, text.splitlines()) if line]
    names = []
    for number, line in enumerate(lines):
        first_word = line.split()[0].rstrip(",")
        if is_synset(first_word):  # followed by its description, as in LOC_synset_mapping.txt
            names.append((number, first_word))
        names.append((number, line))
    return names


def _names_in_json(text: str) -> Names:
    # Objects become tuples of pairs, so that a repeated key is seen.
    contents = json.loads(text, object_pairs_hook=tuple)
    if isinstance(contents, list):
        return _with_aliases(enumerate(contents))
    if not isinstance(contents, tuple):
        raise ValueError("it holds a single value")
    pairs = dict(contents).get("id2label", contents)  # of a Hugging Face config.json
    if not isinstance(pairs, tuple):
        raise ValueError("its id2label is no map")
    return _names_in_pairs(pairs)


def _names_in_pairs(pairs: tuple[tuple[str, Any], ...]) -> Names:
    """Reads a JSON object that maps outputs to names, or names to outputs.

    `{"0": "cat"}` is the first sort and `{"cat": 0}` the second. So is `{"7": 0}`, where only the
    key is text. `{"7": "0"}` could be either, and is refused.
    """
    keys_are_numbers = all(_is_number(key) for key, _ in pairs)
    values_are_numbers = all(_is_number(value) for _, value in pairs)
    if keys_are_numbers and not values_are_numbers:
        if len({int(key) for key, _ in pairs}) < len(pairs):
            raise ValueError("it has an output twice")
        return _with_aliases((int(key), entry) for key, entry in pairs)
    for key, value in pairs:
        if not _is_number(value):
            raise ValueError(f"{key!r} has no whole number")
        if keys_are_numbers and isinstance(value, str) and int(key) != int(value):
            raise ValueError(f"either of {key!r} and {value!r} could be the name; write a list")
    return [(int(value), key) for key, value in pairs]


def _with_aliases(entries: Iterable[tuple[int, object]]) -> Names:
    names = []
    for number, entry in entries:
        names += [(number, name) for name in _aliases(entry)]
    return names


def _aliases(entry: object) -> list[str]:
    """Gives an output's names: one, or several as in `["n01440764", "tench"]`."""
    aliases = entry if isinstance(entry, list) else [entry]
    if not all(type(name) in (str, int) for name in aliases):
        raise ValueError(f"{str(entry)[:40]} is no name")
    return [str(name) for name in aliases]


def _is_number(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().isdecimal()
    return type(value) is int or (isinstance(value, float) and value.is_integer())
