"""A run's folder: one record a cell, and the list of the suite's cells as it last ran."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from mpbench.errors import InputError
from mpbench.files import check_version, write_text

RECORD_VERSION = 1
_INDEX = "cells.json"


def key_of(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Cell:
    """A row of the results. Two spellings of a spec are two cells that share a record."""

    columns: dict[str, Any]  # those that the config decides
    key: str
    baseline_key: str


@dataclass(frozen=True)
class Record:
    identity: dict[str, Any]  # all that decides the numbers
    status: Literal["ok", "diverged", "failed"]
    error: str = ""
    measured: dict[str, Any] = field(default_factory=dict)
    labels: list[int] = field(default_factory=list)
    predictions: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Store:
    folder: Path

    def write_record(self, record: Record) -> None:
        _write(self._record_path(key_of(record.identity)), vars(record))

    def read_record(self, key: str) -> Record | None:
        """None if the record is missing or damaged."""
        contents = _read(self._record_path(key))
        try:
            return Record(**contents) if contents else None
        except TypeError:
            return None

    def write_cells(self, cells: list[Cell]) -> None:
        _write(self.folder / _INDEX, {"cells": list(map(asdict, cells))})

    def read_cells(self) -> list[Cell]:
        index = _read(self.folder / _INDEX)
        if not index:
            raise InputError(f"{self.folder} is not the output folder of an `mpbench run`")
        return [Cell(**cell) for cell in index["cells"]]

    def _record_path(self, key: str) -> Path:
        return self.folder / "records" / f"{key}.json"


def _write(path: Path, contents: dict[str, Any]) -> None:
    write_text(path, json.dumps({"version": RECORD_VERSION, **contents}) + "\n")


def _read(path: Path) -> dict[str, Any] | None:
    try:
        contents = json.loads(path.read_bytes())
        version = int(contents.pop("version"))
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None
    check_version(path, version, RECORD_VERSION)
    return contents
