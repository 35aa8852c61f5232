"""Spells a format out for csrc/arithmetic.h: a compile-time Style, and a run-time Grid.

A Style says how the format rounds, underflows and overflows, and a Grid holds the constants that
follow from its widths. The lane is the type that a kernel computes in, float or double. A binade is
the values that share an exponent.
"""

import ctypes
import math

from mpbench.formats import (
    FLOAT32,
    FloatFormat,
    KernelFormat,
    RoundingMode,
    Specials,
    TableFormat,
    Underflow,
)
from mpbench.kernels.layout import FLOAT, Lane
from mpbench.kernels.value_tables import direct_fraction_bits, is_direct

_MODES = {
    RoundingMode.EVEN: "Even",
    RoundingMode.AWAY: "Away",
    RoundingMode.ZERO: "Zero",
    RoundingMode.UP: "Up",
    RoundingMode.DOWN: "Down",
    RoundingMode.ODD: "Odd",
    RoundingMode.STOCHASTIC: "Stochastic",
}
_UNDERFLOWS = {
    Underflow.GRADUAL: "Gradual",
    Underflow.NO_SUBNORMALS: "NoSubnormals",
    Underflow.FLUSH: "Flush",
}
NEAREST_MODES = (RoundingMode.EVEN, RoundingMode.AWAY)


def is_native(stage: FloatFormat, lane: Lane) -> bool:
    """Whether the lane's own instructions round to this format."""
    return lane is FLOAT and stage == FLOAT32


def ties_to_even(stage: FloatFormat) -> bool:
    """Whether the format breaks ties as the lanes do, by the last fraction bit."""
    return stage.rounding is RoundingMode.EVEN and (stage.man > 0 or stage.exp == 1)


def extra_bits(stage: FloatFormat, lane: Lane) -> int:
    """Returns how many more significant bits the lane has than the format."""
    return lane.precision - stage.precision


def top_scale(stage: FloatFormat, lane: Lane) -> int:
    """Returns the n for which 2^n moves the format's top binade to the top of the lane's range.

    Ties-to-even rounds by adding a constant that is `extra_bits` binades higher, so room is left
    for that constant.
    """
    room = extra_bits(stage, lane) if ties_to_even(stage) else 0
    return lane.max_exponent - stage.max_exponent - room


def overflow_style(stage: FloatFormat) -> str:
    """Returns the name of the header's way of handling this format's overflow."""
    if stage.is_fixed:
        return "Wrapped" if stage.wraps else "Clamped"
    if stage.rounding in (RoundingMode.ZERO, RoundingMode.ODD) and math.isinf(stage.overflow):
        return "Stopped"
    if stage.saturates or stage.rounding not in (*NEAREST_MODES, RoundingMode.STOCHASTIC):
        return "Mixed"
    # The kernel makes an infinity by scaling up until the lane overflows, in one multiplication.
    if stage.specials is Specials.IEEE and stage.max_exponent > 0:
        return "Infinite"
    return "NotANumber" if math.isnan(stage.overflow) else "Mixed"


def style_of(stage: KernelFormat, lane: Lane, on_grid: bool, overflow: str | None = None) -> str:
    """Returns the C++ type that rounds to a format.

    Args:
        stage: The format.
        lane: The type that the kernel computes in.
        on_grid: Whether all that is rounded is a multiple of the format's least step.
        overflow: Takes the place of the format's own `overflow_style`.
    """
    if isinstance(stage, TableFormat):
        mode = "Stochastic" if stage.stochastic else "Listed"
        return f"TableStyle<Mode::{mode}, {int(is_direct(stage, lane))}>"
    if on_grid and stage.is_fixed:
        mode = "Exact"
    elif stage.rounding is RoundingMode.EVEN and not ties_to_even(stage):
        mode = "EvenCode"
    else:
        mode = _MODES[stage.rounding]
    arguments = [
        int(is_native(stage, lane)),
        f"Mode::{mode}",
        f"Underflow::{_UNDERFLOWS[stage.underflow]}",
        int(on_grid and stage.underflow is not Underflow.NO_SUBNORMALS),
        f"Overflow::{overflow or overflow_style(stage)}",
        int(stage.man > 0),
    ]
    return f"Style<{', '.join(map(str, arguments))}>"


def grid_of(stage: KernelFormat, lane: Lane, scale: int, quick: bool = False) -> ctypes.Structure:
    """Returns the constants that round to a format, for numbers held times 2^`scale`."""
    noise_mask = ((1 << stage.random_bits) - 1) << (32 - stage.random_bits)
    if isinstance(stage, TableFormat):  # whose arrays lie on a job's device
        return lane.grid(noise_mask=noise_mask, man=direct_fraction_bits(stage) or 0)
    shift = extra_bits(stage, lane) if ties_to_even(stage) else -stage.man

    def scaled(exponent: int) -> float:
        # Some constants leave the lane's range in the quick pass, which gives up or omits them.
        return math.ldexp(1, exponent + scale) if exponent + scale < 1024 else math.inf

    to_top = lane.max_exponent - stage.max_exponent - scale
    if quick:
        to_top += 1
    to_top = min(to_top, lane.max_exponent)
    return lane.grid(
        noise_mask=noise_mask,
        man=stage.man,
        shift=math.ldexp(1, shift),
        shift_less_one=math.ldexp(1, shift) - 1,
        low=scaled(stage.min_exponent + shift),
        high=scaled(stage.max_exponent + shift),
        gap=scaled(stage.min_exponent + stage.man + shift),
        min_normal=scaled(stage.min_exponent),
        largest=stage.largest * scaled(0),
        lowest=stage.lowest * scaled(0),
        overflow=stage.overflow * scaled(0),
        to_top=math.ldexp(1, to_top),
        from_top=math.ldexp(1, -to_top),
    )
