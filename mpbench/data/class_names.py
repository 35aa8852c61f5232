"""Labels as shards store them, and ImageNet's classes under other names than their synsets."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

import timm

from mpbench.data.image_index import comparable

# What a column or a JSON field of labels is called, the likeliest first.
LABEL_KEYS = ("label", "fine_label", "labels", "cls", "class", "class_id", "target", "category")

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(\.0*)?")
_MAX_LABEL_LENGTH = 200


def label_text(stored: object) -> str:
    """Gives the class that a stored value names, or nothing if it is no single class.

    A negative number marks a sample with no label.
    """
    if isinstance(stored, bool):
        return str(int(stored))
    if not isinstance(stored, int | float | str):
        return ""
    text = comparable(str(stored).removeprefix("\ufeff"))
    if number := _WHOLE_NUMBER.fullmatch(text):
        return str(int(number[1])) if int(number[1]) >= 0 else ""
    is_several_numbers = re.fullmatch(r"\d+([\s,]+\d+)+", text)
    if isinstance(stored, float) or is_several_numbers or len(text) > _MAX_LABEL_LENGTH:
        return ""
    return text if text.isprintable() else ""


def synset_within(path: str) -> str:
    """Finds the synset in a path such as `n01440764/1.JPEG`, or gives nothing."""
    match = re.search(r"(?<![a-zA-Z0-9])n\d{8}(?!\d)", path)
    return match[0] if match else ""


def imagenet_synsets(names: Sequence[str]) -> list[str] | None:
    """Gives the synsets of classes that are described as in `tench, Tinca tinca`, or else None."""
    descriptions = _descriptions()
    if _is_imagenet_in_order(names):
        return list(descriptions)
    counts = Counter(descriptions.values())
    synset_of = {text: synset for synset, text in descriptions.items() if counts[text] == 1}
    # Plain words, such as banana and lemon, may be any data set's classes.
    if all(name in synset_of for name in names) and any("," in name for name in names):
        return [synset_of[name] for name in names]
    return None


def _is_imagenet_in_order(names: Sequence[str]) -> bool:
    """Tells whether most names are ImageNet-1k's, and none of those is at another's output.

    Lists differ in a few names, such as those of the two classes that are both `crane`.
    """
    if len(names) != len(_descriptions()):
        return False
    known = [set(_terms(description)) for description in _descriptions().values()]
    firsts = [_terms(name)[0] for name in names]
    strays = [term for term, terms in zip(firsts, known, strict=True) if term not in terms]
    return len(strays) < len(names) / 2 and set().union(*known).isdisjoint(strays)


def _terms(description: str) -> list[str]:
    return [term.strip() for term in description.casefold().replace("_", " ").split(",")]


@cache
def _descriptions() -> dict[str, str]:
    """Gives the description of each of ImageNet-1k's synsets, in the order of the outputs."""
    imagenet = timm.data.ImageNetInfo("imagenet-1k")
    return {name: imagenet.label_name_to_description(name) for name in imagenet.label_names()}
