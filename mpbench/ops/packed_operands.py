"""Gives the plain values of operands that reach a contraction with more packed into them.

A table multiplier's operand holds its code too (see kernels/product_tables.py), and a block-scaled
unit's holds its block's scale (see kernels/block_scales.py).
"""

from collections.abc import Callable

from torch import Tensor

from mpbench.formats import FLOAT32
from mpbench.kernels.block_scales import PackedFormat, packed_values
from mpbench.kernels.launch import Operand


def decoded(operand: Operand) -> Operand:
    """Returns the elements of a table multiplier's operand."""
    step = 2.0**operand.format.step_exponent
    return operand._replace(tensor=_in_same_layout(operand.tensor, lambda x: x.floor() * step))


def with_scales_applied(operand: Operand) -> Operand:
    """Returns a block-scaled unit's operand as elements times scales, and any other as it is."""
    if not isinstance(operand.format, PackedFormat):
        return operand
    return Operand(_in_same_layout(operand.tensor, packed_values), FLOAT32)


def _in_same_layout(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Changes each element, and keeps the strides by which a contraction reads them."""
    if not tensor.numel():
        return tensor
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((size - 1) * stride for size, stride in axes)
    return change(tensor.as_strided((extent,), (1,))).as_strided(tensor.shape, tensor.stride())
