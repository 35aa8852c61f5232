"""Finds the shards that a folder, a file or a pattern means, and the split that each is in."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from mpbench.data.image_files import files_under, is_image
from mpbench.data.splits import Role, folder_name, role_of, role_within
from mpbench.data.tables import read_text
from mpbench.data.tar_shards import TAR_SUFFIXES
from mpbench.errors import InputError, first_line

SHARD_SUFFIXES = (*TAR_SUFFIXES, ".parquet")

_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{}]*,[^{}]*))\}")
_NUMBER_OF_TOTAL = re.compile(r"-\d+-of-(\d+).*")
_MAX_EXPANSIONS = 100_000
_MAX_BRACES = 10
_MAX_ILLUSTRATIONS = 5  # image files that a folder of shards may have, as for its README

Splits = dict[Role | None, list[Path]]  # None has the shards that are named for no split


@dataclass(frozen=True)
class ShardFiles:
    """A data set's shards."""

    name: str
    splits: Splits
    # If the user picked these very files, they are evaluated even if they are named for training.
    is_picked: bool = False
    lengths: dict[Path, int] = field(default_factory=dict)  # as `_info.json` gives them
    class_names: tuple[str, ...] = ()  # as `classnames.txt` or a data set's card gives them
    is_parquet: bool = False


def find_shards(path: Path) -> ShardFiles | None:
    """Finds the shards in a folder, or those of a file's name or a pattern, or gives None.

    Raises:
        InputError: Some are missing, or they belong to several data sets.
    """
    if path.is_dir():
        paths = _shards_in(path)
        return _described(path, paths, is_picked=False) if paths else None
    if path.exists():
        return _described(path.parent, [path], is_picked=True) if _is_shard(path.name) else None
    if not re.search(r"[*?\[{]", str(path)):
        return None
    paths = _matches(str(path))
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    return _described(folder, paths, is_picked=True)


def _is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def _shards_in(folder: Path) -> list[Path]:
    """Lists the shards at any depth. There are none in a folder of unpacked images."""
    shards = []
    images = []
    for path in files_under(folder):
        if _is_shard(path.name):
            shards.append(path)
        elif is_image(path.name):
            images.append(path)
            subfolders = {image.parent for image in images} - {folder}
            if len(images) > _MAX_ILLUSTRATIONS or len(subfolders) > 1:
                return []
    return shards


def _matches(pattern: str) -> list[Path]:
    expansions = list(islice(_expand_braces(pattern), _MAX_EXPANSIONS + 1))
    if len(expansions) > _MAX_EXPANSIONS:
        raise InputError(f"{pattern} names over {_MAX_EXPANSIONS:,} shards")
    paths = set()
    for expansion in expansions:
        names = [expansion] if os.path.isfile(expansion) else glob.glob(expansion, recursive=True)
        shards = [Path(name).absolute() for name in names if _is_shard(name)]
        if not shards:
            raise InputError(f"no tar or Parquet file matches {expansion}")
        paths.update(shards)
    return sorted(paths)


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expands `{00..63}` and `{train,val}`, as a shell does."""
    if pattern.count("{") > _MAX_BRACES:
        raise InputError(f"{pattern[:80]} has over {_MAX_BRACES} pairs of braces")
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    first, last, listed = match.groups()
    if listed:
        choices = iter(listed.split(","))
    else:
        low, high = sorted((int(first), int(last)))
        width = min(len(first), len(last))
        choices = (str(number).zfill(width) for number in range(low, high + 1))
    for choice in choices:
        yield from _expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])


def _described(folder: Path, paths: list[Path], is_picked: bool) -> ShardFiles:
    """Sorts shards into splits, and reads the files that describe them."""
    kinds = {path.suffix.lower() == ".parquet" for path in paths}
    if len(kinds) > 1:
        raise InputError(f"{folder} has both tar and Parquet files; give a pattern for one kind")
    listed = _read_info(folder)
    listed_roles = {path: role for role in listed for path in listed[role]}
    splits: Splits = defaultdict(list)
    for path in paths:
        splits[listed_roles.get(path) or _role_by_name(path.relative_to(folder))].append(path)
    if is_picked and None in splits and len(splits) > 1:
        raise InputError(f"{splits[None][0]} is named for no split, as the other shards are")
    if not is_picked:
        for role in splits.keys() & {"train", evaluated_role(splits)}:
            _check_is_whole(splits[role], list(listed.get(role, {})), is_split=role is not None)
    lengths = {path: length for shards in listed.values() for path, length in shards.items()}
    name = folder_name(folder)
    return ShardFiles(name, dict(splits), is_picked, lengths, _read_names(folder), kinds.pop())


def evaluated_role(splits: Splits) -> Role | None:
    """Gives the split to evaluate on, or None if there is neither val nor test."""
    if "val" in splits:
        return "val"
    return "test" if "test" in splits else None


def _role_by_name(path: Path) -> Role | None:
    """Gives the split that a shard's folders name, outermost first, or else its own name."""
    return next(filter(None, map(role_within, path.parts)), None)


def _check_is_whole(paths: list[Path], listed: list[Path], is_split: bool) -> None:
    """Refuses a split that lacks some of its shards, or that has those of two data sets."""
    first = paths[0]
    for path in paths:
        if path.parent != first.parent or (is_split and _series(path) != _series(first)):
            raise InputError(
                f"{first} and {path} may be of different data sets; "
                "give the folder of one, or a pattern for the shards that you mean"
            )
    remedy = f"download the rest, or give a pattern such as '{first.parent / _series(first)}'"
    if missing := sorted(set(listed) - set(paths)):
        raise InputError(f"{missing[0]} is missing, though _info.json lists it; {remedy}")
    numbered = _NUMBER_OF_TOTAL.search(first.name)
    if numbered and int(numbered[1]) != len(paths):
        raise InputError(
            f"{first.parent} has {len(paths)} of the {int(numbered[1])} shards like {first.name}; "
            f"{remedy}"
        )


def _series(path: Path) -> str:
    """Gives the pattern of a shard's name, with a star for each number."""
    return re.sub(r"\d+", "*", _NUMBER_OF_TOTAL.sub("-*", path.name))


def _read_info(folder: Path) -> dict[Role | None, dict[Path, int]]:
    """Reads each split's shards and their lengths from timm's `_info.json`, if there is one."""
    path = folder / "_info.json"
    if not path.is_file():
        return {}
    text = read_text(path)
    listed: dict[Role | None, dict[Path, int]] = {}
    try:
        for name, split in json.loads(text)["splits"].items():
            # A split with an `alt_label` is the same shards again, under other classes.
            if role_of(name) and not split.get("alt_label"):
                pairs = zip(split["filenames"], split["shard_lengths"], strict=True)
                listed[role_of(name)] = {folder / file: int(length) for file, length in pairs}
    except (ValueError, OverflowError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} does not list shards as timm's do ({first_line(error)})"
        ) from None
    return listed


def _read_names(folder: Path) -> tuple[str, ...]:
    path = folder / "classnames.txt"
    if not path.is_file():
        return ()
    return tuple(line.strip() for line in read_text(path).splitlines() if line.strip())
