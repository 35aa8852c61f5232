"""Reads Parquet files of images, as Hugging Face's `datasets` writes them. It needs pyarrow."""

import hashlib
import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mpbench.data.class_names import LABEL_KEYS, label_text, synset_within
from mpbench.data.shards import IN_PLACE, Entry, Shard
from mpbench.errors import InputError, first_line

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
_ROWS_PER_BATCH = 64
_BUFFER_BYTES = 2**20  # with a buffer, a row group is read page by page


class ParquetShard(Shard):
    """A Parquet file with a column of encoded images. Each compressed row group is a block."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._opened() as file:
            schema = file.schema_arrow
        class_names = _class_names_by_column(schema)
        self._image_column = _image_column(path, schema)
        self._label_column = _label_column(schema, list(class_names))
        self.class_names = class_names.get(self._label_column or "", ())
        # Shards that were converted from WebDataset keep each sample's key and JSON.
        wanted = (self._image_column, self._label_column, "__key__", "json")
        self._columns = [name for name in schema.names if name in wanted]

    def scan(self) -> list[Entry]:
        """Reads every row."""
        entries: list[Entry] = []
        with self._opened() as file:
            for block in range(file.num_row_groups):
                entries += self._scan_row_group(file, block)
        return entries

    def images_in(self, block: int) -> Iterator[bytes]:
        """Gives the images of a row group."""
        with self._opened() as file:
            for row in _rows(file, block, [self._image_column]):
                yield self._image_of(row)[1]

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self.path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.path} is cut short or damaged ({first_line(error)}); download it again"
            ) from None

    def _scan_row_group(self, file: pq.ParquetFile, block: int) -> list[Entry]:
        """Lists the images of a row group. They are read in place if none is compressed."""
        span = self._uncompressed_span(file.metadata.row_group(block))
        entries = []
        places = []
        offset = 0
        with self.path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, prot=mmap.PROT_READ) as stored:
            position = span.start
            for row in _rows(file, block, self._columns):
                entries.append(self._entry(row, block, offset))
                offset += entries[-1].size
                if position >= 0:  # pyarrow does not tell where a value lies
                    position = stored.find(self._image_of(row)[1], position, span.stop)
                    places.append(position)
        if position < 0:
            return entries
        pairs = zip(entries, places, strict=True)
        return [replace(entry, block=IN_PLACE, offset=place) for entry, place in pairs]

    def _uncompressed_span(self, group: pq.RowGroupMetaData) -> range:
        """Gives the bytes of the file that hold a row group's images, or none if compressed."""
        names = (self._image_column, f"{self._image_column}.bytes")
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in names and chunk.compression == "UNCOMPRESSED":
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                return range(start, start + chunk.total_compressed_size)
        return range(0)

    def _entry(self, row: dict[str, Any], block: int, offset: int) -> Entry:
        name, contents = self._image_of(row)
        name = name or str(row.get("__key__") or "")
        fields = row.get("json")
        original_name = fields.get("filename") if isinstance(fields, dict) else None
        label = label_text(row[self._label_column]) if self._label_column else ""
        synset = synset_within(str(original_name or name))
        digest = hashlib.sha256(contents).digest()
        return Entry(name, label, synset, digest, len(contents), block, offset)

    def _image_of(self, row: dict[str, Any]) -> tuple[str, bytes]:
        """Gives the name of a row's image, which may be empty, and its bytes."""
        image = row[self._image_column]
        if not isinstance(image, dict):
            image = {"bytes": image}
        if image["bytes"] is None:
            contents = f"only the path {image['path']!r}" if image.get("path") else "an empty cell"
            raise InputError(f"{self.path} has {contents} in place of an image's bytes")
        return image.get("path") or "", image["bytes"]


def _rows(file: pq.ParquetFile, block: int, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(_ROWS_PER_BATCH, [block], columns, use_threads=False):
        yield from batch.to_pylist()


def _image_column(path: Path, schema: pa.Schema) -> str:
    columns = [field.name for field in schema if _holds_bytes(field.type)]
    choices = [name for name in columns if name.lower() in _IMAGE_COLUMNS] or columns
    if not choices:
        raise InputError(f"{path} has no column of encoded images, among {', '.join(schema.names)}")
    if len(choices) > 1:
        raise InputError(
            f"{path} has images in both {choices[0]!r} and {choices[1]!r}; keep one, named 'image'"
        )
    return choices[0]


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        return True
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _label_column(schema: pa.Schema, columns_of_classes: list[str]) -> str | None:
    """Finds the labels by their column's name, or else as the one column that names classes."""
    columns = {name.lower(): name for name in schema.names}
    for key in LABEL_KEYS:
        if key in columns:
            return columns[key]
    return columns_of_classes[0] if len(columns_of_classes) == 1 else None


def _class_names_by_column(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Reads the `ClassLabel` features that `datasets` records in the schema."""
    recorded = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = recorded.get("info", {}).get("features") or {}
    return {
        column: tuple(map(str, feature.get("names") or ()))
        for column, feature in features.items()
        if column in schema.names
        and isinstance(feature, dict)
        and feature.get("_type") == "ClassLabel"
    }
