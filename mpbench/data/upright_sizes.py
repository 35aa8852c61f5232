"""Reads an image's size as a viewer shows it, without decoding its pixels."""

from pathlib import Path

from PIL import ExifTags, Image

from mpbench.data.image_files import open_image

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


def upright_size(path: Path) -> tuple[int, int]:
    """Gives an image's height and width, or raises InputError if it cannot be read."""
    header = open_image(path, decode=False)
    if header.format == "TIFF":  # whose size Pillow has turned already
        return header.height, header.width
    exif = Image.Exif()
    try:
        exif.load(header.info.get("exif", b""))
    except (SyntaxError, ValueError):  # damaged, so the decoder decides
        header = open_image(path)
    if exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
        return header.width, header.height
    return header.height, header.width
