"""Chains of an operator's steps that run in one pass, and the lanes in which they are exact.

In float64 lanes a chain does what its steps' own passes do, but for storing each result as float32,
which holds it anyway.
"""

from dataclasses import dataclass
from enum import StrEnum

from mpbench.formats import FLOAT32, FloatFormat, Format
from mpbench.kernels.layout import DOUBLE, FLOAT, Lane
from mpbench.kernels.shortcuts import rounding_fits_float32
from mpbench.kernels.styles import ties_to_even

TABLED_FRACTION_BITS = 10  # as in csrc/fusion.h
# A table has an entry for each pattern of a float32's sign, exponent and leading fraction bits.
TABLE_SIZE = 2 ** (1 + FLOAT32.exp + TABLED_FRACTION_BITS)


class Chain(StrEnum):
    """What follows the rounding of x to the operands' format, as in csrc/layout.h."""

    ADD = "Add"  # x + y, where y is rounded as x is
    MULTIPLY = "Multiply"  # x * y, likewise
    NORMALISE = "Normalise"  # (x - mean) * scale * weight + bias, where these are already rounded
    LOOK_UP = "LookUp"  # x's entry in a table


@dataclass(frozen=True)
class Fusion:
    """A chain, whose every step is rounded to `sum`. Both formats must pass `can_fuse`."""

    chain: Chain
    operand: FloatFormat
    sum: FloatFormat

    @property
    def lane(self) -> Lane:
        """Float32 if that is exact. A look-up's operand must pass `rounding_fits_float32`."""
        if self.chain is Chain.LOOK_UP or _float32_is_enough(self.operand, self.sum):
            return FLOAT
        return DOUBLE


def can_fuse(target: Format | None) -> bool:
    """Whether a chain can round to a format: with no scale or random bits, and within float32."""
    return (
        type(target) is FloatFormat
        and not target.stochastic
        and target.precision <= FLOAT32.precision
    )


def can_table(operand: FloatFormat) -> bool:
    """Whether a table has an entry for each value of a format, float32's subnormals included."""
    return (
        operand.precision <= 1 + TABLED_FRACTION_BITS
        and operand.step_exponent >= FLOAT32.min_exponent - TABLED_FRACTION_BITS
    )


def _float32_is_enough(operand: FloatFormat, total: FloatFormat) -> bool:
    """Whether a plain float32 operation that is then rounded equals the exact one, rounded.

    Here each side of a step has at most the sum's p bits, and is a multiple of its least step. So a
    product has 2p bits, and is exact within float32's range. An addition is inexact only if its
    smaller side has bits below float32's last place. With 2p + 2 bits in float32, all of that side
    is then under a quarter of the sum's step, and cannot bring the other side near a tie.
    """
    formats = operand, total
    return (
        all(ties_to_even(part) and rounding_fits_float32(part) for part in formats)
        and not any(part.wraps for part in formats)
        and operand.precision <= total.precision
        and operand.step_exponent >= total.step_exponent
        and 2 * total.precision + 2 <= FLOAT32.precision
        and 2 * total.step_exponent >= FLOAT32.step_exponent
        and 2 * max(part.max_exponent + 1 for part in formats) <= FLOAT32.max_exponent
    )
