"""Stops a detector whose boxes or labels are no use, which means that something was misread."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor
from torchvision.ops import box_iou

from mpbench.data.boxes import IS_CROWD
from mpbench.errors import InputError
from mpbench.transforms.detections import BOX, CONFIDENCE, LABEL, real_rows

_FEWEST_OBJECTS = 20
# Fewer objects tell, if the model fails on every one of them.
_FEWEST_ALL_MISSED = 10
_FEWEST_ALL_MISNAMED = 5
_ENOUGH_IMAGES = 32
_LEAST_OVERLAP = 0.5
_LEAST_LOCATED = 0.05  # of the objects
_LEAST_NAMED = 0.5  # of the located ones, in the mean over classes


@dataclass
class _Tally:
    """What each image's most confident detections found, with as many of them as it has objects."""

    images: int = 0
    objects: int = 0
    # For each class, whether each of its located objects got the right label.
    named: dict[int, list[bool]] = field(default_factory=lambda: defaultdict(list))

    def add(self, detections: Tensor, objects: Tensor) -> None:
        objects = objects[objects[:, IS_CROWD] == 0]
        self.images += 1
        self.objects += len(objects)
        confident = detections[detections[:, CONFIDENCE].argsort(descending=True)[: len(objects)]]
        is_near = box_iou(objects[:, BOX], confident[:, BOX].double()) >= _LEAST_OVERLAP
        for label, near in zip(objects[:, LABEL].tolist(), is_near, strict=True):
            if near.any():
                self.named[int(label)].append(label in confident[near, LABEL].tolist())

    @property
    def located(self) -> int:
        return sum(map(len, self.named.values()))

    @property
    def share_named(self) -> float:
        return fmean(map(fmean, self.named.values())) if self.named else 0


def check_finds_objects(label: str, outputs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Reads detections and objects until it is clear that the model finds and names them.

    Raises:
        InputError: It does not, on enough objects to tell.
    """
    tally = _Tally()
    for batch in outputs:
        for detections, objects in zip(*batch, strict=True):
            tally.add(real_rows(detections), real_rows(objects))
        if tally.located >= _FEWEST_OBJECTS and tally.share_named >= _LEAST_NAMED:
            return
        if tally.images >= _ENOUGH_IMAGES and tally.objects >= _FEWEST_OBJECTS:
            break
    objects_needed = _FEWEST_OBJECTS if tally.located else _FEWEST_ALL_MISSED
    if tally.objects >= objects_needed and tally.located < _LEAST_LOCATED * tally.objects:
        raise InputError(
            f"in float32, {label} finds {tally.located} of {tally.objects} objects; a detector "
            "takes images from 0 to 1 (or see --mean and --std), and gives boxes as left, top, "
            "right and bottom in their pixels. --allow-chance runs it anyway"
        )
    located_needed = _FEWEST_OBJECTS if tally.share_named else _FEWEST_ALL_MISNAMED
    if tally.located >= located_needed and tally.share_named < _LEAST_NAMED:
        raise InputError(
            f"in float32, {label} finds objects but mislabels most classes, so its labels seem not "
            "to be the categories' ids; give --class-map, with the class of each label. "
            "--allow-chance runs it anyway"
        )
