"""Decides, from the formats alone, which shortcuts of csrc/arithmetic.h are exact.

The styles become compile-time constants and the widths stay run-time values, so formats that take
the same shortcuts share one build.
"""

import ctypes
import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from mpbench.formats import FLOAT32, FloatFormat, Rounding, Spec, Underflow, parse_spec
from mpbench.formats.floats import BFLOAT16, FLOAT16
from mpbench.kernels.layout import DOUBLE, FLOAT, Lane

_MODES = {
    Rounding.EVEN: "Even",
    Rounding.AWAY: "Away",
    Rounding.ZERO: "Zero",
    Rounding.UP: "Up",
    Rounding.DOWN: "Down",
    Rounding.ODD: "Odd",
    Rounding.STOCHASTIC: "Stochastic",
}
_UNDERFLOWS = {
    Underflow.GRADUAL: "Gradual",
    Underflow.NO_SUBNORMALS: "NoSubnormals",
    Underflow.FLUSH: "Flush",
}
_NEAREST = (Rounding.EVEN, Rounding.AWAY)


class Operation(StrEnum):
    """What a rounding pass rounds, as in csrc/layout.h."""

    ROUND = "Round"
    NARROW = "Narrow"  # a float64 tensor
    ADD = "Add"
    MULTIPLY = "Multiply"
    DIVIDE = "Divide"


@dataclass(frozen=True)
class Arithmetic:
    """One contraction: factors in formats `a` and `b`, and the products and sums of `spec`.

    In the backward pass one factor is a gradient and the other was rounded by the forward spec.
    A bias is in format `a`, unless it has its own.
    """

    a: FloatFormat
    b: FloatFormat
    spec: Spec
    own_bias: FloatFormat | None = None

    @property
    def bias(self) -> FloatFormat:
        return self.own_bias or self.a

    @property
    def sum(self) -> FloatFormat:
        assert self.spec.sum is not None
        return self.spec.sum

    @property
    def stages(self) -> list[FloatFormat]:
        return [stage for stage in (self.spec.product, self.sum) if stage]

    @property
    def product_bits(self) -> int:
        return self.a.precision + self.b.precision

    @property
    def product_step(self) -> int:
        return self.a.step_exponent + self.b.step_exponent

    @property
    def term_bits(self) -> int:
        """The most significant bits in anything that is added to a sum."""
        product = self.spec.product
        return max(product.precision if product else self.product_bits, self.bias.precision)

    @property
    def term_step(self) -> int:
        """Everything that is added to a sum is a multiple of two to this power."""
        product = self.spec.product
        step = product.step_exponent if product else self.product_step
        return min(step, self.bias.step_exponent)


@dataclass(frozen=True, eq=False)
class Recipe:
    subject: FloatFormat | Arithmetic
    lane: Lane
    prelude: str  # the C++ definitions that specialise a kernel
    job: ctypes.Structure  # the kernel's argument, with only its constants filled in
    pair: str | None = None  # the CUDA type whose 16-bit instructions are this arithmetic
    light: bool = False  # a sum takes one float32 register
    operation: Operation = Operation.ROUND


@cache
def rounding_recipe(target: FloatFormat, operation: Operation = Operation.ROUND) -> Recipe:
    # The constant that rounds, 1.5 2^s times a binade, must be finite, and s at least 2.
    narrow = target.rounding is Rounding.EVEN and target.exp < 8 and target.man <= 21
    lane = FLOAT if operation is Operation.ROUND and (narrow or target == FLOAT32) else DOUBLE
    source = DOUBLE if operation is Operation.NARROW else FLOAT
    prelude = (
        f"using Real = {lane.name};\nusing Source = {source.name};\n"
        f"using ElementStyle = {_style(target, lane, on_grid=False)};\n"
        f"constexpr Operation kOperation = Operation::{operation};"
    )
    job = lane.rounding(grid=_grid(target, lane, 0))
    return Recipe(target, lane, prelude, job, operation=operation)


@cache
def contraction_recipe(arithmetic: Arithmetic) -> Recipe:
    spec, total = arithmetic.spec, arithmetic.sum
    product = spec.product or total  # a fused recipe ignores it
    lane = FLOAT if _float32_is_enough(arithmetic) else DOUBLE
    emulated = [stage for stage in arithmetic.stages if not _is_native(stage, lane)]
    summation = "Kahan" if spec.kahan else "Chunked" if spec.chunk else "Plain"
    flags = {
        "fused": spec.product is None,
        "sticky": not (_is_native(total, lane) or _plain_add_is_enough(arithmetic, lane)),
        # A factor times 2^s - 1 then fits the lane.
        "factor_splits": max(arithmetic.a.precision, arithmetic.b.precision) <= product.precision,
        "has_quick": bool(emulated),
    }
    # The CPU's table of products has a line for each factor, told apart by three fraction bits.
    flags["few_values"] = (
        all(factor.man <= 3 and factor.bits <= 8 for factor in (arithmetic.a, arithmetic.b))
        and lane is FLOAT
        and spec.product in emulated
        and summation == "Plain"
    )
    product_on_grid = bool(spec.product) and arithmetic.product_step >= product.step_exponent
    prelude = "\n".join(
        [
            f"using Real = {lane.name};",
            "struct Recipe {",
            f"  using Product = {_style(product, lane, product_on_grid)};",
            f"  using Sum = {_style(total, lane, arithmetic.term_step >= total.step_exponent)};",
            f"  static constexpr Summation summation = Summation::{summation};",
            *(f"  static constexpr bool {name} = {int(value)};" for name, value in flags.items()),
            "};",
        ]
    )

    def constants(scale: int, quick: bool) -> ctypes.Structure:
        grids = _grid(product, lane, scale, quick), _grid(total, lane, scale, quick)
        return lane.mac_constants(*grids, math.ldexp(1, scale), math.ldexp(1, -scale))

    careful = _careful_scale(arithmetic, lane)
    # At the quick scale, any value in a format's top binade overflows the lane as it is rounded.
    # Ties-to-even needs room above the format, so it sets the scale where the modes are mixed.
    leading = [stage for stage in emulated if stage.rounding is Rounding.EVEN] or emulated
    quick = max([careful, *(_top_scale(stage, lane) + 1 for stage in leading)])
    job = lane.contraction(
        chunk=spec.chunk, quick=constants(quick, True), careful=constants(careful, False)
    )
    plain = summation == "Plain"
    pair = _pair_type(arithmetic) if plain else None
    return Recipe(arithmetic, lane, prelude, job, pair, light=plain and lane is FLOAT)


def recipe_for(text: str) -> Recipe:
    """The recipe of a spec's forward pass."""
    spec = parse_spec(text)
    return contraction_recipe(Arithmetic(spec.operands, spec.operands, spec))


def _is_native(stage: FloatFormat, lane: Lane) -> bool:
    return lane is FLOAT and stage == FLOAT32


def _spare_bits(stage: FloatFormat, lane: Lane) -> int:
    return lane.precision - stage.precision


def _top_scale(stage: FloatFormat, lane: Lane) -> int:
    """The scale that puts the format's top binade, with its rounding constant, at the lane's."""
    room = _spare_bits(stage, lane) if stage.rounding is Rounding.EVEN else 0
    return lane.max_exponent - stage.max_exponent - room


def _careful_scale(arithmetic: Arithmetic, lane: Lane) -> int:
    """Zero, except that 8-bit exponents in float32 lanes must move down to make room."""
    return min(0, *(_top_scale(stage, lane) for stage in arithmetic.stages))


def _plain_add_is_enough(arithmetic: Arithmetic, lane: Lane) -> bool:
    """Whether adding in the lane and then rounding equals rounding the exact sum."""
    total, bits = arithmetic.sum, arithmetic.term_bits
    # From 2^top on, a sum overflows however it was rounded. Below, it is a multiple of 2^grain.
    top = total.max_exponent + 2
    grain = min(arithmetic.term_step, total.max_exponent - total.man)
    if top - grain <= lane.precision:
        return True
    # An addition is inexact only if one side has bits below the lane's last place. If that side is
    # this short, all of it is under a quarter of the format's step. It then cannot bring the other
    # side near a tie, provided that the other side is a value of the format. A running sum always
    # is; a term is if it is no wider, and otherwise the running sum must never be the small side.
    return (
        total.rounding in _NEAREST
        and max(bits, total.precision) + total.precision + 2 <= lane.precision
        and (bits <= total.precision or top - total.step_exponent <= lane.precision)
    )


def _float32_is_enough(arithmetic: Arithmetic) -> bool:
    """Whether float32 lanes give the exact answers. Float64 lanes always do."""
    product, total = arithmetic.spec.product, arithmetic.sum
    emulated = [stage for stage in arithmetic.stages if stage != FLOAT32]
    # The rounding tricks need more than man + 2 spare bits, and a product with two to spare.
    if any(stage.rounding is not Rounding.EVEN or stage.man > 10 for stage in emulated):
        return False
    if product in emulated and arithmetic.product_bits > FLOAT.precision - 2:
        return False
    if total in emulated and not _plain_add_is_enough(arithmetic, FLOAT):
        return False
    scale = _careful_scale(arithmetic, FLOAT)
    if scale and FLOAT32 in arithmetic.stages:
        return False
    # A factor is multiplied by 2^s on its own, before it meets the other.
    highest = max(arithmetic.a.max_exponent, arithmetic.b.max_exponent) + scale
    if product in emulated and highest + _spare_bits(product, FLOAT) > FLOAT.max_exponent:
        return False
    # Nothing may lose bits to float32's underflow at the working scale.
    operands = arithmetic.a, arithmetic.b, arithmetic.bias
    steps = [part.step_exponent for part in (*operands, *emulated)]
    if product is None and total in emulated:
        steps.append(arithmetic.product_step)
    return min(steps) + scale >= FLOAT32.step_exponent


def _pair_type(arithmetic: Arithmetic) -> str | None:
    for name, half in (("Half2", FLOAT16), ("Bfloat2", BFLOAT16)):
        operands_fit = all(
            part.man <= half.man
            and part.step_exponent >= half.step_exponent
            and part.largest <= half.largest
            for part in (arithmetic.a, arithmetic.b)
        )
        if operands_fit and all(stage == half for stage in arithmetic.stages):
            return name
    return None


def _style(stage: FloatFormat, lane: Lane, on_grid: bool) -> str:
    uniform = stage.rounding in (*_NEAREST, Rounding.STOCHASTIC) and not stage.saturates
    overflow = "Infinite" if math.isinf(stage.overflow) else "NotANumber"
    arguments = [
        int(_is_native(stage, lane)),
        f"Mode::{_MODES[stage.rounding]}",
        f"Underflow::{_UNDERFLOWS[stage.underflow]}",
        int(on_grid and stage.underflow is not Underflow.NO_SUBNORMALS),
        f"Overflow::{overflow if uniform else 'Mixed'}",
    ]
    return f"Style<{', '.join(map(str, arguments))}>"


def _grid(stage: FloatFormat, lane: Lane, scale: int, quick: bool = False) -> ctypes.Structure:
    shift = _spare_bits(stage, lane) if stage.rounding is Rounding.EVEN else -stage.man

    def scaled(exponent: int) -> float:
        # Some constants leave the lane's range in the quick pass, which gives up or omits them.
        return math.ldexp(1, exponent + scale) if exponent + scale < 1024 else math.inf

    to_top = min(lane.max_exponent - stage.max_exponent - scale + quick, lane.max_exponent)
    return lane.grid(
        noise_mask=((1 << stage.random_bits) - 1) << (52 - stage.random_bits),
        man=stage.man,
        shift=math.ldexp(1, shift),
        shift_less_one=math.ldexp(1, shift) - 1,
        low=scaled(stage.min_exponent + shift),
        high=scaled(stage.max_exponent + shift),
        gap=scaled(stage.min_exponent + stage.man + shift),
        min_normal=scaled(stage.min_exponent),
        largest=stage.largest * scaled(0),
        overflow=stage.overflow * scaled(0),
        to_top=math.ldexp(1, to_top),
        from_top=math.ldexp(1, -to_top),
    )
