"""Label files for a flat folder of images, and class maps."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpbench.errors import InputError, nearest
from mpbench.zoo.data import TEST_NAMES, Data, Split

MAX_FILE_BYTES = 256 * 2**20
MAX_CLASSES = 10**6

_LABEL_HEADING = re.compile(r"(label|class|category|target|synset|wnid)(e?s|[ _-]?(id|name))?")
_SPLIT_HEADINGS = ("split", "set", "subset")
_NUMBER = re.compile(r"\+?\d{1,9}([.,]0*|(\.\d+)?[eE]\+\d{1,2})?")

Rows = list[tuple[int, list[str]]]  # with their line numbers


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8; save it as that")
    return text


def comparable(name: str) -> str:
    """macOS stores an accent apart from its letter, and editors store the two as one."""
    return unicodedata.normalize("NFC", name).strip()


def read_labels(path: Path, images: list[Path]) -> dict[str, dict[Path, str]]:
    """The label of each image that the file names, in the splits train, val and test."""
    finder, text = _Finder(path.parent, images), read_text(path)
    tables = (_table(path, text, delimiter, finder) for delimiter in ",;\t| ")
    rows, column = max(tables, key=lambda table: _fit(finder, table))
    first = next((i for i, (_, row) in enumerate(rows) if finder.names(_cell(row, column))), None)
    if first is None:
        raise InputError(f"no column of {path} names the images in {path.parent}")
    headings = [cell.lower() for cell in rows[first - 1][1]] if first else []
    split = next((i for i, heading in enumerate(headings) if heading in _SPLIT_HEADINGS), None)
    label = _label_column(path, rows[first:], headings, {column, split})
    found: dict[str, dict[Path, str]] = {"train": {}, "val": {}, "test": {}}
    lines: dict[str, int] = {}  # where each label first appears
    for line, row in rows[first:]:
        name, value = _cell(row, column), _number_or_name(_cell(row, label))
        part = "test" if split is None else _cell(row, split).lower()
        image, where = finder.find(name), f"{path}, line {line}"
        if image is None:
            raise InputError(f"{where}: there is no single image {name!r}{finder.hint(name)}")
        if not value:
            raise InputError(f"{where}: {name!r} has no label")
        if part not in ("train", *TEST_NAMES):
            raise InputError(f"{where}: the split is train, val or test, not {part!r}")
        if found[part if part in found else "val"].setdefault(image, value) != value:
            raise InputError(f"{where}: {name!r} has two labels")
        lines.setdefault(value, line)
    _check_spellings(path, lines)
    return found


def _check_spellings(path: Path, lines: dict[str, int]) -> None:
    """A slip in one cell would otherwise make a class of its own."""
    seen: dict[str, str] = {}
    numbers = sum(map(str.isdecimal, lines))
    for label, line in lines.items():
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if len(label) > 1 and seen.setdefault(plain, label) != label:  # 'a' and 'A' may differ
            raise InputError(f"{path}, line {line}: {label!r} is {seen[plain]!r} spelled otherwise")
        if 0 < len(lines) - numbers < numbers / 2 and not label.isdecimal():
            raise InputError(
                f"{path}, line {line}: {label!r} is no number, and the other labels are"
            )


class _Finder:
    """Finds an image by its path from the label file, or by its name with or without a suffix."""

    def __init__(self, folder: Path, images: list[Path]) -> None:
        self._images: dict[str, Path | None] = {}  # None where a name is not one image's alone
        for image in images:
            inside = image.relative_to(folder)
            for name in {
                inside.as_posix(),
                inside.with_suffix("").as_posix(),
                image.name,
                image.stem,
            }:
                for key in {comparable(name), comparable(name).lower()}:
                    self._images[key] = image if self._images.get(key, image) == image else None
        self._folder = folder
        self._suffixes = tuple({image.suffix.lower() for image in images})

    def find(self, name: str) -> Path | None:
        name = name.replace("\\", "/").removeprefix("./")
        for spelling in (name, name.lower()):
            if spelling in self._images:
                return self._images[spelling]
        # A path from further up, as written on another machine.
        image = self._images.get(name.rpartition("/")[2])
        inside = image and comparable(image.relative_to(self._folder).as_posix())
        return image if name.endswith(f"/{inside}") else None

    def names(self, cell: str) -> bool:
        """Whether a cell means an image, so that a missing one is not taken for a heading."""
        return self.find(cell) is not None or cell.lower().endswith(self._suffixes)

    def hint(self, name: str) -> str:
        return nearest(name, list(self._images)[:5000])


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _table(path: Path, text: str, delimiter: str, finder: _Finder) -> tuple[Rows, int]:
    """The rows under one delimiter, and the column that most often names an image."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, list(map(comparable, row))) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    rows = [
        (line, row)
        for line, row in numbered
        if any(row) and (not row[0].startswith("#") or any(map(finder.find, row)))
    ]
    votes = Counter[int]()
    for _, row in rows[:200]:
        # A bare number may be a label as well as a file's name, so a full name counts for more.
        votes.update({i: 1 + ("." in cell) for i, cell in enumerate(row) if finder.find(cell)})
    return rows, max(sorted(votes), key=votes.__getitem__, default=0)


def _fit(finder: _Finder, table: tuple[Rows, int]) -> int:
    rows, column = table
    return sum(len(row) > 1 and bool(finder.find(_cell(row, column))) for _, row in rows[:200])


def _label_column(path: Path, rows: Rows, headings: list[str], taken: set[int | None]) -> int:
    filled = {i for _, row in rows for i, cell in enumerate(row) if cell} - taken
    headed = [i for i in filled if _LABEL_HEADING.fullmatch(_cell(headings, i))]
    choices = headed or sorted(filled)
    if len(choices) != 1:
        cause = "several columns that could be labels" if choices else "no labels"
        raise InputError(f"{path} has {cause}; head exactly one column 'label'")
    for line, row in rows if headed else ():
        if any(row[len(headings) :]):
            raise InputError(f"{path}, line {line}: more cells than headings; quote its commas")
    return choices[0]


def _number_or_name(label: str) -> str:
    """Spreadsheets and data frames write the class 3 as 3.0."""
    number = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None
    return str(int(number)) if number is not None and number.is_integer() else label


def apply_class_map(data: Data, path: Path) -> Data:
    """Numbers the classes as the file does, which is as the model's outputs are."""
    if not path.is_file():
        raise InputError(f"there is no class map {str(path)!r}")
    numbers = _class_numbers(path)
    used = {int(i) for part in (data.test, data.train) if part for i in np.unique(part.labels)}
    places = np.zeros(len(data.classes), np.int64)
    for i in sorted(used):
        name = comparable(data.classes[i])
        if name not in numbers:
            raise InputError(f"{path} lacks the class {name!r}{nearest(name, numbers, 0.5)}")
        places[i] = numbers[name]
    names = {number: name for name, number in reversed(numbers.items())}
    classes = tuple(names.get(i, f"unused {i}") for i in range(max(names) + 1))
    test, train = (s and Split(s.images, places[s.labels]) for s in (data.test, data.train))
    assert test is not None
    return replace(data, classes=classes, test=test, train=train, mapped=True, numbered=False)


def _class_numbers(path: Path) -> dict[str, int]:
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            saved = json.loads(text)
            listed = enumerate(saved) if isinstance(saved, list) else map(reversed, saved.items())
            pairs = [(comparable(str(name)), int(number)) for number, name in listed]
        except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise InputError(
                f"{path} is no list of names, nor a map of names to numbers ({error})"
            ) from None
    else:
        lines = filter(None, map(comparable, text.splitlines()))
        pairs = [(name, number) for number, name in enumerate(lines)]
    for name, count in Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise InputError(f"{path} has the class {name!r} twice")
    if not pairs or not all(0 <= number < MAX_CLASSES for _, number in pairs):
        raise InputError(f"{path} must number its classes from 0 to under {MAX_CLASSES:,}")
    return dict(pairs)
