"""The width of a sum: all the bits of an integer or of fixed point, and a float's exponent bits."""

from dataclasses import replace

from mpbench.errors import InputError
from mpbench.formats import FloatFormat, Spec, TableFormat
from mpbench.formats.float_format import fixed_point
from mpbench.formats.names import INTEGER_SUM_BITS
from mpbench.kernels.plans import plan_for

_LEAST_WIDTH = 2
_FIXED_WIDTHS = range(_LEAST_WIDTH, 1000)  # as far as float64 can state their ranges
_EXPONENT_WIDTHS = range(_LEAST_WIDTH, 10)


def why_not_sized(spec: Spec) -> str | None:
    """Says why a spec's sum has no width to choose, or returns None if it has one."""
    accumulator = spec.accumulator
    if spec.sum is None:
        return "PyTorch adds in float32, in an order of its own"
    if accumulator.unit:
        return "a matrix unit's widths are part of its definition"
    if accumulator.is_exact:
        return "an exact sum is as wide as its terms need"
    if isinstance(spec.sum, TableFormat):
        return f"{spec.sum.name} is a table of values, with no bits to add or take away"
    return None


def sum_format(spec: Spec) -> FloatFormat:
    """Returns the format of a sum that can be sized."""
    assert isinstance(spec.sum, FloatFormat)
    return spec.sum


def width_of(target: FloatFormat) -> int:
    """Gives a sum's width."""
    return target.bits if target.has_integer_codes else target.exp


def width_to_hold(target: FloatFormat, lowest: float, highest: float) -> int | None:
    """Gives the least width at which a sum holds both values, or None if none does."""
    for width in _FIXED_WIDTHS if target.has_integer_codes else _EXPONENT_WIDTHS:
        resized = _with_width(target, width)
        if resized.lowest <= lowest and highest <= resized.largest:
            return width
    return None


def with_sum_width(spec: Spec, width: int | None) -> Spec:
    """Returns the spec with a sum of this width, or else with the widest that can be run."""
    present_format = sum_format(spec)
    widest = INTEGER_SUM_BITS[-1] if present_format.has_integer_codes else _EXPONENT_WIDTHS[-1]
    for tried in range(min(width or widest, widest), _LEAST_WIDTH - 1, -1):
        resized = _resized(spec, _with_width(present_format, tried))
        if _can_run(resized):
            return resized
    return spec


def _with_width(target: FloatFormat, width: int) -> FloatFormat:
    """Keeps fixed point's step, a float's fraction bits, and any bias that the user chose."""
    if not target.has_integer_codes:
        return replace(target, exp=width)
    resized = fixed_point(width, -target.step_exponent)
    return replace(target, man=resized.man, own_bias=resized.own_bias)


def _resized(spec: Spec, target: FloatFormat) -> Spec:
    return replace(spec, accumulator=spec.accumulator.map_format(lambda _: target))


def _can_run(spec: Spec) -> bool:
    try:
        plan_for(str(spec))
    except InputError:
        return False
    return True
