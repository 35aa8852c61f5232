"""Packs images into shards, laid out as published data sets have them."""

import io
import json
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


@dataclass(frozen=True)
class Sample:
    name: str
    label: object
    contents: bytes


def samples(prefix, labels, side=8):
    """Makes an image of noise for each label, which no other prefix has."""
    generator = np.random.default_rng(zlib.crc32(prefix.encode()))
    made = []
    for number, label in enumerate(labels):
        file = io.BytesIO()
        Image.fromarray(generator.integers(256, size=(side, side, 3), dtype="u1")).save(file, "png")
        made.append(Sample(f"{prefix}_{number:03}.png", label, file.getvalue()))
    return made


def write_folders(folder, samples, classes):
    for sample in samples:
        path = Path(folder, classes[sample.label], sample.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sample.contents)


def write_tar(path, members):
    """Writes members that are given as a dict of names and contents."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, contents in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return path


def write_webdataset(path, samples, synsets=None):
    """Writes a `.cls` for each image, and with `synsets` also the `.json` that timm's have."""
    members = {}
    for sample in samples:
        key = Path(sample.name).stem
        members[f"{key}.cls"] = str(sample.label).encode()
        members[sample.name] = sample.contents
        if synsets:
            fields = {"label": sample.label, "filename": f"{synsets[sample.label]}/{sample.name}"}
            members[f"{key}.json"] = json.dumps(fields).encode()
    return write_tar(path, members)


def write_parquet(path, samples, classes=None, columns=("image", "label"), **options):
    """Writes what `datasets` does for an `Image` and a `ClassLabel`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": sample.contents, "path": sample.name} for sample in samples]
    table = pa.table([images, [sample.label for sample in samples]], names=list(columns))
    if classes:
        kinds = [{"_type": "Image"}, {"names": list(classes), "_type": "ClassLabel"}]
        recorded = {"info": {"features": dict(zip(columns, kinds, strict=True))}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(recorded)})
    pq.write_table(table, path, row_group_size=5, **options)
    return path
