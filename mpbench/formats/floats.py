"""Floating-point formats: their values, and how a number is rounded to one of them."""

import math
from dataclasses import dataclass
from enum import StrEnum

MAX_RANDOM_BITS = 24


class Specials(StrEnum):
    """What the encoding keeps for non-numbers."""

    IEEE = "ieee"  # the top exponent is infinity and NaN
    NAN_ONLY = "fn"  # the top code is NaN
    UNSIGNED_ZERO = "fnuz"  # -0 is NaN, and the bias is one higher
    NONE = "finite"


class Rounding(StrEnum):
    EVEN = "rn"
    AWAY = "ra"
    ZERO = "rz"
    UP = "ru"
    DOWN = "rd"
    ODD = "ro"
    STOCHASTIC = "sr"


class Underflow(StrEnum):
    GRADUAL = "gradual"
    NO_SUBNORMALS = "nosub"
    FLUSH = "ftz"


_SUFFIXES = {
    Specials.IEEE: "",
    Specials.NAN_ONLY: "fn",
    Specials.UNSIGNED_ZERO: "fnuz",
    Specials.NONE: "fn",
}


@dataclass(frozen=True)
class FloatFormat:
    """A sign, `exp` exponent bits and `man` fraction bits, with the way of rounding to them."""

    exp: int
    man: int
    specials: Specials = Specials.IEEE
    rounding: Rounding = Rounding.EVEN
    random_bits: int = MAX_RANDOM_BITS
    underflow: Underflow = Underflow.GRADUAL
    saturate: bool = False

    @property
    def name(self) -> str:
        return f"e{self.exp}m{self.man}{_SUFFIXES[self.specials]}"

    @property
    def bits(self) -> int:
        return 1 + self.exp + self.man

    @property
    def precision(self) -> int:
        """Significant bits, the hidden one included."""
        return self.man + 1

    @property
    def bias(self) -> int:
        return (1 << (self.exp - 1)) - (self.specials is not Specials.UNSIGNED_ZERO)

    @property
    def min_exponent(self) -> int:
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        return (1 << self.exp) - 1 - (self.specials is Specials.IEEE) - self.bias

    @property
    def step_exponent(self) -> int:
        """Every value is a multiple of two to this power."""
        return self.min_exponent - self.man

    @property
    def min_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        gradual = self.underflow is Underflow.GRADUAL
        return math.ldexp(1, self.step_exponent) if gradual else self.min_normal

    @property
    def largest(self) -> float:
        steps = (1 << self.precision) - 1 - (self.specials is Specials.NAN_ONLY)
        return math.ldexp(steps, self.max_exponent - self.man)

    @property
    def saturates(self) -> bool:
        return self.saturate or self.specials is Specials.NONE

    @property
    def overflow(self) -> float:
        """What a magnitude past the largest becomes."""
        if self.saturates:
            return self.largest
        return math.inf if self.specials is Specials.IEEE else math.nan

    @property
    def has_negative_zero(self) -> bool:
        return self.specials is not Specials.UNSIGNED_ZERO

    @property
    def stochastic(self) -> bool:
        return self.rounding is Rounding.STOCHASTIC

    def __str__(self) -> str:
        parts = [self.name]
        if self.saturate:
            parts.append("sat")
        if self.underflow is not Underflow.GRADUAL:
            parts.append(self.underflow)
        if self.stochastic and self.random_bits != MAX_RANDOM_BITS:
            parts.append(f"sr{self.random_bits}")
        elif self.rounding is not Rounding.EVEN:
            parts.append(self.rounding)
        return ":".join(parts)


FLOAT32 = FloatFormat(8, 23)
FLOAT16 = FloatFormat(5, 10)
BFLOAT16 = FloatFormat(8, 7)

NAMED_FORMATS = {
    "fp32": FLOAT32,
    "tf32": FloatFormat(8, 10),
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "e4m3fn": FloatFormat(4, 3, Specials.NAN_ONLY),
    "e4m3fnuz": FloatFormat(4, 3, Specials.UNSIGNED_ZERO),
    "e5m2fnuz": FloatFormat(5, 2, Specials.UNSIGNED_ZERO),
    "e3m2fn": FloatFormat(3, 2, Specials.NONE),
    "e2m3fn": FloatFormat(2, 3, Specials.NONE),
    "e2m1fn": FloatFormat(2, 1, Specials.NONE),
}
