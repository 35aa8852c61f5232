"""Formats as hand-written models name them, in MPTorch's vocabulary."""

from dataclasses import dataclass

from mpbench.errors import InputError, nearest
from mpbench.formats.parse import parse_format
from mpbench.formats.scaled import Format

_OPTIONS = {
    **dict.fromkeys(("nearest", "rne"), ""),
    "stochastic": ":sr",
    **{option: f":{option}" for option in ("sr", "rz", "ru", "rd", "ra", "ro")},
}


@dataclass(frozen=True)
class FloatingPoint:
    """The format eXmY, with `exp` exponent bits and `man` fraction bits."""

    exp: int
    man: int
    subnormals: bool = True
    saturate: bool = False

    def __post_init__(self) -> None:
        parse_format(str(self))

    def __str__(self) -> str:
        return f"e{self.exp}m{self.man}{':nosub' * (not self.subnormals)}{':sat' * self.saturate}"


@dataclass(frozen=True)
class FixedPoint:
    """The format fixedW.F: `wl` bits in two's complement, `fl` of them after the point."""

    wl: int
    fl: int

    def __post_init__(self) -> None:
        parse_format(str(self))

    def __str__(self) -> str:
        return f"fixed{self.wl}.{self.fl}"


Number = FloatingPoint | FixedPoint | str


def format_of(number: Number, rounding: str = "nearest") -> Format:
    if not isinstance(number, Number):
        raise InputError(f"a format is a FloatingPoint, a FixedPoint or text, not {number!r}")
    name = str(rounding).lower()
    if name not in _OPTIONS:
        raise InputError(f"there is no rounding {rounding!r}{nearest(name, _OPTIONS)}")
    return parse_format(f"{number}{_OPTIONS[name]}")
