"""A run's output folder: a record for each cell, and a list of cells for each shard of a suite.

A record's key is the hash that names its file. A `suite` argument is a suite's id.
"""

import base64
import fcntl
import json
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpbench.errors import InputError, nearest
from mpbench.files import check_version, file_digest, write_text
from mpbench.formats.costs import Datapath, MacCount
from mpbench.migrations.records import cell_from_version_1, record_from_version_1
from mpbench.suite.columns import ArithmeticColumns, CellColumns
from mpbench.suite.energy import BUILT_IN, EnergyTable
from mpbench.suite.records import Cell, Identity, Measurements, Record, key_of

RECORD_VERSION = 2

Document = dict[str, Any]  # JSON as it was read, before it is checked


@dataclass(frozen=True)
class Shard:
    """One share of a suite: the cells whose number is `index` modulo `count`."""

    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Store:
    """The files of an output folder."""

    folder: Path

    def write_record(self, record: Record) -> None:
        """Writes a record atomically, with a checksum."""
        contents = {
            "identity": record.identity.as_json(),
            "status": record.status,
            "error": record.error,
            "measurements": asdict(record.measurements),
            "metrics": list(record.metrics.items()),
            "scores": {name: _packed(values) for name, values in record.scores.items()},
        }
        document = {**contents, "checksum": key_of(contents)}
        write_json(self._record_path(record.identity.key), document, RECORD_VERSION)

    def read_record(self, key: str) -> Record | None:
        """Returns a record, or None if it is missing or damaged."""
        document = read_json(self._record_path(key), RECORD_VERSION)
        if document is None:
            return None
        try:
            if document.pop("version") == 1:
                return _record_of(record_from_version_1(document))
            if document.pop("checksum") != key_of(document):
                return None
            record = _record_of(document)
        except (TypeError, ValueError, KeyError, zlib.error):
            return None
        return record if record.identity.key == key else None

    def reusable_record(self, key: str) -> Record | None:
        """Returns a record, or None if it is missing, failed, or its weights' file is damaged."""
        record = self.read_record(key)
        if record is None or record.status == "failed":
            return None
        if name := record.measurements.weights_file:
            path = self.folder / "weights" / name
            if not path.is_file() or file_digest(path) != record.measurements.weights_sha256:
                return None
        return record

    def write_cells(
        self, suite: str, shard: Shard, cells: Iterable[Cell], energy_table: EnergyTable = BUILT_IN
    ) -> None:
        """Replaces the list of one shard's cells, which has the table that prices them."""
        path = self.folder / "cells" / f"{suite}-of{shard.count}-{shard.index}.json"
        listed = [_cell_document(cell) for cell in cells]
        listing = {"time": time.time(), "energy_table": asdict(energy_table), "cells": listed}
        write_json(path, listing, RECORD_VERSION)

    def read_cells(self, suite: str | None = None) -> list[Cell]:
        """Lists a suite's cells from all its shards; by default, those of the suite run last.

        If the suite was run with different numbers of shards, only the latest number counts.

        Raises:
            InputError: The folder has no list of cells, or a damaged one that may be the latest.
        """
        lists = self._cell_lists(suite)
        latest = max(lists, key=lambda path: lists[path]["time"])
        cells: list[Cell] = []
        for path, document in lists.items():
            if _suite_and_shard_count(path) == _suite_and_shard_count(latest):
                cells += _cells_of(document)
        return sorted(cells, key=lambda cell: cell.number)

    def suites(self) -> list[str]:
        """Lists the ids of all the suites that ran in this folder, from the earliest.

        Raises:
            InputError: The folder has no list of cells, or a damaged one.
        """
        times = {path: document["time"] for path, document in self._cell_lists(None).items()}
        latest_first = sorted(times, key=times.__getitem__, reverse=True)
        suites = dict.fromkeys(path.name.rpartition("-of")[0] for path in latest_first)
        return list(reversed(suites))

    def suite_path(self, suite: str) -> Path:
        """Gives the path of the file that repeats a suite."""
        return self.folder / "suites" / f"{suite}.yaml"

    def machine_path(self, suite: str) -> Path:
        """Gives the path of the description of the machine that last ran a suite."""
        return self.folder / "suites" / f"{suite}-machine.json"

    def checkpoint_path(self, key: str) -> Path:
        """Gives the path of the checkpoint of a training run that is under way."""
        return self.folder / "checkpoints" / f"{key}.pt"

    @contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Holds the lock named `key`, once no other process does. A lock dies with its process."""
        path = self.folder / ".locks" / key
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _cell_lists(self, suite: str | None) -> dict[Path, Document]:
        """Reads the lists of cells of one suite, or of all."""
        lists: dict[Path, Document] = {}
        for path in (self.folder / "cells").glob(f"{suite or '*'}-of*.json"):
            if document := read_json(path, RECORD_VERSION):
                lists[path] = document
            elif suite is None:  # an older table must not stand in for it
                raise InputError(
                    f"{path} is damaged; delete it, and run its suite again to list the records"
                )
        if not lists:
            raise InputError(
                f"{self.folder} is not the output folder of an `mpbench run`{self._nearest_run()}"
            )
        return lists

    def _record_path(self, key: str) -> Path:
        return self.folder / f"records/{key}.json"

    def _nearest_run(self) -> str:
        """Returns a hint for an error message, which names a nearby output folder."""
        parent = self.folder.parent
        nearby = [*self.folder.glob("*/cells"), *parent.glob("*/cells"), *parent.glob("cells")]
        return nearest(str(self.folder), (str(path.parent) for path in nearby))


def write_json(path: Path, contents: Mapping[str, object], version: int) -> None:
    """Writes a document atomically, with its format's version."""
    write_text(path, json.dumps({"version": version, **contents}) + "\n")


def read_json(path: Path, newest_version: int) -> Document | None:
    """Reads a document with its `version`, or gives None if the file is missing or damaged.

    Raises:
        InputError: It is from a later mpbench.
    """
    try:
        document = json.loads(path.read_bytes())
        version = int(document["version"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    check_version(path, version, newest_version)
    return document


def _record_of(document: Document) -> Record:
    return Record(
        Identity(**document["identity"]),
        document["status"],
        document["error"],
        _measurements_of(document["measurements"]),
        dict(document["metrics"]),
        {name: _unpacked(*packed) for name, packed in document["scores"].items()},
    )


def _measurements_of(document: Document) -> Measurements:
    counts = [
        MacCount(**count | {"datapath": Datapath(**count["datapath"])})
        for count in document.get("mac_counts", ())
    ]
    return replace(Measurements(**document), mac_counts=tuple(counts))


def _packed(values: NDArray[np.generic]) -> tuple[str | int, ...]:
    """Gives the dtype, the values through zlib and base64, and the shape if it has several axes.

    A JSON list of the values would be slow to read.
    """
    text = base64.b64encode(zlib.compress(values.tobytes())).decode()
    return values.dtype.str, text, *(values.shape if values.ndim > 1 else ())


@lru_cache(8)  # cell after cell has the same labels
def _unpacked(dtype: str, text: str, *shape: int) -> NDArray[np.generic]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(shape or -1)


def _suite_and_shard_count(list_path: Path) -> str:
    """Returns "SUITE-of4" for the list of cells "SUITE-of4-0.json"."""
    return list_path.name.rpartition("-")[0]


def _cell_document(cell: Cell) -> Document:
    columns = vars(cell.columns) | {"arithmetic": vars(cell.columns.arithmetic)}
    document = vars(cell) | {"columns": columns}
    del document["listed_at"], document["energy_table"]
    return document


def _cells_of(listing: Document) -> Iterator[Cell]:
    energy_table = EnergyTable(**listing.get("energy_table", {}))
    for document in listing["cells"]:
        if listing["version"] == 1:
            document = cell_from_version_1(document)
        arithmetic = ArithmeticColumns(**document["columns"]["arithmetic"])
        columns = CellColumns(**document["columns"] | {"arithmetic": arithmetic})
        fields = document | {"columns": columns}
        yield Cell(**fields, listed_at=listing["time"], energy_table=energy_table)
