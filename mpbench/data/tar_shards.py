"""Reads tar shards: WebDataset's, where `1.cls` or `1.json` labels `1.jpg`, and ImageNet's own."""

import hashlib
import json
import lzma
import os
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mpbench.data.class_names import LABEL_KEYS, label_text, synset_within
from mpbench.data.dataset import is_synset
from mpbench.data.image_files import is_image, is_visible
from mpbench.data.shards import IN_PLACE, Entry, Shard
from mpbench.errors import InputError, first_line

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_END_MARK = bytes(2 * tarfile.BLOCKSIZE)
_MAX_MEMBER_BYTES = 2**30
_MAX_PADDING_BYTES = 2**20
_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError)


class TarShard(Shard):
    """A tar file. A plain one is read in place, and a compressed one is a single block."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            self._is_compressed = file.read(8).startswith(_COMPRESSED_STARTS)
            file.seek(max(path.stat().st_size - len(_END_MARK), 0))
            if not self._is_compressed and file.read() != _END_MARK:
                raise InputError(f"{path} is cut short, or is no tar file; download it again")

    def scan(self) -> list[Entry]:
        """Pairs each image with its label, wherever in the file that is."""
        images = []
        labels: dict[str, str] = {}  # by the member's name, without its suffix
        synsets: dict[str, str] = {}
        unpacked_size = 0
        for member, contents in self._members():
            key, suffix = os.path.splitext(member.name)
            if suffix.lower() == ".cls":
                labels[key] = label_text(contents.decode(errors="replace"))
            elif suffix.lower() == ".json":
                label, synsets[key] = self._read_json(member.name, contents)
                if label:
                    labels.setdefault(key, label)
            else:
                place = (
                    (0, unpacked_size) if self._is_compressed else (IN_PLACE, member.offset_data)
                )
                digest = hashlib.sha256(contents).digest()
                images.append(Entry(member.name, "", "", digest, member.size, *place))
                unpacked_size += member.size
        return self._labelled(images, labels, synsets)

    def images_in(self, block: int) -> Iterator[bytes]:
        """Gives all the images."""
        return (contents for member, contents in self._members() if is_image(member.name))

    def _members(self) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
        """Gives the images and their label files, with their contents."""
        try:
            with tarfile.open(self.path) as archive:
                for member in archive:
                    if self._is_wanted(member):
                        file = archive.extractfile(member)
                        assert file is not None
                        yield member, file.read()
                # tarfile takes a damaged header for the end, as it does the zeros of a download
                # that was never filled in. Reading on also checks gzip's sum.
                rest = archive.fileobj.read(_MAX_PADDING_BYTES + 1)
                if len(rest) > _MAX_PADDING_BYTES or rest.strip(b"\0"):
                    raise tarfile.ReadError("it goes on after a bad or empty header")
        except _DAMAGE as error:
            raise InputError(
                f"{self.path} is cut short or damaged ({first_line(error)}); download it again"
            ) from None

    def _is_wanted(self, member: tarfile.TarInfo) -> bool:
        parts = [part for part in member.name.split("/") if part not in (".", "..")]
        if member.isdir() or not all(map(is_visible, parts)):
            return False
        name = member.name.lower()
        if name.endswith(TAR_SUFFIXES):
            raise InputError(f"{self.path} holds other tar files; unpack it, and give their folder")
        if not (is_image(name) or name.endswith((".cls", ".json"))):
            return False
        if not member.isfile() or member.issparse():
            raise InputError(
                f"{member.name} of {self.path} is a link or a special file; "
                "pack it with tar's --dereference and --hard-dereference"
            )
        if member.size > _MAX_MEMBER_BYTES:
            raise InputError(f"{member.name} of {self.path} is over 1 GiB")
        return True

    def _read_json(self, name: str, contents: bytes) -> tuple[str, str]:
        """Gives a sample's label, and the synset in its `filename`. Either may be empty."""
        try:
            fields = json.loads(contents)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} of {self.path} is not JSON ({first_line(error)})") from None
        if not isinstance(fields, dict):
            return label_text(fields), ""
        label = next((fields[key] for key in LABEL_KEYS if key in fields), None)
        return label_text(label), synset_within(str(fields.get("filename")))

    def _labelled(
        self, images: list[Entry], labels: dict[str, str], synsets: dict[str, str]
    ) -> list[Entry]:
        # WebDataset's key ends at the first dot, so `1.target.cls` labels `1.input.jpg`.
        stems = {os.path.splitext(image.name)[0] for image in images}
        labels = {key if key in stems else _sample_key(key): labels[key] for key in labels}
        shard_name = self.path.name.partition(".")[0]
        shard_label = shard_name if is_synset(shard_name) else ""
        names_by_key: dict[str, str] = {}
        entries = []
        for image in images:
            key = os.path.splitext(image.name)[0]
            if key not in labels:
                key = _sample_key(key)
            if key in labels and key in names_by_key:
                raise InputError(
                    f"{self.path} has both {names_by_key[key]} and {image.name} for one label; "
                    "a sample must have one image"
                )
            names_by_key[key] = image.name
            synset = synsets.get(key) or synset_within(image.name)
            entries.append(replace(image, label=labels.get(key, shard_label), synset=synset))
        return entries


def _sample_key(name: str) -> str:
    folder, slash, file_name = name.rpartition("/")
    return folder + slash + file_name.partition(".")[0]
