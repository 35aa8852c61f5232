"""Fetches the shards of a Hugging Face data set by its name, through the `datasets` library.

A name is `hf:OWNER/NAME`, then perhaps `/SUBSET`, and then perhaps `:SPLIT` or `:SPLIT+SPLIT`.
"""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mpbench.data.class_names import LABEL_KEYS
from mpbench.data.shard_files import ShardFiles, Splits
from mpbench.data.splits import Role, role_of
from mpbench.errors import InputError, first_line, nearest

HUB_PREFIXES = ("hf:", "hfds/")  # the second is timm's
MAX_UNASKED_BYTES = 4 * 2**30  # of a training split that the name does not ask for

_NAME = re.compile(
    r"(?:hf:|hfds/)(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>[\w.-]+))?"
    r"(?::(?P<splits>[\w.]+(?:\+[\w.]+)?))?"
)
_FIRST_WITHOUT_SCRIPTS = 4  # earlier releases of `datasets` may run a data set's own code

Urls = dict[str, list[str]]  # by the split's name


def fetch_shards(name: str, to_calibrate: bool = False) -> ShardFiles:
    """Downloads the splits that a run uses into Hugging Face's cache, unless they are there.

    Args:
        name: What `--data` takes.
        to_calibrate: Whether only a sample of one split is needed.

    Raises:
        InputError: The data set cannot be fetched, or is not stored as shards.
    """
    match = _NAME.fullmatch(name)
    if match is None:
        raise InputError(f"{name!r} is not of the form hf:OWNER/NAME[/SUBSET][:SPLIT[+SPLIT]]")
    _check_installed()
    import datasets

    with _reporting_failure(name):
        builder = datasets.load_dataset_builder(match["repository"], match["subset"])
    if builder.name not in ("parquet", "webdataset"):
        raise InputError(
            f"{name} cannot be had as Parquet or WebDataset shards; download it with "
            f"'hf download --repo-type dataset {match['repository']}', and give its folder"
        )
    urls = {str(split): list(files) for split, files in builder.config.data_files.items()}
    roles = _asked_splits(name, match["splits"], urls) if match["splits"] else _usual_splits(urls)
    if not roles or (list(roles) == ["train"] and not to_calibrate):
        raise InputError(
            f"{name} has no val or test split; name one to evaluate on, as in "
            f"{name}:{list(urls)[-1]}"
        )
    chosen = {role: urls[split] for role, split in roles.items()}
    if to_calibrate:
        files = chosen.get("train") or chosen["val"]
        chosen = {"train": files[:: math.ceil(_size_of(name, files) / MAX_UNASKED_BYTES) or 1]}
    elif not match["splits"] and _size_of(name, chosen.get("train", [])) > MAX_UNASKED_BYTES:
        del chosen["train"]
        print(
            f"The training split of {name} is large, and is not fetched. To train or calibrate on "
            f"it, give {name}:{roles['train']}+{roles['val']}",
            file=sys.stderr,
        )
    with _reporting_failure(name):
        fetched = datasets.DownloadManager(record_checksums=False).download(chosen)
    splits: Splits = {role: [Path(path) for path in paths] for role, paths in fetched.items()}
    names = _class_names(builder.info.features or {})
    return ShardFiles(name, splits, class_names=names, is_parquet=builder.name == "parquet")


def _class_names(features: dict[str, Any]) -> tuple[str, ...]:
    """Gives the names in the data set's card, for shards that have none of their own."""
    labels = next((features[key] for key in LABEL_KEYS if key in features), None)
    return tuple(getattr(labels, "names", ()))


def _check_installed() -> None:
    if not find_spec("datasets") or int(version("datasets").split(".")[0]) < _FIRST_WITHOUT_SCRIPTS:
        raise InputError(
            f"data sets by name need datasets {_FIRST_WITHOUT_SCRIPTS} or later: "
            "pip install 'mpbench[hf]'"
        )


@contextmanager
def _reporting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library and its HTTP client have no common base
        raise InputError(f"cannot fetch {name} ({first_line(error)})") from None


def _usual_splits(urls: Urls) -> dict[Role, str]:
    """Names the split to train on, and as `val` the one to evaluate on."""
    named = {role_of(split): split for split in reversed(urls)}
    roles: dict[Role, str] = {}
    if "train" in named:
        roles["train"] = named["train"]
    if evaluated := named.get("val") or named.get("test"):
        roles["val"] = evaluated
    return roles


def _asked_splits(name: str, text: str, urls: Urls) -> dict[Role, str]:
    """Reads `A+B`, where A is trained on and B is evaluated, or `B` alone."""
    splits = text.split("+")
    for split in splits:
        if split not in urls:
            raise InputError(f"{name} has no split {split!r}{nearest(split, urls)}")
    if len(splits) == 1:
        return {"val": splits[0]}
    if role_of(splits[1]) == "train":
        splits.reverse()
    return {"train": splits[0], "val": splits[1]}


def _size_of(name: str, urls: list[str]) -> int:
    """Estimates the bytes of a split from its first shard."""
    import fsspec

    if not urls:
        return 0
    with _reporting_failure(name):
        file_system, path = fsspec.core.url_to_fs(urls[0])
        return file_system.size(path) * len(urls)
