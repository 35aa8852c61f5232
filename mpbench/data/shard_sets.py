"""Makes a data set of shards, in the order that the same images have in folders of classes."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mpbench.data.class_names import imagenet_synsets
from mpbench.data.dataset import Data, Indices, Split, is_synset
from mpbench.data.image_index import comparable
from mpbench.data.labels import is_class_number
from mpbench.data.shard_files import ShardFiles, evaluated_role
from mpbench.data.shards import PackedImage, Shard
from mpbench.data.tar_shards import TarShard
from mpbench.data.workers import decoding_threads
from mpbench.errors import InputError

_ANNOUNCED_BYTES = 2**30


@dataclass(frozen=True)
class OrderedData(Data):
    """A data set whose own files put its classes in the order of a model's outputs."""


@dataclass(frozen=True)
class _Classes:
    names: list[str]
    index_of: dict[str, int]  # by the label as it is stored
    is_ordered: bool = False
    is_numbered: bool = False


def read_shards(files: ShardFiles) -> Data:
    """Reads labelled shards.

    Raises:
        InputError: A shard is damaged or lacks labels, or there is no split to evaluate on.
    """
    test_paths, train_paths = _paths_to_use(files)
    test_shards = _opened(files, test_paths)
    train_shards = _opened(files, train_paths)
    for shards in (test_shards, train_shards):  # the small split first, so that it fails early
        _index(files, shards)
        _check_are_labelled(shards)
    classes = _classes_of(files, test_shards + train_shards)
    test = _split_of(test_shards, classes.index_of)
    train = _split_of(train_shards, classes.index_of) if train_shards else None
    kind = OrderedData if classes.is_ordered else Data
    return kind(files.name, tuple(classes.names), test, train, numbered=classes.is_numbered)


def read_calibration_shards(files: ShardFiles) -> Split:
    """Reads the training shards, or else the evaluated ones. Any labels only spread a sample."""
    shards = _opened(files, files.splits.get("train") or files.splits[evaluated_role(files.splits)])
    _index(files, shards)
    labels = _labels_in(shards)
    if "" in labels:
        return _split_of(shards, dict.fromkeys(labels, 0))
    return _split_of(shards, _classes_of(files, shards).index_of)


def _paths_to_use(files: ShardFiles) -> tuple[list[Path], list[Path]]:
    """Gives the shards to evaluate on, and those to train on."""
    role = evaluated_role(files.splits)
    training = files.splits.get("train", [])
    if role or not training:
        return files.splits[role], training
    if files.is_picked:
        return training, []
    raise InputError(
        f"{files.name} has training shards such as {training[0].name}, but none for val or test; "
        "give a pattern for the shards to evaluate on"
    )


def _opened(files: ShardFiles, paths: list[Path]) -> list[Shard]:
    if not files.is_parquet:
        return [TarShard(path) for path in paths]
    if not find_spec("pyarrow"):
        raise InputError("Parquet files need pyarrow: pip install 'mpbench[parquet]'")
    from mpbench.data.parquet_shards import ParquetShard

    return [ParquetShard(path) for path in paths]


def _index(files: ShardFiles, shards: list[Shard]) -> None:
    """Indexes the shards that are new, and checks how many images they have."""
    new_shards = [shard for shard in shards if not shard.is_indexed]
    byte_count = sum(shard.path.stat().st_size for shard in new_shards)
    if byte_count > _ANNOUNCED_BYTES:
        print(f"Indexing {byte_count / 2**30:.0f} GiB of {files.name}, once.", file=sys.stderr)
    with ThreadPoolExecutor(decoding_threads()) as threads:
        list(threads.map(lambda shard: len(shard.load_index()), new_shards))
    lengths = {path.absolute(): length for path, length in files.lengths.items()}
    for shard in shards:
        count = len(shard.index)
        if count != lengths.get(shard.path, count):
            raise InputError(
                f"{shard.path} has {count} images, and _info.json says {lengths[shard.path]}"
            )
    if shards and not any(len(shard.index) for shard in shards):
        raise InputError(f"{shards[0].path} holds no images; if it is an archive, unpack it")


def _check_are_labelled(shards: list[Shard]) -> None:
    for shard in shards:
        unlabelled = np.flatnonzero(shard.index.labels == b"")
        if len(unlabelled):
            remedy = "each row needs one class, from 0, in a column named 'label'"
            if isinstance(shard, TarShard):
                remedy = (
                    "each image needs one class in a .cls file, or as 'label' in a .json file, "
                    "and an archive of folders must be unpacked"
                )
            raise InputError(f"{PackedImage(shard, int(unlabelled[0]))} has no label; {remedy}")


def _labels_in(shards: list[Shard]) -> set[str]:
    return {label.decode() for shard in shards for label in np.unique(shard.index.labels)}


def _classes_of(files: ShardFiles, shards: list[Shard]) -> _Classes:
    """Names the classes. Numbers take the names that the files list, or the images' synsets."""
    labels = _labels_in(shards)
    if not all(map(is_class_number, labels)):
        stored = sorted(labels)
        return _Classes(imagenet_synsets(stored) or stored, _positions(stored))
    numbers = sorted(labels, key=int)
    names = _listed_names(files, shards)
    if not names:
        synsets = _synsets_of(shards, numbers)
        is_whole = len(numbers) == int(numbers[-1]) + 1
        return _Classes(synsets or numbers, _positions(numbers), is_whole, not synsets)
    if int(numbers[-1]) >= len(names):
        raise InputError(f"{files.name} has the label {numbers[-1]}, and {len(names)} class names")
    names = imagenet_synsets(names) or _made_distinct(names)
    if all(map(is_synset, names)) and len(numbers) < len(names):
        # As with folders, a synset needs no other classes to keep its output.
        return _Classes([names[int(number)] for number in numbers], _positions(numbers))
    return _Classes(names, {number: int(number) for number in numbers}, is_ordered=True)


def _positions(labels: list[str]) -> dict[str, int]:
    return {label: position for position, label in enumerate(labels)}


def _listed_names(files: ShardFiles, shards: list[Shard]) -> list[str]:
    for shard in shards:
        if shard.class_names != shards[0].class_names:
            raise InputError(f"{shards[0].path} and {shard.path} name their classes differently")
    return [comparable(name) for name in shards[0].class_names or files.class_names]


def _made_distinct(names: Sequence[str]) -> list[str]:
    """Adds its number to a class that has a namesake, since weights record classes by name."""
    counts = Counter(names)
    return [f"{name} {i}" if counts[name] > 1 else name for i, name in enumerate(names)]


def _synsets_of(shards: list[Shard], labels: list[str]) -> list[str] | None:
    """Gives each label's synset, if the images' original paths pair the two one to one."""
    seen: dict[str, set[str]] = defaultdict(set)
    for shard in shards:
        pairs = zip(shard.index.labels.tolist(), shard.index.synsets.tolist(), strict=True)
        for label, synset in set(pairs):
            if synset:
                seen[label.decode()].add(synset.decode())
    if any(len(seen[label]) != 1 for label in labels):
        return None
    synsets = [seen[label].pop() for label in labels]
    return synsets if len(set(synsets)) == len(synsets) else None


def _split_of(shards: list[Shard], index_of: dict[str, int]) -> Split:
    """Sorts the images by class and then by name, whatever their order in the shards."""
    labels = np.concatenate([_class_indices(shard, index_of) for shard in shards])
    names = np.concatenate([shard.index.names for shard in shards])
    packed = (PackedImage(shard, i) for shard in shards for i in range(len(shard.index)))
    images = np.fromiter(packed, object, len(labels))
    order = np.lexsort((names, labels))
    return Split(images[order], labels[order])


def _class_indices(shard: Shard, index_of: dict[str, int]) -> Indices:
    return np.array([index_of[label.decode()] for label in shard.index.labels.tolist()], np.int64)
