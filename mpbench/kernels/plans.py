"""Kernel plans: the C++ definitions and the constants that specialise a kernel to an arithmetic.

A format's style, which is how it rounds, underflows and overflows, is a compile-time constant.
Its widths are run-time values, so formats that take the same shortcuts share one build.

A contraction is any sum of products. A stage is the format of its products or of its sums, and
the lane is the type, float or double, that its kernel computes in.
"""

import ctypes
import math
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache

from mpbench.errors import InputError
from mpbench.formats import (
    FLOAT32,
    FloatFormat,
    KernelFormat,
    parse_spec,
)
from mpbench.formats.float_format import FLOAT16
from mpbench.formats.matrix_units import MatrixUnit
from mpbench.kernels import unit_plans
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.fusion import Fusion
from mpbench.kernels.layout import DOUBLE, EXTREMES, FLOAT, SCALING, Lane
from mpbench.kernels.preludes import contraction_prelude
from mpbench.kernels.scale_rules import NVFP4_SCALE, ScaleRule
from mpbench.kernels.shortcuts import (
    Shortcuts,
    proven_shortcuts,
    rounding_fits_float32,
    zeros_count,
)
from mpbench.kernels.styles import grid_of, style_of

_TERMS_BETWEEN_CARRIES = 256  # of an exact sum, as in csrc/exact_sum.h
# A sum with unbounded range is a float with these widths, which float64 lanes can still round to.
_UNBOUNDED_EXP = 9
_UNBOUNDED_FIXED_MAN = 48


class Operation(StrEnum):
    """What a rounding pass rounds, as in csrc/layout.h."""

    ROUND = "Round"  # a float32 tensor
    NARROW = "Narrow"  # a float64 tensor
    ADD = "Add"
    MULTIPLY = "Multiply"
    DIVIDE = "Divide"
    SCALE = "Scale"  # the quotient by a float64 tensor of scales
    RESCALE = "Rescale"  # the same, and the result is multiplied by the scales again


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """All that a back end needs to build and launch a kernel, besides the tensors."""

    # The format that it rounds to, its contraction, scales or chain, or None if it finds extremes.
    computes: KernelFormat | Arithmetic | ScaleRule | Fusion | None
    lane: Lane
    prelude: str  # the C++ definitions that specialise a kernel
    job: ctypes.Structure  # the kernel's argument, with only its constants filled in
    pair: str | None = None  # the CUDA type whose 16-bit instructions are this arithmetic
    light: bool = False  # a step takes few enough registers for CUDA's largest tiles
    operation: Operation = Operation.ROUND


@cache
def rounding_plan(
    target: KernelFormat, operation: Operation = Operation.ROUND, has_zero_point: bool = False
) -> KernelPlan:
    """Returns the plan of the kernel that rounds the exact results of `operation` to a format.

    With a zero point, the format holds an unsigned one's codes less that zero point.
    """
    lane = FLOAT if operation is Operation.ROUND and rounding_fits_float32(target) else DOUBLE
    source = DOUBLE if operation is Operation.NARROW else FLOAT
    other = DOUBLE if operation in (Operation.SCALE, Operation.RESCALE) else FLOAT
    prelude = (
        f"using Real = {lane.name};\nusing Source = {source.name};\nusing Other = {other.name};\n"
        f"using ElementStyle = {style_of(target, lane, on_grid=False)};\n"
        f"constexpr Operation kOperation = Operation::{operation};\n"
        f"constexpr bool kHasZeroPoint = {int(has_zero_point)};"
    )
    top_code = target.largest if has_zero_point else 0
    job = lane.rounding(grid=grid_of(target, lane, scale=0), top_code=top_code)
    return KernelPlan(target, lane, prelude, job, operation=operation)


@cache
def fusion_plan(fusion: Fusion) -> KernelPlan:
    """Returns the plan of the kernel that takes each element through a chain of steps."""
    lane, operand, total = fusion.lane, fusion.operand, fusion.sum

    def spelled(target: FloatFormat) -> str:
        style = style_of(target, lane, on_grid=False)
        return f"FusedFormat<{style}, {int(target.has_negative_zero)}, {int(target == FLOAT16)}>"

    prelude = (
        f"using Real = {lane.name};\n"
        "struct FusionPlan {\n"
        f"  using Operand = {spelled(operand)};\n"
        f"  using Sum = {spelled(total)};\n"
        f"  static constexpr Chain chain = Chain::{fusion.chain};\n"
        f"  static constexpr bool sticky = {int(lane is DOUBLE)};\n"
        "};"
    )
    job = lane.fusing(operand=grid_of(operand, lane, scale=0), sum=grid_of(total, lane, scale=0))
    return KernelPlan(fusion, lane, prelude, job)


EXTREMES_PLAN = KernelPlan(None, FLOAT, prelude="", job=EXTREMES())


@cache
def scaling_plan(rule: ScaleRule) -> KernelPlan:
    """Returns the plan of the kernel that finds the scales of blocks, and rounds under them."""
    styles = (style_of(target, DOUBLE, on_grid=False) for target in (rule.element, NVFP4_SCALE))
    arguments = ", ".join(["V", f"ScaleRule::{rule.name}", *styles])
    job = SCALING(
        rounds_up=rule.rounds_up,
        grid=grid_of(rule.element, DOUBLE, scale=0),
        scale_grid=grid_of(NVFP4_SCALE, DOUBLE, scale=0),
        steps=rule.steps,
        if_zero=rule.if_zero,
        largest=rule.element.largest,
    )
    prelude = f"template <class V>\nusing Scale = BlockScale<{arguments}>;"
    return KernelPlan(rule, DOUBLE, prelude, job)


@cache
def contraction_plan(arithmetic: Arithmetic, for_gpu: bool = False) -> KernelPlan:
    """Returns the plan of a contraction, with each shortcut that is proven to change no bit.

    Most GPUs are slow in float64, so a plan `for_gpu` spends more instructions to avoid it.

    Raises:
        InputError: An integer sum would get terms that are no integers, or a block-scaled unit
            factors with no scales.
    """
    resolved = _resolved_and_checked(arithmetic)
    unit = resolved.spec.accumulator.unit
    if unit:
        return _unit_plan(resolved, unit, unit_plans.fastest_lane(resolved, unit))
    return _stage_plan(resolved, proven_shortcuts(resolved, for_gpu))


def general_plan(arithmetic: Arithmetic, for_gpu: bool = False) -> KernelPlan:
    """Returns the plan with no shortcut, for any device, whose bits every other plan must give."""
    resolved = _resolved_and_checked(arithmetic)
    unit = resolved.spec.accumulator.unit
    if unit:
        return _unit_plan(resolved, unit, unit_plans.general_lane(unit))
    return _stage_plan(resolved, Shortcuts())


@cache
def unbounded_plan(arithmetic: Arithmetic) -> KernelPlan:
    """Returns a plan for csrc/cpu/partial_sums.cpp, whose sum rounds alike and never overflows."""
    resolved = arithmetic.with_integer_stages_resolved()
    total = resolved.spec.accumulator.own_format
    assert isinstance(total, FloatFormat)
    if total.is_fixed and resolved.term_step >= total.step_exponent:
        return _stage_plan(resolved, Shortcuts(plain_add=True, sum_on_grid=True))
    # Fixed point becomes the subnormals of a float.
    man = _UNBOUNDED_FIXED_MAN if total.has_integer_codes else total.man
    unbounded = FloatFormat(
        _UNBOUNDED_EXP,
        man,
        rounding=total.rounding,
        random_bits=total.random_bits,
        underflow=total.underflow,
        own_bias=1 - total.step_exponent - man,
    )
    accumulator = resolved.spec.accumulator.map_format(lambda _: unbounded)
    spec = replace(resolved.spec, accumulator=accumulator)
    return _stage_plan(replace(resolved, spec=spec), Shortcuts())


def plan_for(text: str, for_gpu: bool = False) -> KernelPlan:
    """Returns the plan of a spec's forward pass."""
    spec = parse_spec(text)
    arithmetic = Arithmetic(spec.operands.element, spec.weight_format.element, spec)
    return contraction_plan(arithmetic, for_gpu)


def _resolved_and_checked(arithmetic: Arithmetic) -> Arithmetic:
    resolved = arithmetic.with_integer_stages_resolved()
    unit = resolved.spec.accumulator.unit
    if unit:
        unit_plans.check_factors(resolved, unit)
    total = resolved.sum
    if (
        total.wraps or total.precision > FLOAT32.precision
    ) and resolved.term_step < total.step_exponent:
        raise InputError(
            f"the sum of {arithmetic.spec} takes only integers; make its products exact or intN"
        )
    return resolved


def _stage_plan(arithmetic: Arithmetic, shortcuts: Shortcuts) -> KernelPlan:
    """Returns the plan of a contraction that rounds one addition at a time."""
    spec = arithmetic.spec
    lane = shortcuts.lane
    total = arithmetic.sum
    product = spec.product or total  # a fused kernel ignores it

    def constants(scale: int, quick: bool) -> ctypes.Structure:
        return lane.mac_constants(
            product=grid_of(product, lane, scale, quick),
            sum=grid_of(total, lane, scale, quick),
            scale=math.ldexp(1, scale),
            unscale=math.ldexp(1, -scale),
        )

    job = lane.contraction(
        chunk=_TERMS_BETWEEN_CARRIES if spec.accumulator.is_exact else spec.accumulator.chunk,
        product_step=math.ldexp(1, arithmetic.product_step),
        last_place=math.ldexp(1, arithmetic.term_step),
        quick=constants(shortcuts.quick_scale, quick=True),
        careful=constants(shortcuts.careful_scale, quick=False),
    )
    if shortcuts.split_terms:
        job.chunk = shortcuts.split_terms
        job.last_place = math.ldexp(1, total.step_exponent)
        job.high_place = math.ldexp(1, total.step_exponent + total.bits // 2)
    prelude = contraction_prelude(
        arithmetic,
        lane,
        product_style=style_of(product, lane, shortcuts.product_on_grid),
        sum_style=style_of(total, lane, shortcuts.sum_on_grid),
        splits=shortcuts.split_terms > 0,
        fused=spec.product is None,
        sticky=not (shortcuts.plain_add or spec.accumulator.is_exact),
        coded=spec.table is not None,
        zeros_count=zeros_count(spec),
        factor_splits=shortcuts.factor_splits,
        has_quick=shortcuts.has_quick,
        few_values=shortcuts.few_values,
    )
    return KernelPlan(arithmetic, lane, prelude, job, shortcuts.pair, shortcuts.light)


def _unit_plan(arithmetic: Arithmetic, unit: MatrixUnit, lane: Lane) -> KernelPlan:
    prelude = unit_plans.unit_prelude(arithmetic, unit, lane)
    return KernelPlan(arithmetic, lane, prelude, unit_plans.unit_job(arithmetic, unit, lane))
