"""Finds a data set's classes among a model's outputs, by name."""

import re
from collections.abc import Sequence

from mpbench.data.dataset import Data
from mpbench.tasks.whole_images.model import NO_OUTPUT

# Pascal VOC's names, with COCO's for the same things.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def outputs_by_name(data: Data, names: Sequence[str]) -> tuple[int, ...]:
    """Gives the output for each of the data's classes, or NO_OUTPUT. `names` are the outputs'."""
    exact = {name: output for output, name in reversed(list(enumerate(names)))}
    loose = {_loose(name): output for name, output in reversed(exact.items())}
    outputs = []
    for number, name in enumerate(data.classes):
        if number < len(names) and names[number] == name:
            outputs.append(number)  # even if an earlier output has that name too
        else:
            outputs.append(exact.get(name, loose.get(_loose(name), NO_OUTPUT)))
    return tuple(outputs)


def unknown_class(data: Data, names: Sequence[str]) -> str | None:
    """Names a class that some sample has and that is not among `names`, if there is one."""
    outputs = outputs_by_name(data, names)
    lacking = [number for number in data.annotated_classes() if outputs[number] == NO_OUTPUT]
    return data.classes[min(lacking)] if lacking else None


def _loose(name: str) -> str:
    """Drops case and punctuation, so that `__background__` is `Background`."""
    letters = re.sub(r"[\W_]", "", name.casefold()) or name
    return _SYNONYMS.get(letters, letters)
