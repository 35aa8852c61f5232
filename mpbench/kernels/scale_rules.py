"""How a scale follows from the range of the elements that share it, as csrc/scales.h computes."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from mpbench.formats import FLOAT32, KernelFormat, Scale, parse_format
from mpbench.kernels.rounding_reference import exact, round_exactly

MAX_SHARED_EXPONENT = 127
NVFP4_SCALE = parse_format("e4m3fn:sat").element


@dataclass(frozen=True, eq=False)
class ScaleRule:
    """One way to find scales. `scale_rule` and `tensor_scale_rule` make them."""

    sort: Scale
    element: KernelFormat
    steps: float  # how many scales the range spans
    if_zero: float = 1  # takes the place of a scale of zero
    rounds_up: bool = False  # a power of two, so that the largest element never saturates

    @property
    def name(self) -> str:
        """The sort's name in C++."""
        return self.sort.name.title().replace("_", "")

    def reference(self, low: float, high: float, tensor_scale: float) -> tuple[float, int]:
        """Computes one scale and zero point plainly, for a kernel to be checked against."""
        largest = max(-low, high)
        if self.sort is Scale.SYMMETRIC:
            return float(np.float32(largest / self.steps)) or self.if_zero, 0
        if self.sort is Scale.ZERO_POINT:
            scale = float(np.float32((high - low) / self.steps)) or self.if_zero
            return scale, min(round(-low / scale), int(self.steps))
        if self.sort is Scale.NVFP4:
            block_scale = round_exactly(
                exact(largest) / exact(tensor_scale * self.steps), NVFP4_SCALE
            )
            return (float(block_scale) or self.if_zero) * tensor_scale, 0
        scale = math.ldexp(0.5, math.frexp(largest)[1]) / self.steps if largest else 0
        if self.rounds_up and largest > scale * self.element.largest:
            scale *= 2
        return min(max(scale, 2.0**-MAX_SHARED_EXPONENT), 2.0**MAX_SHARED_EXPONENT), 0


@cache
def scale_rule(sort: Scale, element: KernelFormat, rounds_up: bool = False) -> ScaleRule:
    """Returns the rule of a scaled format. An unsigned one's `element` ends at its top code."""
    if sort is Scale.POWER_OF_TWO:  # a block's largest magnitude gets the largest exponent
        return ScaleRule(sort, element, 2.0**element.max_exponent, rounds_up=rounds_up)
    # In a table with no zero, only the least of scales leaves zeros as good as zero.
    if_zero = 1 if element.has_zero else FLOAT32.smallest
    return ScaleRule(sort, element, element.largest, if_zero)


@cache
def tensor_scale_rule(element: KernelFormat) -> ScaleRule:
    """Returns the rule of nvfp4's float32 scale, under which each block has one in e4m3fn."""
    return ScaleRule(Scale.SYMMETRIC, element, element.largest * NVFP4_SCALE.largest)
