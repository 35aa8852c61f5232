"""Keeps a `Dataset`'s samples in a temporary file, so that every format gets the same ones."""

import hashlib
import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from mpbench.api.items import Sample, sample_of
from mpbench.api.sources import Indexed, Streamed, spread_over
from mpbench.data.dataset import ReadyInput
from mpbench.data.given_targets import IF_BATCHES, Examples
from mpbench.errors import InputError, first_line
from mpbench.files import cache_dir
from mpbench.training.loop import Advance

MOST_SPARE_BYTES = 8 * 2**30  # of samples that could be read again instead
MOST_STREAMED_SAMPLES = 2_000_000

_PROBED_SAMPLES = 32
_SMALL_TARGET_BYTES = 1024  # which is always kept, so that no input is decoded for a label


@dataclass(frozen=True, slots=True)
class _Kept:
    """What is known of a sample that has been read. A position is None if it was not spooled."""

    digest: bytes
    shape: tuple[int, ...]
    input_position: int | None
    target_position: int | None
    target_size: int


class Spool:
    """The samples of one split, each as it was when it was first read.

    Samples that are the same at every reading are spooled only while there is room to spare, and
    only once they are needed if their targets are listed.

    Args:
        source: Where they come from.
        what: How messages name it, as in `data["train"]`.
        same_shape: Whether all the inputs must have one shape.
        trains: Whether it is trained on, which leaves its first draw little used.
    """

    def __init__(
        self, source: Indexed | Streamed, what: str, same_shape: bool, trains: bool = False
    ) -> None:
        self.source = source
        self.what = what
        self._same_shape = same_shape
        self._kept: dict[int, _Kept] = {}
        self._count = len(source.indices) if isinstance(source, Indexed) else 0
        self._size = 0
        self._lock = threading.RLock()  # a GPU's batches are made on another thread
        self._thread = threading.current_thread()
        self.is_random = self.is_repeatable = False
        if isinstance(source, Indexed):
            with self._naming_errors():
                self._probe(source)
        self._known_targets = source.known_targets() if isinstance(source, Indexed) else None
        rereads = isinstance(source, Indexed) and self.is_repeatable and not source.collate
        self._keeps_all = not rereads or (self.is_random and not trains)

    def __len__(self) -> int:
        return self._count

    @property
    def can_wait(self) -> bool:
        """Whether the samples can be listed without reading them."""
        return self._known_targets is not None

    @property
    def can_redraw(self) -> bool:
        """Whether its transforms are random, and seeds can repeat any draw of them."""
        has_all = isinstance(self.source, Indexed) and len(self.source.indices) == self._count
        return has_all and self.is_random and self.is_repeatable

    def read_all(self, advance: Advance) -> None:
        """Reads every sample."""
        self._count = 0
        with self._naming_errors():
            for sample in self.source:
                if self._count == MOST_STREAMED_SAMPLES and isinstance(self.source, Streamed):
                    raise InputError(f"it streams over {MOST_STREAMED_SAMPLES:,} samples")
                self._keep(self._count, sample)
                self._count += 1
                advance(1)

    def examples(self) -> Examples:
        """Gives the inputs and the targets, for a task to read."""
        inputs = np.empty(self._count, object)
        inputs[:] = [_SpooledInput(self, place) for place in range(self._count)]
        return Examples(inputs, _SpooledTargets(self))

    def redrawn(self, places: Sequence[int], draw: tuple[int, ...]) -> Examples:
        """Reads some samples in another draw of their random transforms."""
        assert isinstance(self.source, Indexed)
        with self._naming_errors():
            samples = self.source.read(places, draw)
        inputs = np.empty(len(samples), object)
        inputs[:] = [_HeldInput(sample.input) for sample in samples]
        return Examples(inputs, [sample.target for sample in samples])

    def kept(self, place: int) -> _Kept:
        """Reads a sample, unless it has been read."""
        with self._lock:
            if place not in self._kept:
                with self._naming_errors():
                    self._keep(place, self._read(place))
            return self._kept[place]

    def input(self, place: int) -> np.ndarray:
        """Gives a sample's input."""
        kept = self.kept(place)
        if kept.input_position is None:
            return self._read_again(place).input
        values = np.empty(kept.shape, np.float32)
        os.preadv(self._file.fileno(), [values.data], kept.input_position)
        return values

    def target(self, place: int) -> object:
        """Gives a sample's target."""
        if self._known_targets:
            return self._known_targets(place)
        kept = self.kept(place)
        if kept.target_position is None:
            return self._read_again(place).target
        return pickle.loads(os.pread(self._file.fileno(), kept.target_size, kept.target_position))

    def close(self) -> None:
        """Deletes the temporary file, and lets go of the `Dataset`."""
        if "_file" in vars(self):
            self._file.close()
        self.source = Streamed((), in_batches=False)
        self._known_targets = None

    def _probe(self, source: Indexed) -> None:
        """Finds whether the samples are random, and if so whether seeding repeats them."""
        if not self._count:
            return
        places = spread_over(self._count, _PROBED_SAMPLES)

        def digests(draw: tuple[int, ...]) -> list[bytes]:
            return [_digest_of(sample.input) for sample in source.read(places, draw)]

        first = digests(())
        self.is_random = digests((0,)) != first
        self.is_repeatable = not self.is_random or digests(()) == first

    def _read(self, place: int) -> Sample:
        assert isinstance(self.source, Indexed)
        if threading.current_thread() is not self._thread:  # which may be using the generators
            return sample_of(self.source.dataset[self.source.indices[place]])
        (sample,) = self.source.read([place])
        return sample

    def _read_again(self, place: int) -> Sample:
        with self._lock, self._naming_errors():
            sample = self._read(place)
            if _digest_of(sample.input) != self._kept[place].digest:
                raise InputError(f"its sample {place} changed while the suite was running")
        return sample

    def _keep(self, place: int, sample: Sample) -> None:
        shape = sample.input.shape
        if self._kept:
            first_shape = next(iter(self._kept.values())).shape
            if shape == first_shape:
                shape = first_shape  # one tuple for all
            elif self._same_shape:
                remedy = "resize them to one, or give task= if its targets are masks or boxes"
                if shape[1:] == first_shape[1:]:  # as a last, smaller batch does
                    remedy = f"{IF_BATCHES}; otherwise {remedy}"
                raise InputError(f"it has inputs of the shapes {first_shape} and {shape}; {remedy}")
        target = b"" if self._known_targets else pickle.dumps(sample.target)
        needed = self._size + sample.input.nbytes + len(target)
        is_spooled = self._keeps_all or needed <= min(MOST_SPARE_BYTES, self._room // 2)
        if is_spooled and needed > self._room:
            raise InputError(
                f"its samples need more than half of the free space in {cache_dir()}; give fewer, "
                "or set MPBENCH_CACHE to a folder on a larger disk"
            )
        keeps_target = is_spooled or len(target) <= _SMALL_TARGET_BYTES
        self._kept[place] = _Kept(
            _digest_of(sample.input),
            shape,
            input_position=self._append(sample.input.tobytes()) if is_spooled else None,
            target_position=self._append(target) if keeps_target else None,
            target_size=len(target),
        )

    def _append(self, contents: bytes) -> int:
        position = self._size
        self._file.write(contents)
        self._file.flush()
        self._size += len(contents)
        return position

    @cached_property
    def _file(self) -> IO[bytes]:
        cache_dir().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_dir())

    @cached_property
    def _room(self) -> int:
        cache_dir().mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(cache_dir()).free // 2

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"in {self.what}, {error}") from None
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"cannot read {self.what} ({first_line(error)})") from error


def _digest_of(values: np.ndarray) -> bytes:
    digest = hashlib.sha256(repr(values.shape).encode())
    digest.update(values.data)
    return digest.digest()


@dataclass(frozen=True, eq=False)
class _SpooledInput(ReadyInput):
    spool: Spool
    place: int

    @property
    def digest(self) -> bytes:
        return self.spool.kept(self.place).digest

    def load(self) -> Tensor:
        return torch.from_numpy(self.spool.input(self.place))


@dataclass(frozen=True, eq=False)
class _HeldInput(ReadyInput):
    values: np.ndarray

    @property
    def digest(self) -> bytes:
        return _digest_of(self.values)

    def load(self) -> Tensor:
        return torch.from_numpy(self.values)


class _SpooledTargets(Sequence[object]):
    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, place: Any) -> Any:
        return self._spool.target(range(len(self))[place])
