"""A folder of vectors: its manifest, and how new vectors replace earlier ones.

It needs no torch, so that the command can check the folder first.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpbench.errors import InputError
from mpbench.files import check_replaceable, check_version

MANIFEST = "manifest.json"
VERSION_KEY = "mpbench_vectors"
VERSION = 1
_SIGNATURE = rb'\{\s*"mpbench_vectors":'
_LONGEST_NAME = 200


def check_folder(folder: Path) -> None:
    """Raises an InputError unless the folder is new, is empty, or holds earlier vectors."""
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write {folder}: {nearest} is not a folder that can be written to")
    check_replaceable(folder / MANIFEST, _SIGNATURE, "a manifest of vectors")
    if not _earlier_files(folder) and any(folder.glob("[!.]*")):
        raise InputError(f"{folder} holds other files; give the vectors a folder of their own")


@contextmanager
def replacing_vectors(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder to write, whose files then replace those of any earlier vectors.

    Other files in the folder stay, such as a testbench that its user put there.
    """
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as name:
        temporary = Path(name)
        yield temporary
        for path in _earlier_files(folder):
            path.unlink(missing_ok=True)
            with suppress(OSError):  # a folder goes with its last file
                path.parent.rmdir()
        for path in [*temporary.glob("*/*"), temporary / MANIFEST]:
            destination = folder / path.relative_to(temporary)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)


def folder_name(layer: str, taken: set[str]) -> str:
    """Returns a plain name for a layer's folder, which is none of the `taken` ones in any case."""
    name = re.sub(r"[^A-Za-z0-9_.]", "_", layer).strip(".")[:_LONGEST_NAME] or "model"
    used = {c_name(other).lower() for other in (*taken, MANIFEST)}
    numbered, number = name, 1
    while c_name(numbered).lower() in used:
        number += 1
        numbered = f"{name}.{number}"
    return numbered


def c_name(folder: str) -> str:
    """Returns the prefix of the names in a layer's C header."""
    name = folder.replace(".", "_")
    return name if name[0].isalpha() else f"layer_{name}"


def _earlier_files(folder: Path) -> list[Path]:
    """Lists the files that the folder's manifest names, and then the manifest."""
    path = folder / MANIFEST
    if not path.exists():
        return []
    try:
        manifest = json.loads(path.read_bytes())
        check_version(path, manifest[VERSION_KEY], VERSION)
        named = {(layer["folder"], name) for layer in manifest["layers"] for name in layer["files"]}
    except (json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; give the vectors another folder") from None
    return [*(file for file in folder.glob("*/*") if file.parts[-2:] in named), path]
