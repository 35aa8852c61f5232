"""Decides, from the formats alone, which shortcuts of csrc/arithmetic.h are exact.

The general path takes none: float64 lanes, additions rounded to odd, and only the careful pass. It
is right for every arithmetic, and each function here is the proof that lets one depart from it.

The lane is the type that a kernel computes in. A stage is the format of the products or of the
sums, and is emulated unless the lane's own instructions round to it. A format's step is the gap
between neighbouring values, and a binade is the values that share an exponent. s is the number of
significant bits that the lane has beyond a stage's.

The careful pass handles overflow in full. A quick pass may come first, which only detects overflow,
and leaves those outputs for the careful pass to do again.
"""

from dataclasses import dataclass

from mpbench.formats import (
    FLOAT32,
    ChunkedSum,
    ExactMultiplier,
    FloatFormat,
    KahanSum,
    KernelFormat,
    RoundedMultiplier,
    SequentialSum,
    Spec,
    TableFormat,
    TableMultiplier,
    TreeSum,
)
from mpbench.formats.float_format import BFLOAT16, FLOAT16
from mpbench.kernels import product_tables
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.layout import DOUBLE, FLOAT, Lane
from mpbench.kernels.styles import NEAREST_MODES, extra_bits, is_native, ties_to_even, top_scale
from mpbench.kernels.value_tables import is_direct

# The proofs are about these. Any other, a subclass too, gets the general path until it is listed.
_PROVEN_MULTIPLIERS = (ExactMultiplier, RoundedMultiplier, TableMultiplier)
_PROVEN_ACCUMULATORS = (SequentialSum, ChunkedSum, KahanSum, TreeSum)
_FEWEST_SPLIT_TERMS_ON_CPU = 32  # between carries; with fewer, float64 lanes are as fast


@dataclass(frozen=True)
class Shortcuts:
    """The ways in which a contraction's kernel departs from the general path, by default none."""

    lane: Lane = DOUBLE
    plain_add: bool = False  # an addition need not be rounded to odd first
    product_on_grid: bool = False  # no product has bits below its format's least step
    sum_on_grid: bool = False  # no term of a sum has bits below the sum's least step
    factor_splits: bool = False  # a factor times 2^s - 1 fits the lane
    has_quick: bool = False  # a first pass detects overflow, and leaves it to the careful one
    few_values: bool = False  # the CPU looks products up in a table
    careful_scale: int = 0  # each pass holds its numbers times two to this power
    quick_scale: int = 0
    pair: str | None = None  # the CUDA type whose 16-bit instructions are this arithmetic
    light: bool = False  # a step takes few enough registers for CUDA's largest tiles
    split_terms: int = 0  # the terms between the carries of a sum in two float32 parts


def proven_shortcuts(arithmetic: Arithmetic, for_gpu: bool) -> Shortcuts:
    """Returns the shortcuts that change no bit of an arithmetic.

    It must have no matrix unit, and its intN stages must be resolved. A GPU gets float32 lanes
    wherever they are exact, and a CPU where they are faster too.
    """
    spec = arithmetic.spec
    if type(spec.multiplier) not in _PROVEN_MULTIPLIERS:
        return Shortcuts()
    if type(spec.accumulator) not in _PROVEN_ACCUMULATORS:
        return Shortcuts()
    floats = [stage for stage in arithmetic.stages if isinstance(stage, FloatFormat)]
    if len(floats) < len(arithmetic.stages):
        return _value_table_shortcuts(arithmetic)
    if spec.accumulator.tree and not _terms_are_values_of_sum(arithmetic):
        return Shortcuts()
    if spec.table:
        return _table_multiplier_shortcuts(arithmetic, floats[-1])
    if _only_overflows(arithmetic, floats):
        terms = _terms_between_carries(arithmetic, floats[-1])
        if terms >= (1 if for_gpu else _FEWEST_SPLIT_TERMS_ON_CPU):
            return _split_sum_shortcuts(floats[-1], terms)
        if _integers_fit_float32(arithmetic, floats):
            return _integer_shortcuts(arithmetic, floats[-1])
    return _float_shortcuts(arithmetic, floats, for_gpu)


def _only_overflows(arithmetic: Arithmetic, stages: list[FloatFormat]) -> bool:
    """Whether each stage is fixed point that never rounds, and float32 holds every product."""
    return (
        all(stage.is_fixed for stage in stages)
        and arithmetic.product_step >= stages[0].step_exponent
        and arithmetic.term_step >= stages[-1].step_exponent
        and _products_fit_float32(arithmetic)
        and all(_far_from_float32_ends(stage) for stage in stages)
    )


def _far_from_float32_ends(stage: FloatFormat) -> bool:
    return stage.step_exponent > -100 and stage.max_exponent < 100


def _integers_fit_float32(arithmetic: Arithmetic, stages: list[FloatFormat]) -> bool:
    """Whether stages that only overflow do so rightly after a float32 addition.

    An addition is exact up to 2^24 steps. A larger result stays as large when it is rounded, and so
    saturates all the same. But one that wraps must be exact, even less the lowest value.
    """
    if not any(stage.wraps for stage in stages):
        return all(stage.precision <= FLOAT.precision for stage in stages)
    total = stages[-1]
    top = max(arithmetic.product_top, arithmetic.term_top, total.max_exponent + 1)
    return top - total.step_exponent <= FLOAT.precision - 2


def _integer_shortcuts(arithmetic: Arithmetic, total: FloatFormat) -> Shortcuts:
    """The quick pass only multiplies and adds, with the ends of the range at the lane's."""
    spec = arithmetic.spec
    has_quick = spec.product is None and total.max_exponent > 0
    return Shortcuts(
        lane=FLOAT,
        plain_add=True,
        product_on_grid=True,
        sum_on_grid=True,
        has_quick=has_quick,
        quick_scale=FLOAT.max_exponent - total.max_exponent if has_quick else 0,
        light=type(spec.accumulator) is SequentialSum,
    )


def _terms_between_carries(arithmetic: Arithmetic, total: FloatFormat) -> int:
    """Returns how many terms the low part of a split sum takes at once, or 0 if it is not split.

    In steps of a sum of N bits, the high part is a multiple of 2^(N // 2), which float32 holds if N
    is at most 44. A carry leaves the low part under 2^22. Terms add up to 2^23 and a bias up to
    2^22, so that part stays exact. An infinite term would need exact bounds to saturate at.
    """
    spec = arithmetic.spec
    parts = arithmetic.a, arithmetic.b, arithmetic.bias
    term_bits = arithmetic.term_top - total.step_exponent
    is_split = (
        type(spec.accumulator) is SequentialSum
        and spec.product is None
        and (total.wraps or total.precision > FLOAT.precision)
        and total.bits <= 44
        and term_bits <= 22
        and all(isinstance(part, FloatFormat) and part.saturates for part in parts)
    )
    return 1 << (23 - term_bits) if is_split else 0


def _split_sum_shortcuts(total: FloatFormat, terms: int) -> Shortcuts:
    """A sum that wraps has no order, so its quick pass fails only on a NaN.

    In one that saturates, the lane overflows once the high part is halfway to an end of the range.
    That is at least 2^24 steps short of the end, and the low part never reaches so far.
    """
    has_quick = total.wraps or total.max_exponent > 0
    overflow_scale = FLOAT.max_exponent + 1 - total.max_exponent
    return Shortcuts(
        lane=FLOAT,
        plain_add=True,
        product_on_grid=True,
        sum_on_grid=True,
        has_quick=has_quick,
        quick_scale=overflow_scale if has_quick and not total.wraps else 0,
        light=True,
        split_terms=terms,
    )


def _lane_for(arithmetic: Arithmetic, stages: list[FloatFormat], for_gpu: bool) -> Lane:
    if all(map(ties_to_even, stages)):
        return FLOAT if _float32_is_enough(arithmetic, stages) else DOUBLE
    if not _other_modes_fit_float32(arithmetic, stages):
        return DOUBLE
    # On a CPU, an addition's error takes more instructions than float64 lanes do. Stochastic
    # rounding seldom needs it, if the sum is short and no term has bits below its least step.
    total = stages[-1]
    is_on_grid = arithmetic.term_step >= total.step_exponent
    seldom_needs_error = total.stochastic and is_on_grid and total.man <= FLOAT16.man
    if for_gpu or seldom_needs_error or _plain_add_is_enough(arithmetic, total, FLOAT):
        return FLOAT
    return DOUBLE


def _other_modes_fit_float32(arithmetic: Arithmetic, stages: list[FloatFormat]) -> bool:
    """Whether float32 lanes give the exact answers, where some stage does not tie to even.

    They do if each product is exact, and TwoSum finds each addition's error. The sum is then
    rounded to odd, which needs two bits to spare, or stochastically with its error beside it.
    """
    if any(stage.man > FLOAT32.man - 2 or stage.wraps for stage in stages if stage != FLOAT32):
        return False
    if any(ties_to_even(stage) and stage != FLOAT32 for stage in stages):
        return False
    emulated = [stage for stage in stages if stage != FLOAT32]
    top = max(arithmetic.term_top, *(stage.max_exponent + 1 for stage in emulated))
    # Rounding divides by a step, and the least that it divides must not underflow.
    least = min(arithmetic.product_step, arithmetic.term_step, *(s.step_exponent for s in emulated))
    greatest_step = max(0, *(stage.max_exponent for stage in emulated))
    return (
        _products_fit_float32(arithmetic)
        and arithmetic.bias.precision < FLOAT.precision  # TwoSum may overflow on the largest float
        and top < FLOAT.max_exponent
        and least - greatest_step >= FLOAT32.min_exponent
    )


def _float_shortcuts(arithmetic: Arithmetic, stages: list[FloatFormat], for_gpu: bool) -> Shortcuts:
    spec = arithmetic.spec
    lane = _lane_for(arithmetic, stages, for_gpu)
    product, total = stages[0], stages[-1]  # a kernel with exact products ignores the first
    emulated = [stage for stage in stages if not is_native(stage, lane)]
    in_order = type(spec.accumulator) is SequentialSum
    light = in_order and lane is FLOAT and not any(stage.stochastic for stage in stages)
    # With nothing to emulate, a GPU's quick pass still saves the test for padding at each term.
    has_quick = (for_gpu or bool(emulated)) and all(map(_suits_quick_pass, emulated))
    has_table = light and has_quick and spec.product in emulated
    careful_scale = _careful_scale(stages, lane)
    return Shortcuts(
        lane=lane,
        plain_add=is_native(total, lane) or _plain_add_is_enough(arithmetic, total, lane),
        product_on_grid=spec.product is not None
        and arithmetic.product_step >= product.step_exponent,
        sum_on_grid=arithmetic.term_step >= total.step_exponent,
        factor_splits=max(arithmetic.a.precision, arithmetic.b.precision) <= product.precision,
        has_quick=has_quick,
        few_values=has_table and _has_few_values(arithmetic.a) and _has_few_values(arithmetic.b),
        careful_scale=careful_scale,
        quick_scale=_quick_scale(emulated, lane, careful_scale) if has_quick else careful_scale,
        pair=_pair_type(arithmetic) if in_order and not arithmetic.starts else None,
        light=light,
    )


def _value_table_shortcuts(arithmetic: Arithmetic) -> Shortcuts:
    """The proofs for floats do not hold for a table of values, which has these two alone."""
    if not _tables_fit_float32(arithmetic):
        return Shortcuts()
    spec = arithmetic.spec
    rounds_in_order = spec.product is not None and type(spec.accumulator) is SequentialSum
    few_values = rounds_in_order and _has_few_values(arithmetic.a) and _has_few_values(arithmetic.b)
    return Shortcuts(lane=FLOAT, few_values=few_values)


def _table_multiplier_shortcuts(arithmetic: Arithmetic, total: FloatFormat) -> Shortcuts:
    """Its operands hold codes, so they take no scale, and need float64 lanes to be read."""
    in_order = type(arithmetic.spec.accumulator) is SequentialSum
    return Shortcuts(
        plain_add=_plain_add_is_enough(arithmetic, total, DOUBLE),
        sum_on_grid=arithmetic.term_step >= total.step_exponent,
        few_values=in_order and not total.stochastic,
    )


def _tables_fit_float32(arithmetic: Arithmetic) -> bool:
    """Whether float32 lanes serve, with each addition rounded to odd.

    They do if each stage is a table whose thresholds are shorter than float32, every product is
    exact, and no addition overflows.
    """
    return (
        all(
            isinstance(stage, TableFormat) and is_direct(stage, FLOAT)
            for stage in arithmetic.stages
        )
        and not arithmetic.spec.table
        and _products_fit_float32(arithmetic)
        and max(arithmetic.term_top, arithmetic.sum.max_exponent + 1) < FLOAT.max_exponent
    )


def _products_fit_float32(arithmetic: Arithmetic) -> bool:
    return (
        arithmetic.product_bits <= FLOAT.precision
        and arithmetic.product_step >= FLOAT32.step_exponent
        and arithmetic.product_top < FLOAT.max_exponent
    )


def _terms_are_values_of_sum(arithmetic: Arithmetic) -> bool:
    """Whether each term is a value of the sum's format, or past its range but within float32's.

    The proofs take one side of each addition to be such a value, and a tree adds two terms.
    """
    total = arithmetic.sum
    if arithmetic.spec.product is None and not _products_fit_float32(arithmetic):
        return False
    return arithmetic.term_bits <= total.precision and arithmetic.term_step >= total.step_exponent


def terms_exact_in_float32(arithmetic: Arithmetic, terms: int) -> int:
    """Returns how many of a sum's terms any float32 kernel adds exactly, or 0 if the sum may round.

    In fixed point, a sum that holds `terms` times the largest product never rounds or overflows, so
    it has no order. Any partial sum is a multiple of the products' step, and float32 holds 2^24 of
    those. Its intN stages must be resolved, and it must have no bias.
    """
    spec = arithmetic.spec
    if type(spec.multiplier) is not ExactMultiplier or type(spec.accumulator) is not SequentialSum:
        return 0
    a, b, total = arithmetic.a, arithmetic.b, arithmetic.sum
    if not all(isinstance(part, FloatFormat) and part.has_integer_codes for part in (a, b, total)):
        return 0
    largest_product = max(a.largest, -a.lowest) * max(b.largest, -b.lowest)
    if arithmetic.product_step < total.step_exponent:
        return 0
    if terms * largest_product > min(total.largest, -total.lowest):
        return 0
    return int(2.0 ** (FLOAT.precision + arithmetic.product_step) // largest_product)


def zeros_count(spec: Spec) -> bool:
    """Whether a factor of zero may give a term that is not zero, or a sum may lack zero."""
    if spec.table and product_tables.zeros_count(spec):
        return True
    return not all(stage.has_zero for stage in spec.stages)


def may_skip_zeros(arithmetic: Arithmetic) -> bool:
    """Whether a sum is the same without its terms of zero, if the others keep their random bits.

    A plain sum is always a value of its format, which every mode leaves as it is. An initial value
    may not be one. In the other sums a zero moves the compensation, or takes up a place in a run.
    """
    spec = arithmetic.spec
    return (
        type(spec.multiplier) in _PROVEN_MULTIPLIERS
        and (type(spec.accumulator) is SequentialSum or spec.accumulator.is_exact)
        and not arithmetic.starts
        and not zeros_count(spec)
    )


def rounding_fits_float32(target: KernelFormat) -> bool:
    """Whether float32 lanes round a float32 tensor to this format exactly."""
    if isinstance(target, TableFormat):  # which only compares
        return not target.stochastic
    if target == FLOAT32:
        return True
    # The constant that rounds, 1.5 2^s times a binade, must be finite, and s at least 2.
    return ties_to_even(target) and target.man <= 21 and top_scale(target, FLOAT) >= 0


def _suits_quick_pass(stage: FloatFormat) -> bool:
    # The quick pass needs a scale that the lane can hold, and a sum that seldom nears its top.
    # With no fraction bit, the reciprocal of a step would underflow at that scale.
    return stage.max_exponent > 0 and stage.man > 0 and not stage.is_fixed


def _has_few_values(factor: KernelFormat) -> bool:
    # The CPU's table of products has a row for each factor, told apart by three fraction bits.
    return factor.precision <= 4 and factor.bits <= 8 and factor.step_exponent > -127


def _quick_scale(emulated: list[FloatFormat], lane: Lane, careful_scale: int) -> int:
    """The scale at which any value in a format's top binade overflows the lane as it is rounded."""
    # Ties-to-even needs room above the format, so it sets the scale where the modes are mixed.
    leading = [stage for stage in emulated if ties_to_even(stage)] or emulated
    return max([careful_scale, *(top_scale(stage, lane) + 1 for stage in leading)])


def _careful_scale(stages: list[FloatFormat], lane: Lane) -> int:
    """Zero, except that 8-bit exponents in float32 lanes must move down to make room."""
    return min(0, *(top_scale(stage, lane) for stage in stages))


def _plain_add_is_enough(arithmetic: Arithmetic, total: FloatFormat, lane: Lane) -> bool:
    """Whether adding in the lane and then rounding equals rounding the exact sum."""
    bits = arithmetic.term_bits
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
        total.rounding in NEAREST_MODES
        and max(bits, total.precision) + total.precision + 2 <= lane.precision
        and (bits <= total.precision or top - total.step_exponent <= lane.precision)
    )


def _float32_is_enough(arithmetic: Arithmetic, stages: list[FloatFormat]) -> bool:
    """Whether float32 lanes give the exact answers under ties-to-even. Float64 lanes always do."""
    product = stages[0] if arithmetic.spec.product else None
    total = stages[-1]
    emulated = [stage for stage in stages if stage != FLOAT32]
    # The rounding tricks need more than man + 2 spare bits, and a product with two to spare.
    if any(stage.man > 10 or stage.wraps for stage in emulated):
        return False
    if product in emulated and arithmetic.product_bits > FLOAT.precision - 2:
        return False
    if total in emulated and not _plain_add_is_enough(arithmetic, total, FLOAT):
        return False
    scale = _careful_scale(stages, FLOAT)
    if scale and FLOAT32 in arithmetic.stages:
        return False
    # A factor is multiplied by 2^s on its own, before it meets the other.
    highest = max(arithmetic.a.max_exponent, arithmetic.b.max_exponent) + scale
    if product in emulated and highest + extra_bits(product, FLOAT) > FLOAT.max_exponent:
        return False
    # Nothing may lose bits to float32's underflow at the working scale.
    operands = arithmetic.a, arithmetic.b, arithmetic.bias
    steps = [part.step_exponent for part in (*operands, *emulated)]
    if product is None and total in emulated:
        steps.append(arithmetic.product_step)
    return min(steps) + scale >= FLOAT32.step_exponent


def _pair_type(arithmetic: Arithmetic) -> str | None:
    """Returns the CUDA type whose 16-bit instructions compute this arithmetic, if any does."""
    for name, half in (("Half2", FLOAT16), ("Bfloat2", BFLOAT16)):
        operands_fit = all(
            part.precision <= half.precision
            and part.step_exponent >= half.step_exponent
            and max(part.largest, -part.lowest) <= half.largest
            for part in (arithmetic.a, arithmetic.b)
        )
        if operands_fit and all(stage == half for stage in arithmetic.stages):
            return name
    return None
