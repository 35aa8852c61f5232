"""Finds the image files in a folder, and opens them."""

import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mpbench.data.shards import PackedImage
from mpbench.errors import InputError, first_line

ImageFile = Path | PackedImage

MAX_PIXELS = 80 * 10**6
_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "mpbench-runs")
# Pillow only identifies these, or has another program draw them.
_UNDECODED_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF")
# In these, a grey image of more than 8 bits is unsigned, and its header gives its range.
_DEEP_GREY_FORMATS = ("PNG", "PPM", "JPEG2000")
_FILES_PER_CHUNK = 256
# The hashes of the files read so far, by device, inode, size and times.
# An edited file always gets a new entry, since no program can set its ctime back.
_file_digests: dict[tuple[int, ...], bytes] = {}


def is_image(name: str) -> bool:
    """Tells by a file's extension whether it is an image that Pillow decodes."""
    return name.lower().endswith(_extensions())


def entries_in(folder: Path) -> list[Path]:
    """Lists a folder in order of name, without its hidden and system files."""
    return sorted(path for path in folder.iterdir() if is_visible(path.name))


def subfolders_of(folder: Path) -> list[Path]:
    """Lists the visible folders inside a folder, in order of name."""
    return [path for path in entries_in(folder) if path.is_dir()]


def images_under(folder: Path) -> list[Path]:
    """Lists the images at any depth, following links."""
    return [path for path in files_under(folder) if is_image(path.name)]


def files_under(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Gives the visible files at any depth, in order of name, following links.

    `parents` is for the recursion: the resolved folders that it has come through.
    """
    real = folder.resolve()
    if real in parents:  # a link that loops
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not is_visible(entry.name):
            continue
        if entry.is_dir():
            yield from files_under(Path(entry), (*parents, real))
        else:
            yield Path(entry)


def open_image(path: ImageFile, decode: bool = True) -> Image.Image:
    """Opens an image as a viewer shows it: upright, and in 8-bit RGB.

    Args:
        path: The image's file, or its place in a shard.
        decode: If false, only the header is read and checked.

    Raises:
        InputError: The file is damaged or too large, or its range of pixel values is unknown.
    """
    source = io.BytesIO(path.read_bytes()) if isinstance(path, PackedImage) else path
    try:
        with Image.open(source, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels")
            bits = _bits_per_sample(image)
            if not decode:
                return image
            ImageOps.exif_transpose(image, in_place=True)
            if bits > 8:  # Pillow would clip these to 255
                shades = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
                return Image.fromarray(shades).convert("RGB")
            return image.convert("RGB")
    except UnidentifiedImageError:
        raise InputError(f"cannot read the image {path} (it is in no known format)") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path} ({first_line(error)})") from None


def file_size(path: ImageFile) -> int:
    """Gives the number of an image's encoded bytes."""
    return path.size if isinstance(path, PackedImage) else path.stat().st_size


def file_digests(paths: Sequence[ImageFile]) -> list[bytes]:
    """Hashes the contents of each file."""
    starts = range(0, len(paths), _FILES_PER_CHUNK)
    chunks = [paths[start : start + _FILES_PER_CHUNK] for start in starts]
    with ThreadPoolExecutor() as threads:
        return list(chain.from_iterable(threads.map(_hash_files, chunks)))


def _hash_files(paths: Sequence[ImageFile]) -> list[bytes]:
    digests = []
    for path in paths:
        if isinstance(path, PackedImage):
            digests.append(path.digest)
            continue
        stat = path.stat()
        key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if key not in _file_digests:
            with path.open("rb") as file:
                _file_digests[key] = hashlib.file_digest(file, "sha256").digest()
        digests.append(_file_digests[key])
    return digests


def _bits_per_sample(image: Image.Image) -> int:
    """Gives the bits in one channel of a pixel, or raises InputError if white is undefined."""
    if not image.mode.startswith(("I", "F")):  # Pillow's wide integers, and floats
        return 8
    if image.mode.startswith("I") and image.format in _DEEP_GREY_FORMATS:
        return 16
    if image.mode.startswith("I;16") and image.format == "TIFF":
        return int(np.max(image.getexif()[ExifTags.Base.BitsPerSample]))
    kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
    raise InputError(
        f"its pixels are {kind}, whose range from black to white is unknown; "
        "save it with 8 or 16 unsigned bits"
    )


def is_visible(name: str) -> bool:
    """Tells a name of the user's from a hidden or system one, such as macOS's `._1.jpg`."""
    return not name.startswith((".", "~$")) and name not in _SYSTEM_NAMES


@cache
def _extensions() -> tuple[str, ...]:
    registered = Image.registered_extensions().items()
    return tuple(extension for extension, name in registered if name not in _UNDECODED_FORMATS)


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _UNDECODED_FORMATS]
