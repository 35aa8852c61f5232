"""Parses COCO's JSON, and checks that its parts refer to each other."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from mpbench.data.labels import MAX_CLASSES
from mpbench.data.tables import read_text
from mpbench.errors import InputError

Length = Annotated[FiniteFloat, Field(ge=0)]


class CocoImage(BaseModel):
    """An item of `images`."""

    id: int | str
    file_name: str
    height: int | None = None
    width: int | None = None


class CocoObject(BaseModel):
    """An item of `annotations`."""

    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, Length, Length]  # left, top, width and height
    iscrowd: bool | None = None


class CocoCategory(BaseModel, coerce_numbers_to_str=True):
    """An item of `categories`."""

    id: int = Field(ge=0, lt=MAX_CLASSES)
    name: str


class CocoFile(BaseModel):
    """The parts of a file of annotations that detection needs."""

    images: list[CocoImage]
    annotations: list[CocoObject]
    categories: list[CocoCategory]


def read_coco_file(path: Path) -> CocoFile:
    """Reads a file of annotations, or raises InputError if it is malformed or has no object."""
    try:
        coco = CocoFile.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise InputError(f"{path} is not COCO's JSON ({place}: {first['msg']})") from None
    image_ids = _distinct((str(image.id) for image in coco.images), f"{path} has two images")
    category_ids = _distinct(
        (str(kind.id) for kind in coco.categories), f"{path} has two categories"
    )
    for number, item in enumerate(coco.annotations):
        what = f"in {path}, annotations.{number} has the"
        if str(item.image_id) not in image_ids:
            raise InputError(f"{what} image_id {item.image_id!r}, which no image has")
        if str(item.category_id) not in category_ids:
            raise InputError(f"{what} category_id {item.category_id}, which no category has")
    if all(item.iscrowd for item in coco.annotations):
        raise InputError(f"{path} has no objects to find")
    return coco


def _distinct(ids: Iterable[str], complaint: str) -> set[str]:
    counts = Counter(ids)
    for repeated, count in counts.most_common(1):
        if count > 1:
            raise InputError(f"{complaint} with the id {repeated}")
    return set(counts)
