"""Reads the options of one part of a spec, such as the `sat` and `chunk8` of `e4m2:sat:chunk8`."""

import re
from dataclasses import dataclass
from typing import Any

from mpbench.errors import InputError, nearest
from mpbench.formats import matrix_units
from mpbench.formats.base import ChannelRanges, Range, abridged, check_fixed_range
from mpbench.formats.float_format import (
    MAX_RANDOM_BITS,
    SPECIALS_OPTIONS,
    Requant,
    RoundingMode,
    Underflow,
)
from mpbench.formats.names import check_range, named_format

MAX_COUNT = 2**31
MAX_TREE = 1024

Fields = dict[str, Any]  # keyword arguments for the value that the part names


@dataclass(frozen=True)
class _Option:
    """What an option sets. No two options of a part may have the same `topic`."""

    topic: str
    fields: Fields


@dataclass(frozen=True)
class _CountedOption:
    """An option that ends in a number, which it puts in `field`."""

    topic: str
    field: str
    allowed: range


_PLAIN = {
    "sat": _Option("overflow", {"saturate": True}),
    "wrap": _Option("overflow", {"wraps": True}),
    "nosub": _Option("underflow", {"underflow": Underflow.NO_SUBNORMALS}),
    "ftz": _Option("underflow", {"underflow": Underflow.FLUSH}),
    "kahan": _Option("way of summing", {"kahan": True}),
    "scaled": _Option("scale", {"scaled": True}),
    "ceil": _Option("scale's rounding", {"round_up": True}),
    "pertensor": _Option("sharing of scales", {"per_tensor": True}),
    "nearest": _Option("rounding", {"nearest": True}),
    "roundsum": _Option("sum's rounding", {"rounds_sum": True}),
    "interleaved": _Option("order of terms", {"interleaved": True}),
    "evenodd": _Option("order of terms", {"even_odd": True}),
    "blockscaled": _Option("place of the scales", {"block_scaled": True}),
    "swapped": _Option("order of factors", {"swapped": True}),
    "symmetric": _Option("special values", {"symmetric": True}),
}
_PLAIN |= {
    text: _Option("special values", {"specials": specials})
    for specials, text in SPECIALS_OPTIONS.items()
}
_PLAIN |= {
    mode.value: _Option("rounding", {"rounding": mode})
    for mode in RoundingMode
    if mode is not RoundingMode.EVEN
}
_PLAIN |= {
    adder.value: _Option("adder", {"adder": adder})
    for adder in matrix_units.Adder
    if adder is not matrix_units.Adder.ALIGNED
}
_PLAIN |= {rule.value: _Option("requantisation", {"requant": rule}) for rule in Requant}
_COUNTED = {
    "sr": _CountedOption("rounding", "random_bits", range(1, MAX_RANDOM_BITS + 1)),
    "chunk": _CountedOption("way of summing", "chunk", range(1, MAX_COUNT + 1)),
    "tree": _CountedOption("way of summing", "tree", range(2, MAX_TREE + 1)),
    "promote": _CountedOption("way of summing", "promote", range(1, MAX_COUNT + 1)),
    "bias": _CountedOption("bias", "own_bias", range(-200, 201)),
    "block": _CountedOption("block size", "block", range(1, MAX_COUNT + 1)),
    "min": _CountedOption("least table", "least_table", range(2**62)),
    "terms": _CountedOption("terms of a run", "terms", matrix_units.TERMS),
    "bits": _CountedOption("bits kept", "bits", matrix_units.BITS),
    "group": _CountedOption("terms of a group", "group", matrix_units.TERMS),
    "floor": _CountedOption("least exponent", "floor", matrix_units.FLOORS),
}
_EXAMPLES = "chunk64 tree16 promote128 bias7 block32 terms8 bits24 out-fp16 in-fp16 floor-132"
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]{1,3})?"


class Part:
    """One part of a spec: a name and its options.

    Whoever reads the part takes the options that suit it. Any that are left are errors.
    """

    def __init__(self, text: str) -> None:
        self.name, *option_texts = text.split(":")
        self._fields: Fields = {}
        self._text_of_field: dict[str, str] = {}
        text_of_topic: dict[str, str] = {}
        for whole_text in option_texts:
            option = _read_option(whole_text)
            option_text = abridged(f":{whole_text}")[1:]
            if option.topic in text_of_topic:
                raise InputError(
                    f"{text_of_topic[option.topic]!r} and {option_text!r} both set the "
                    f"{option.topic}; keep one"
                )
            text_of_topic[option.topic] = option_text
            self._fields |= option.fields
            self._text_of_field |= dict.fromkeys(option.fields, option_text)

    def take(self, *names: str) -> Fields:
        """Removes and returns those of the named fields that the options set. It may be none."""
        return {name: self._fields.pop(name) for name in names if name in self._fields}

    def has(self, name: str) -> bool:
        """Tells whether the options set a field that has not been taken yet."""
        return name in self._fields

    def finish(self) -> None:
        """Raises an InputError if an option has not been taken."""
        if not self._fields:
            return
        field = next(iter(self._fields))
        if field in ("chunk", "tree", "kahan"):
            raise InputError("chunkN, treeN and kahan belong on the sum, if that is a format")
        if field == "wraps":
            raise InputError("wrap belongs on an integer sum, as in 'w8a8/int18:wrap'")
        if field == "requant":
            raise InputError("requant belongs on an integer sum, as in 'w8a8/int32:requant'")
        raise InputError(
            f"the option {self._text_of_field[field]!r} has no meaning for {self.name} here"
        )


def _read_option(text: str) -> _Option:
    """Reads one option, such as `sat`, `chunk64`, `out-fp16` or `range-1..2.5`."""
    if text in _PLAIN:
        return _PLAIN[text]
    counted = re.fullmatch(r"([a-z]+)(-?[0-9]+)", text)
    if counted and counted[1] in _COUNTED:
        return _counted_option(counted[1], int(counted[2]))
    if text.startswith("out-"):
        return _Option("result's format", {"out": named_format(text.removeprefix("out-"))})
    if text.startswith("in-"):
        return _Option("factors' format", {"widened": named_format(text.removeprefix("in-"))})
    if re.match("range[-.0-9]", text):
        return _range_option(text.removeprefix("range"))
    hint = nearest(text, [*_PLAIN, *_EXAMPLES.split()])
    raise InputError(f"there is no option {text!r}{hint}")


def _counted_option(word: str, number: int) -> _Option:
    option = _COUNTED[word]
    check_range(f"N in {word}N", number, option.allowed)
    fields: Fields = {option.field: number}
    if word in _PLAIN:  # srN is sr with a number of random bits
        fields |= _PLAIN[word].fields
    return _Option(option.topic, fields)


def _range_option(text: str) -> _Option:
    """Reads one range, as in `-1..2.5`, or one for each channel, as in `0..1.5_-0.3..2`."""
    ranges = [_read_range(range_text) for range_text in text.split("_")]
    if len(ranges) == 1:
        return _Option("range", {"calibrated": ranges[0]})
    lows, highs = zip(*ranges, strict=True)
    return _Option("range", {"calibrated": ChannelRanges(lows, highs)})


def _read_range(text: str) -> Range:
    bounds = re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})", text)
    if not bounds:
        raise InputError(f"a range is two numbers, as in 'range-1..2.5', not {text[:40]!r}")
    low, high = float(bounds[1]), float(bounds[2])
    check_fixed_range(low, high)
    return low, high
