"""Runs the commonest operators in one pass over memory, with the bits that `Steps` gives.

This is for inference, since it keeps nothing for a backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from mpbench.formats import FLOAT32, FloatFormat, Spec
from mpbench.kernels.fusion import (
    TABLE_SIZE,
    TABLED_FRACTION_BITS,
    Chain,
    Fusion,
    can_fuse,
    can_table,
)
from mpbench.kernels.launch import BACKENDS, Operand, combine, fuse
from mpbench.kernels.plans import Operation
from mpbench.kernels.shortcuts import rounding_fits_float32
from mpbench.ops.operators.steps import Steps
from mpbench.ops.precision import Precision
from mpbench.torch_internals import count_dispatch_modes

Function = Callable[[Tensor], Tensor]

_TABLES_KEPT = 32  # of 2 MB each


@dataclass(frozen=True)
class FusedSteps:
    """The operators of a spec with one format for its operands, and one for all its steps."""

    operand: FloatFormat
    sum: FloatFormat

    @staticmethod
    def for_call(precision: Precision, *tensors: Tensor) -> "FusedSteps | None":
        """Returns the fused steps for these float32 operands, or None if `Steps` must run."""
        # A dispatch mode, such as the tracer of `explain`, must see each step.
        if type(precision) is not Precision or precision.quantisers or count_dispatch_modes():
            return None
        if tensors[0].device.type not in BACKENDS or not all(map(_is_plain_data, tensors)):
            return None
        return _fused_steps_of(precision.forward)

    def combine(self, chain: Chain, a: Tensor, b: Tensor) -> Tensor:
        """Returns the sum or the product of `a`, and of `b`, which has a's shape."""
        return fuse(Fusion(chain, self.operand, self.sum), a, b)

    def normalise(self, x: Tensor, parameters: Tensor, scale_of: Function) -> Tensor:
        """Normalises by a stack of the mean, variance, weight and bias, which broadcast to `x`."""
        rounded = Operand(parameters, self.operand).rounded()
        mean, variance = rounded[0], rounded[1]
        variance.copy_(_evaluate(scale_of, variance, self.sum))
        fusion = Fusion(Chain.NORMALISE, self.operand, self.sum)
        return fuse(fusion, x, mean.expand_as(x), other_gap=rounded.stride(0))

    def look_up(self, function: Function, x: Tensor) -> Tensor | None:
        """Returns a function of each element from a table, or None if there can be no table.

        Functions that compare equal share a table.
        """
        table = _table_of(function, self.sum, x.device) if can_table(self.operand) else None
        if table is None:
            return None
        operand = self.operand
        if not rounding_fits_float32(operand):
            x, operand = Operand(x, operand).rounded(), FLOAT32
        return fuse(Fusion(Chain.LOOK_UP, operand, FLOAT32), x, table)


def _is_plain_data(tensor: Tensor) -> bool:
    """Whether a tensor needs no gradient, and its memory holds its values as they are."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return False
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()


@lru_cache(maxsize=1024)
def _fused_steps_of(spec: Spec) -> FusedSteps | None:
    operand = spec.operands
    if spec.requant or not operand == spec.weight_format == spec.bias_format:
        return None
    steps = Steps.of(spec, (operand,)).spec
    if steps.product not in (None, steps.sum) or not (can_fuse(operand) and can_fuse(steps.sum)):
        return None
    assert isinstance(operand, FloatFormat)
    assert isinstance(steps.sum, FloatFormat)
    return FusedSteps(operand, steps.sum)


def _evaluate(function: Function, x: Tensor, target: FloatFormat) -> Tensor:
    return combine(Operation.NARROW, function(x.double()), None, target)


@lru_cache(maxsize=_TABLES_KEPT)
def _table_of(function: Function, target: FloatFormat, device: torch.device) -> Tensor | None:
    """Returns a function's rounded results for all the values that a table covers.

    PyTorch has one routine for vectors and one for the elements left over, whose last bits may
    differ. If that shows after rounding, a result depends on its place, and there is no table.
    """
    patterns = torch.arange(TABLE_SIZE, dtype=torch.int32, device=device)
    values = (patterns << (FLOAT32.man - TABLED_FRACTION_BITS)).view(torch.float32)
    table = _evaluate(function, values, target)
    with_gaps = values.double().repeat_interleave(2)[::2]
    one_by_one = _evaluate(function, with_gaps, target)
    return table if torch.equal(table.view(torch.int32), one_by_one.view(torch.int32)) else None
