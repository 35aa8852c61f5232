"""Floating-point and fixed-point formats: their values, and how numbers are rounded to them."""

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
    P3109 = "p3109"  # as UNSIGNED_ZERO, and the top code is infinity
    TWOS_COMPLEMENT = "fixed"  # none, and one more negative value in place of -0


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


_SUFFIXES = {Specials.NAN_ONLY: "fn", Specials.UNSIGNED_ZERO: "fnuz", Specials.NONE: "fn"}


@dataclass(frozen=True)
class FloatFormat:
    """A sign, `exp` exponent bits and `man` fraction bits, with the way of rounding to them.

    A fixed-point format is one with a single exponent bit: its subnormals and its one binade have
    the same step.
    """

    exp: int
    man: int
    specials: Specials = Specials.IEEE
    rounding: Rounding = Rounding.EVEN
    random_bits: int = MAX_RANDOM_BITS
    underflow: Underflow = Underflow.GRADUAL
    saturate: bool = False
    own_bias: int | None = None
    wraps: bool = False

    @property
    def name(self) -> str:
        if self.is_fixed:
            return f"fixed{self.bits}.{-self.step_exponent}"
        if self.specials is Specials.P3109:
            return f"binary{self.bits}p{self.precision}"
        bias = "" if self.own_bias is None else f":bias{self.own_bias}"
        return f"e{self.exp}m{self.man}{_SUFFIXES.get(self.specials, '')}{bias}"

    @property
    def is_fixed(self) -> bool:
        return self.specials is Specials.TWOS_COMPLEMENT

    @property
    def element(self) -> "FloatFormat":
        """What a kernel sees of it. A scaled format has another."""
        return self

    @property
    def values(self) -> "FloatFormat":
        """With the same values, and no options."""
        return FloatFormat(self.exp, self.man, self.specials, own_bias=self.own_bias)

    @property
    def bits(self) -> int:
        return 1 + self.exp + self.man

    @property
    def precision(self) -> int:
        """Significant bits, the hidden one included."""
        return self.man + 1

    @property
    def bias(self) -> int:
        usual = (1 << (self.exp - 1)) - (
            self.specials not in (Specials.UNSIGNED_ZERO, Specials.P3109)
        )
        return usual if self.own_bias is None else self.own_bias

    @property
    def min_exponent(self) -> int:
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.top_code >> self.man) - self.bias

    @property
    def top_code(self) -> int:
        """The encoding of the largest value."""
        kept = {Specials.IEEE: 1 << self.man, Specials.NAN_ONLY: 1, Specials.P3109: 1}
        return (1 << (self.exp + self.man)) - 1 - kept.get(self.specials, 0)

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
        steps = (1 << self.man) + self.top_code % (1 << self.man)
        return math.ldexp(steps, self.max_exponent - self.man)

    @property
    def lowest(self) -> float:
        return -self.largest - self.smallest * self.is_fixed

    @property
    def saturates(self) -> bool:
        return self.saturate or self.specials in (Specials.NONE, Specials.TWOS_COMPLEMENT)

    @property
    def overflow(self) -> float:
        """What a magnitude past the largest becomes."""
        if self.saturates:
            return self.largest
        return math.inf if self.specials in (Specials.IEEE, Specials.P3109) else math.nan

    @property
    def has_negative_zero(self) -> bool:
        return self.specials in (Specials.IEEE, Specials.NAN_ONLY, Specials.NONE)

    @property
    def stochastic(self) -> bool:
        return self.rounding is Rounding.STOCHASTIC

    @property
    def options(self) -> str:
        parts = ["sat"] * self.saturate + ["wrap"] * self.wraps
        if self.underflow is not Underflow.GRADUAL:
            parts.append(self.underflow)
        if self.stochastic and self.random_bits != MAX_RANDOM_BITS:
            parts.append(f"sr{self.random_bits}")
        elif self.rounding is not Rounding.EVEN:
            parts.append(self.rounding)
        return "".join(f":{part}" for part in parts)

    def __str__(self) -> str:
        return self.name + self.options


def fixed_point(bits: int, fraction_bits: int, symmetric: bool = False) -> FloatFormat:
    specials = Specials.NONE if symmetric else Specials.TWOS_COMPLEMENT
    return FloatFormat(1, bits - 2, specials, own_bias=3 + fraction_bits - bits)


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
    **{f"binary8p{p}": FloatFormat(8 - p, p - 1, Specials.P3109) for p in range(1, 8)},
}
