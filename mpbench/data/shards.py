"""Files that each hold many images, and the index by which one image is read from them."""

import hashlib
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, total_ordering
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mpbench.errors import InputError
from mpbench.files import cache_dir, replacing

IN_PLACE = -1  # the block of an image whose bytes lie in the shard as they are

_INDEX_VERSION = 1  # part of an index's name, so that an older one is made again
_LFS_POINTER_START = b"version https://git-lfs"
_SPARE_DISK_BYTES = 2**28
_unpacking = threading.Lock()


def cached_path(source: Path, suffix: str) -> Path:
    """Names a file in the cache for what is made from `source`. Editing that changes the name."""
    stat = source.stat()
    state = (_INDEX_VERSION, source.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return cache_dir() / "shards" / f"{hashlib.sha256(repr(state).encode()).hexdigest()}{suffix}"


def check_is_downloaded(path: Path) -> None:
    """Raises InputError if a file is empty, or only stands in for the real one."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER_START))
    if start == _LFS_POINTER_START:
        raise InputError(f"{path} is only a Git LFS pointer; run 'git lfs pull' in its folder")
    if not start:
        raise InputError(f"{path} is empty; download it again")


def check_room_to_unpack(source: Path, byte_count: int) -> None:
    """Raises InputError if the cache's disk cannot take this many more bytes."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(cache_dir()).free < byte_count + _SPARE_DISK_BYTES:
        raise InputError(
            f"{cache_dir()} has no room to unpack {source}; set MPBENCH_CACHE to a larger disk"
        )


@dataclass(frozen=True)
class Entry:
    """What a scan of a shard finds out about one image."""

    name: str  # of the image's file, or empty
    label: str  # as stored: a number or a name, or empty
    synset: str  # that the image's original path has, or empty
    digest: bytes
    size: int
    block: int  # the part of the shard that must be unpacked to reach it, or IN_PLACE
    offset: int  # in that part once unpacked, or in the shard


@dataclass(frozen=True)
class ShardIndex:
    """A shard's entries, with an array for each field, which takes far less memory."""

    names: NDArray[np.bytes_]
    labels: NDArray[np.bytes_]
    synsets: NDArray[np.bytes_]
    digests: NDArray[np.void]
    sizes: NDArray[np.int64]
    blocks: NDArray[np.int32]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, entries: list[Entry]) -> "ShardIndex":
        """Gathers entries."""
        return cls(
            names=_encoded(entry.name for entry in entries),
            labels=_encoded(entry.label for entry in entries),
            synsets=_encoded(entry.synset for entry in entries),
            digests=np.frombuffer(b"".join(entry.digest for entry in entries), "V32"),
            sizes=np.array([entry.size for entry in entries], np.int64),
            blocks=np.array([entry.block for entry in entries], np.int32),
            offsets=np.array([entry.offset for entry in entries], np.int64),
        )

    def __len__(self) -> int:
        return len(self.sizes)


def _encoded(texts: Iterable[str]) -> NDArray[np.bytes_]:
    return np.array([text.encode(errors="replace") for text in texts], np.bytes_)


class Shard(ABC):
    """A file of many images. It is read through once, and its index is kept in the cache.

    A block is a part that can only be read whole, such as a compressed row group. The first use of
    one unpacks its images into the cache, so that any order of reading costs the same.
    """

    class_names: tuple[str, ...] = ()  # for the labels' numbers, if the file has them

    def __init__(self, path: Path) -> None:
        check_is_downloaded(path)
        self.path = path.absolute()
        self._index_path = cached_path(path, ".npz")
        self._block_paths: dict[int, Path] = {}

    @abstractmethod
    def scan(self) -> list[Entry]:
        """Reads the whole file, or raises InputError if it is damaged."""

    @abstractmethod
    def images_in(self, block: int) -> Iterator[bytes]:
        """Gives the encoded images of a block, in the order of their entries."""

    @property
    def is_indexed(self) -> bool:
        """Whether the cache has the index, so that the file need not be read through."""
        return self._index_path.exists()

    def load_index(self) -> ShardIndex:
        """Reads the index from the cache, after making it if need be."""
        if not self.is_indexed:
            index = ShardIndex.of(self.scan())
            with replacing(self._index_path) as temporary, temporary.open("wb") as file:
                np.savez(file, **vars(index))
        with np.load(self._index_path) as arrays:
            return ShardIndex(**arrays)

    @cached_property
    def index(self) -> ShardIndex:
        """Each image's label, hash and place."""
        return self.load_index()

    def read(self, number: int) -> bytes:
        """Gives one encoded image."""
        with self._block_path(int(self.index.blocks[number])).open("rb") as file:
            file.seek(self.index.offsets[number])
            return file.read(self.index.sizes[number])

    def _block_path(self, block: int) -> Path:
        """Gives the file that a block's offsets refer to."""
        if block == IN_PLACE:
            return self.path
        with _unpacking:
            if block not in self._block_paths:
                self._block_paths[block] = self._unpack(block)
        return self._block_paths[block]

    def _unpack(self, block: int) -> Path:
        inside = self.index.blocks == block
        # Named by its contents, so that workers, later runs and copies of the shard share it.
        name = hashlib.sha256(self.index.digests[inside].tobytes()).hexdigest()
        path = self._index_path.with_name(f"{name}.images")
        if not path.exists():
            check_room_to_unpack(self.path, int(self.index.sizes[inside].sum()))
            with replacing(path) as temporary, temporary.open("wb") as file:
                file.writelines(self.images_in(block))
        return path


@total_ordering
@dataclass(frozen=True, slots=True)
class PackedImage:
    """An image in a shard, which stands wherever an image's path may."""

    shard: Shard
    number: int

    @property
    def digest(self) -> bytes:
        """The hash that the image has as a file of its own."""
        return self.shard.index.digests[self.number].tobytes()

    @property
    def size(self) -> int:
        """The number of its encoded bytes."""
        return int(self.shard.index.sizes[self.number])

    def read_bytes(self) -> bytes:
        """Gives the encoded image."""
        return self.shard.read(self.number)

    def __str__(self) -> str:
        name = self.shard.index.names[self.number].decode()
        return f"{name or f'row {self.number}'} of {self.shard.path}"

    def __lt__(self, other: "PackedImage | Path") -> bool:
        """Sorts images as they are stored, and after all paths."""
        if isinstance(other, Path):
            return False
        if self.shard is other.shard:
            return self.number < other.number
        return self.shard.path < other.shard.path
