"""Floating-point and fixed-point formats: their values, and how numbers are rounded to them.

A code is a value's bit pattern, read as an integer. A step is the gap between neighbouring values,
and a binade is the values that share an exponent. A stage is the format of a spec's products, or of
its sums.
"""

import math
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING

from mpbench.errors import InputError
from mpbench.formats.base import Format
from mpbench.formats.pickling import PickledAsText
from mpbench.pickling import Reduction, described

if TYPE_CHECKING:
    from mpbench.formats.table_format import KernelFormat

MAX_RANDOM_BITS = 24


class Specials(StrEnum):
    """Which codes stand for infinity and NaN."""

    IEEE = "ieee"  # the top exponent is infinity and NaN
    NAN_ONLY = "fn"  # the top code is NaN
    UNSIGNED_ZERO = "fnuz"  # -0 is NaN, and the bias is one higher
    NONE = "finite"  # every code is a number
    P3109 = "p3109"  # as UNSIGNED_ZERO, and the top code is infinity
    TWOS_COMPLEMENT = "fixed"  # no infinity or NaN, and one more negative value in place of -0


class RoundingMode(StrEnum):
    """Which of its two neighbours a number is rounded to. Each value is a spec's option."""

    EVEN = "rn"
    AWAY = "ra"
    ZERO = "rz"
    UP = "ru"
    DOWN = "rd"
    ODD = "ro"
    STOCHASTIC = "sr"


class Underflow(StrEnum):
    """What becomes of a number below the smallest normal value."""

    GRADUAL = "gradual"
    NO_SUBNORMALS = "nosub"  # it rounds to zero or to the smallest normal value
    FLUSH = "ftz"  # it rounds as in GRADUAL, and then a subnormal result becomes zero


class Requant(StrEnum):
    """How an integer sum is rounded to the output's codes. Each value is a spec's option."""

    TWICE = "requant"  # the high half of the product with the multiplier, and then the shift
    ONCE = "requant1"


_SUFFIXES = {Specials.NAN_ONLY: "fn", Specials.UNSIGNED_ZERO: "fnuz", Specials.NONE: "fn"}
# The options that give eXmY other special values. Unlike the suffix "fn", each has one meaning.
SPECIALS_OPTIONS = {
    Specials.NAN_ONLY: "nanonly",
    Specials.UNSIGNED_ZERO: "fnuz",
    Specials.NONE: "finite",
    Specials.P3109: "p3109",
}
_MODES_IN_WORDS = {
    RoundingMode.EVEN: "to nearest, ties to even",
    RoundingMode.AWAY: "to nearest, ties away from zero",
    RoundingMode.ZERO: "toward zero",
    RoundingMode.UP: "up",
    RoundingMode.DOWN: "down",
    RoundingMode.ODD: "to odd",
    RoundingMode.STOCHASTIC: "stochastically with {random_bits} random bits",
}
_UNDERFLOWS_IN_WORDS = {
    Underflow.NO_SUBNORMALS: "no subnormals",
    Underflow.FLUSH: "subnormal results flushed to zero",
}


def mode_option(mode: RoundingMode, random_bits: int) -> str:
    """Returns a rounding mode as a spec's option, such as `rz` or `sr8`."""
    return mode.value if random_bits == MAX_RANDOM_BITS else f"{mode.value}{random_bits}"


def describe_mode(mode: RoundingMode, random_bits: int) -> str:
    """Says in words which neighbour a number is rounded to."""
    return _MODES_IN_WORDS[mode].format(random_bits=random_bits)


@dataclass(frozen=True)
class FloatFormat(PickledAsText, Format):
    """A sign, `exp` exponent bits and `man` fraction bits, with the way of rounding to them.

    A fixed-point format is one with a single exponent bit: its subnormals and its one binade have
    the same step.

    Torch operations and pickles know it only by its text, so no two formats share a `str`.
    """

    exp: int
    man: int
    specials: Specials = Specials.IEEE
    rounding: RoundingMode = RoundingMode.EVEN
    random_bits: int = MAX_RANDOM_BITS
    underflow: Underflow = Underflow.GRADUAL
    saturate: bool = False
    own_bias: int | None = None  # the exponent's bias, if it is not the default
    wraps: bool = False  # an overflow wraps around, as an integer's does

    has_zero = True

    def __post_init__(self) -> None:
        if self.is_fixed and self.exp != 1:
            raise InputError(f"a two's complement format has 1 exponent bit, not {self.exp}")
        # Settings that change nothing take one value, so that the same format is always equal.
        if self.has_integer_codes:
            object.__setattr__(self, "own_bias", self.bias)
        elif self.own_bias == self._default_bias:
            object.__setattr__(self, "own_bias", None)
        if not self.stochastic:
            object.__setattr__(self, "random_bits", MAX_RANDOM_BITS)
        if self.is_fixed:
            object.__setattr__(self, "saturate", False)

    @property
    def name(self) -> str:
        """The text that stands for its values, without the options that say how to round."""
        if self.has_integer_codes:
            name = f"fixed{self.bits}.{-self.step_exponent}"
            return name if self.is_fixed else f"{name}:symmetric"
        name = self._unbiased_name
        return name if self.own_bias is None else f"{name}:bias{self.own_bias}"

    @property
    def _unbiased_name(self) -> str:
        widths = f"e{self.exp}m{self.man}"
        if self.specials is Specials.IEEE:
            return widths
        if self.specials is Specials.P3109:
            short_name = f"binary{self.bits}p{self.precision}"
        else:
            short_name = widths + _SUFFIXES[self.specials]
        if NAMED_FORMATS.get(short_name) == FloatFormat(self.exp, self.man, self.specials):
            return short_name
        return f"{widths}:{SPECIALS_OPTIONS[self.specials]}"

    @property
    def has_integer_codes(self) -> bool:
        """Whether each code is an integer that counts steps, as in fixed point."""
        return self.exp == 1 and self.specials in (Specials.TWOS_COMPLEMENT, Specials.NONE)

    @property
    def has_even_steps(self) -> bool:
        """Whether its step is the same everywhere, so that it has no subnormals to tell apart."""
        return self.exp == 1

    @property
    def is_fixed(self) -> bool:
        """Whether it is two's complement fixed point."""
        return self.specials is Specials.TWOS_COMPLEMENT

    @property
    def element(self) -> "FloatFormat":
        """The format itself, which has no scale."""
        return self

    @property
    def kernel_format(self) -> "FloatFormat":
        """The format itself, which the kernels round to."""
        return self

    @property
    def counts_codes(self) -> bool:
        """Whether it is an `IntegerStage`, such as the int32 of `int8/int32`."""
        return False

    @property
    def values(self) -> "FloatFormat":
        """The format with the same values, and no options."""
        return FloatFormat(self.exp, self.man, self.specials, own_bias=self.own_bias)

    @property
    def bits(self) -> int:
        """The bits of one value, with its sign."""
        return 1 + self.exp + self.man

    @property
    def precision(self) -> int:
        """The significant bits, the hidden one included."""
        return self.man + 1

    @property
    def bias(self) -> int:
        """The exponent's bias."""
        return self._default_bias if self.own_bias is None else self.own_bias

    @property
    def _default_bias(self) -> int:
        middle = 1 << (self.exp - 1)
        return middle if self.specials in (Specials.UNSIGNED_ZERO, Specials.P3109) else middle - 1

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest value."""
        return (self.top_code >> self.man) - self.bias

    @property
    def top_code(self) -> int:
        """The encoding of the largest value."""
        special_codes = {Specials.IEEE: 1 << self.man, Specials.NAN_ONLY: 1, Specials.P3109: 1}
        return (1 << (self.exp + self.man)) - 1 - special_codes.get(self.specials, 0)

    @property
    def step_exponent(self) -> int:
        """The exponent of the power of two that every value is a multiple of."""
        return self.min_exponent - self.man

    @property
    def min_normal(self) -> float:
        """The smallest positive normal value."""
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        gradual = self.underflow is Underflow.GRADUAL
        return math.ldexp(1, self.step_exponent) if gradual else self.min_normal

    @property
    def largest(self) -> float:
        """The largest finite value."""
        steps = (1 << self.man) + self.top_code % (1 << self.man)
        return math.ldexp(steps, self.max_exponent - self.man)

    @property
    def lowest(self) -> float:
        """The most negative finite value."""
        if self.is_fixed:
            return -self.largest - self.smallest
        return -self.largest

    @property
    def top_step(self) -> float:
        """The gap between the values of the top binade."""
        return math.ldexp(1, self.max_exponent - self.man)

    @property
    def saturates(self) -> bool:
        """Whether a magnitude past the largest becomes the largest, in any rounding mode."""
        return self.saturate or self.specials in (Specials.NONE, Specials.TWOS_COMPLEMENT)

    @property
    def hides_overflow(self) -> bool:
        """Whether an overflow can pass without leaving an infinity or a NaN."""
        return self.saturates or self.rounding in (RoundingMode.ZERO, RoundingMode.ODD)

    @property
    def overflow(self) -> float:
        """What a magnitude past the largest becomes."""
        if self.saturates:
            return self.largest
        return math.inf if self.specials in (Specials.IEEE, Specials.P3109) else math.nan

    @property
    def has_negative_zero(self) -> bool:
        """Whether -0 is a value of its own."""
        return self.specials in (Specials.IEEE, Specials.NAN_ONLY, Specials.NONE)

    @property
    def stochastic(self) -> bool:
        """Whether rounding to it takes random bits."""
        return self.rounding is RoundingMode.STOCHASTIC

    @property
    def options(self) -> str:
        """The text that says how to round, such as `:sat:rz`."""
        parts = []
        if self.saturate:
            parts.append("sat")
        if self.wraps:
            parts.append("wrap")
        if self.underflow is not Underflow.GRADUAL:
            parts.append(self.underflow)
        if self.rounding is not RoundingMode.EVEN:
            parts.append(mode_option(self.rounding, self.random_bits))
        return "".join(f":{part}" for part in parts)

    def __str__(self) -> str:
        return self.name + self.options

    def describe_rounding(self) -> str:
        """Says in words how it rounds, underflows and overflows."""
        clauses = [describe_mode(self.rounding, self.random_bits)]
        if self.underflow is not Underflow.GRADUAL:
            clauses.append(_UNDERFLOWS_IN_WORDS[self.underflow])
        if self.wraps:
            clauses.append("wrapping")
        elif self.saturates:
            clauses.append("saturating")
        return ", ".join(clauses)

    def for_factors(self, a: "KernelFormat", b: "KernelFormat") -> "FloatFormat":
        """Returns the format that a product or a sum has, for factors in formats `a` and `b`."""
        return self


@dataclass(frozen=True)
class IntegerStage(FloatFormat):
    """The intN of a product or a sum, which counts products of the factors' integer codes.

    It is held as the fixed-point format whose step is the product of two of the operands' steps.
    """

    requant: Requant | None = None  # for a sum that ends in the output's integer codes

    @classmethod
    def of(
        cls, bits: int, operands: Format, wraps: bool = False, requant: Requant | None = None
    ) -> "IntegerStage":
        """Returns the intN stage with N = `bits`, for a spec with these operands."""
        element = operands.element
        return cls(**asdict(_counting_products(bits, element, element, wraps)), requant=requant)

    @classmethod
    def from_description(
        cls, bits: int, fraction_bits: int, wraps: bool, requant: str | None = None
    ) -> "IntegerStage":
        """Returns the stage that a pickle describes."""
        fields = asdict(replace(fixed_point(bits, fraction_bits), wraps=wraps))
        return cls(**fields, requant=Requant(requant) if requant else None)

    @property
    def options(self) -> str:
        """The text that says how it overflows and ends, such as `:wrap:requant`."""
        return f"{super().options}:{self.requant}" if self.requant else super().options

    @property
    def name(self) -> str:
        """The text intN."""
        return f"int{self.bits}"

    @property
    def counts_codes(self) -> bool:
        """Whether it is an `IntegerStage`, which it is."""
        return True

    def describe(self) -> str:
        """Says in words what it counts, and how it overflows."""
        overflow = "wrapping" if self.wraps else "saturating"
        return f"{self.name}, on the operands' integer codes, {overflow}"

    def for_factors(self, a: "KernelFormat", b: "KernelFormat") -> FloatFormat:
        """Returns the fixed-point format in which the product of two codes of 1 is one step."""
        return _counting_products(self.bits, a, b, self.wraps)

    def __reduce__(self) -> Reduction:
        # Outside a spec, its text would name the scaled format intN.
        return described(
            "integer stage",
            bits=self.bits,
            fraction_bits=-self.step_exponent,
            wraps=self.wraps,
            requant=self.requant and self.requant.value,
        )


def as_integer_stage(stage: "KernelFormat", operands: Format) -> "KernelFormat":
    """Returns a fixed-point stage as the `IntegerStage` with the same values, if there is one.

    Any other stage is returned as it is.
    """
    if stage.counts_codes:
        return stage
    has_codes = operands.is_scaled and operands.element.has_integer_codes
    if not (has_codes and stage.is_fixed and stage.rounding is RoundingMode.EVEN):
        return stage
    if stage.step_exponent != 2 * operands.element.step_exponent:
        return stage
    return IntegerStage.of(stage.bits, operands, stage.wraps)


def _counting_products(bits: int, a: "KernelFormat", b: "KernelFormat", wraps: bool) -> FloatFormat:
    """Returns fixed point of `bits` bits, whose step is `a`'s step times `b`'s."""
    return replace(fixed_point(bits, -a.step_exponent - b.step_exponent), wraps=wraps)


def fixed_point(bits: int, fraction_bits: int, symmetric: bool = False) -> FloatFormat:
    """Returns fixedW.F. A symmetric one lacks the most negative value of two's complement."""
    specials = Specials.NONE if symmetric else Specials.TWOS_COMPLEMENT
    return FloatFormat(exp=1, man=bits - 2, specials=specials, own_bias=3 + fraction_bits - bits)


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
