"""Reads a detection data set, and checks its boxes against its images."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpbench.data.boxes import Boxes, split_with_boxes, with_no_objects
from mpbench.data.coco_files import CocoFile, CocoImage, read_coco_file
from mpbench.data.coco_layouts import find_annotations, find_images, root_of, training_images
from mpbench.data.dataset import Data, Split
from mpbench.data.image_index import comparable
from mpbench.data.sources import SYNTHETIC, load_data
from mpbench.data.upright_sizes import upright_size
from mpbench.errors import InputError
from mpbench.transforms.detections import BOX, COLUMNS

_MOST_SHARE_OUTSIDE = 0.1  # of the boxes, if they would all fit as corners
_SLACK_PIXELS = 2


def load_box_data(name: str) -> Data:
    """Loads the images and boxes of a folder or of a JSON file, or synthetic images.

    A class's number is its category's id.

    Raises:
        InputError: There is no such data, or its boxes cannot be read with certainty.
    """
    path = Path(name).expanduser()
    if not path.exists() and name.lower() == SYNTHETIC:
        data = load_data(SYNTHETIC)
        split = with_no_objects(data.test)
        return replace(data, test=split, train=split, numbered=True)
    if not path.exists():
        raise InputError(f"there is no {name}; detection takes --data with COCO's JSON and images")
    try:
        return _read(find_annotations(path.absolute()) if path.is_dir() else path.absolute())
    except OSError as error:
        raise InputError(f"cannot read the data: {error}") from None


def check_are_pixels(boxes: Sequence[Boxes], source: object) -> None:
    """Refuses boxes that are given as shares of their image's size."""
    if all((image.objects[:, BOX] <= _SLACK_PIXELS).all() for image in boxes):
        raise InputError(f"the boxes of {source} lie between 0 and 1; give them in pixels")


def _read(annotations: Path) -> Data:
    coco = read_coco_file(annotations)
    # In order of id, which is how pycocotools breaks ties between confidences.
    images = sorted(coco.images, key=lambda image: (isinstance(image.id, str), image.id))
    files = find_images(annotations, [image.file_name for image in images])
    with ThreadPoolExecutor() as threads:
        sizes = list(threads.map(_checked_size, images, files))
    objects = _objects_by_image(coco)
    boxes = [
        Boxes(size, np.array(objects[str(image.id)], np.float64).reshape(-1, COLUMNS))
        for image, size in zip(images, sizes, strict=True)
    ]
    check_are_pixels(boxes, annotations)
    _check_are_not_corners(boxes, annotations)
    names = {category.id: comparable(category.name) for category in coco.categories}
    training = np.array(training_images(annotations), object)
    return Data(
        root_of(annotations).resolve().name,
        tuple(names.get(number, f"unused {number}") for number in range(max(names) + 1)),
        split_with_boxes(np.array(files, object), boxes),
        Split(training, np.zeros(len(training), np.int64)) if len(training) else None,
    )


def _objects_by_image(coco: CocoFile) -> dict[str, list[list[float]]]:
    objects = defaultdict(list)
    for item in coco.annotations:
        left, top, width, height = item.bbox
        row = [left, top, left + width, top + height, bool(item.iscrowd), item.category_id]
        objects[str(item.image_id)].append(row)
    return objects


def _checked_size(image: CocoImage, path: Path) -> tuple[int, int]:
    height, width = upright_size(path)
    if image.height and image.width and (image.height, image.width) != (height, width):
        raise InputError(
            f"the boxes of {path} were drawn on {image.width}x{image.height} pixels, and it is "
            f"{width}x{height} as a viewer shows it"
        )
    return height, width


def _check_are_not_corners(boxes: Sequence[Boxes], annotations: Path) -> None:
    """Refuses a file that has each box's far corner in place of its width and height."""
    corners = np.concatenate([image.objects[:, BOX] for image in boxes])
    counts = [len(image.objects) for image in boxes]
    limits = np.repeat([image.size[::-1] for image in boxes], counts, axis=0) + _SLACK_PIXELS
    near, far = corners[:, :2], corners[:, 2:]
    written = far - near
    fit_as_corners = (near <= written).all() and (written <= limits).all()
    if fit_as_corners and (far > limits).any(1).mean() > _MOST_SHARE_OUTSIDE:
        raise InputError(
            f"the boxes of {annotations} leave their images; COCO's bbox is left, top, width and "
            "height, and these seem to be left, top, right and bottom"
        )
