"""The steps that operators other than products are made of.

A step is one elementary operation on tensors, such as an addition. It is computed exactly, and its
result is rounded.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpbench.formats import (
    FLOAT32,
    FloatFormat,
    Format,
    KernelFormat,
    RoundedMultiplier,
    SequentialSum,
    Spec,
)
from mpbench.kernels.plans import Operation
from mpbench.ops.library import clipped_op, combine_op, einsum_op
from mpbench.ops.precision import Precision, round_to
from mpbench.ops.seeds import draw_seed
from mpbench.torch_internals import is_view

Saved = tuple[Tensor | None, ...]  # what an operator's backward pass needs
RoleAndTensor = tuple[str | None, Tensor | None]

_FLOAT32_STEPS = Spec(FLOAT32, RoundedMultiplier(FLOAT32), SequentialSum(FLOAT32))


@dataclass(frozen=True)
class Steps:
    """The elementary operations of one pass, each with its result in the spec's sum format.

    With `/fp32` they are PyTorch's own.
    """

    spec: Spec
    operands: tuple[Format, ...]  # the formats of the tensors that enter

    @classmethod
    def of(cls, spec: Spec, operands: tuple[Format, ...]) -> "Steps":
        """Returns the steps of a spec.

        They are in float32 if the spec has a matrix unit, or multiplies or adds the integer codes
        of scaled operands, since only products can run on those. For the same reason, exact
        products take the place of a table multiplier.
        """
        if spec.table:
            spec = spec.with_exact_products
        if spec.sum is None:
            return cls(spec, operands)
        adds_codes = spec.operands.is_scaled and spec.sum.is_fixed
        multiplies_codes = spec.product is not None and spec.product.counts_codes
        if spec.accumulator.unit or adds_codes or multiplies_codes:
            return cls(_FLOAT32_STEPS, operands)
        return cls(spec, operands)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns `a + b`, rounded."""
        if self.spec.sum is None:
            return a + b
        return _combine(Operation.ADD, a, b, self.spec.sum)

    def subtract(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns `a - b`, rounded."""
        return self.add(a, -b)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns `a * b`, rounded to the product's format and then to the sum's."""
        sum_format = self.spec.sum
        if sum_format is None:
            return a * b
        product_format = self.spec.product or sum_format
        out = _combine(Operation.MULTIPLY, a, b, product_format)
        return out if product_format == sum_format else round_to(out, sum_format)

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns `a / b`, rounded."""
        if self.spec.sum is None:
            return a / b
        return _combine(Operation.DIVIDE, a, b, self.spec.sum)

    def evaluate(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Computes `function` in float64 and rounds the result. It gets copies to overwrite."""
        sum_format = self.spec.sum
        if sum_format is None:  # PyTorch's last bit can depend on the layout
            copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
            return function(*copies)
        value = function(*(tensor.double() for tensor in tensors))
        seed = draw_seed(sum_format.stochastic)
        return combine_op(Operation.NARROW, value, None, sum_format.key, seed)

    def total(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Returns one sum over `axes`, in their order. The axes stay, with size 1."""
        if self.spec.sum is None:
            return x.contiguous().sum(list(axes), keepdim=True) if axes else x.clone()
        spec = _summing_spec(self)
        ones = x.new_ones([1] * x.dim())
        summed = [axis % x.dim() for axis in axes]
        return einsum_op(x, ones, None, spec.key, spec.key, draw_seed(spec.stochastic), summed)

    def mean(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Returns the `total` over `axes`, divided by the count of its terms."""
        count = math.prod([x.shape[axis] for axis in axes])
        return self.divide(self.total(x, axes), x.new_full((), count))

    def total_to(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Sums `x` down to `shape`, as for the gradient of an operand that was broadcast."""
        sizes = [1] * (x.dim() - len(shape)) + list(shape)
        axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
        if axes:
            x = self.total(x, axes)
        return x.reshape(shape)


class Operator(Protocol):
    """The two passes of an operator, written in steps. Each operator names its own tensors."""

    def forward(self, steps: Steps, *operands: Any) -> tuple[Tensor, Saved]:
        """Returns a new tensor from rounded operands, and what `backward` needs."""

    def backward(self, steps: Steps, gradient: Tensor, *saved: Any) -> Sequence[Tensor | None]:
        """Returns the gradients of the first operands, from a rounded gradient."""


def operate(operator: Operator, precision: Precision, *operands: RoleAndTensor) -> Tensor:
    """Runs an operator in a layer's arithmetic, and records it for the backward pass.

    Args:
        operator: What to compute.
        precision: The layer's arithmetic.
        *operands: Each tensor with the role that says how it is rounded, such as "input". One with
            no role is a constant, and is not rounded.
    """
    roles, tensors = zip(*operands, strict=True)
    return precision.finish(_Operation.apply(operator, precision, roles, *tensors))


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        operator: Operator,
        precision: Precision,
        roles: Sequence[str | None],
        *tensors: Tensor | None,
    ) -> Tensor:
        rounded = [
            precision.rounded(role, tensor) if role and tensor is not None else tensor
            for role, tensor in zip(roles, tensors, strict=True)
        ]
        formats = tuple(precision.format(role) for role in roles if role)
        out, saved = operator.forward(Steps.of(precision.forward, formats), *rounded)
        ctx.clipped = {}  # by the index of an operand, the elements that its fixed range clips
        for i, (role, tensor) in enumerate(zip(roles, tensors, strict=True)):
            if role and ctx.needs_input_grad[3 + i] and precision.format(role).calibrated:
                ctx.clipped[i] = clipped_op(tensor, str(precision.format(role)))
        ctx.operator = operator
        ctx.precision = precision
        ctx.save_for_backward(*(_safe_to_keep(tensor, tensors) for tensor in saved))
        return out.detach() if is_view(out) else out  # a view could not be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        precision = ctx.precision
        steps = Steps.of(precision.backward, (precision.format("gradient"),))
        rounded = precision.rounded("gradient", gradient)
        of_operands = list(ctx.operator.backward(steps, rounded, *ctx.saved_tensors))
        for i, is_clipped in ctx.clipped.items():
            of_operands[i] = of_operands[i].masked_fill(is_clipped, 0)
        # The operator, the precision and the roles have no gradients.
        gradients = [None, None, None, *of_operands]
        wanted = ctx.needs_input_grad
        return tuple(gradients[i] if needed else None for i, needed in enumerate(wanted))


def _safe_to_keep(tensor: Tensor | None, operands: Sequence[Tensor | None]) -> Tensor | None:
    """Copies an operand that needed no rounding, since the caller may overwrite it next."""
    if tensor is not None and any(tensor is operand for operand in operands):
        return tensor.clone()
    return tensor


def _combine(operation: Operation, a: Tensor, b: Tensor, target: KernelFormat) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    return combine_op(operation, a, b, target.key, draw_seed(target.stochastic))


@lru_cache(maxsize=1024)
def _summing_spec(steps: Steps) -> Spec:
    """Returns the spec under which an einsum of x and 1 is the sum of x.

    Rounding x, and its product with 1, to a format that holds it changes nothing.
    """
    assert steps.spec.sum is not None
    holding = _format_holding([*steps.operands, steps.spec.sum])
    return Spec(holding, RoundedMultiplier(holding), steps.spec.accumulator)


def _format_holding(formats: Sequence[Format]) -> KernelFormat:
    """Returns the narrowest IEEE format that has the values of all these."""
    unscaled = [target.kernel_format or FLOAT32 for target in formats]
    lowest = min(target.min_exponent for target in unscaled)
    highest = max(_highest_exponent(target) for target in unscaled)
    man = max(target.precision - 1 for target in unscaled)
    for exp in range(2, FLOAT32.exp + 1):
        candidate = FloatFormat(exp, max(man, 1))
        if candidate.min_exponent <= lowest and highest <= candidate.max_exponent:
            return candidate
    return FLOAT32


def _highest_exponent(target: KernelFormat) -> int:
    """Counts two's complement's most negative value, a binade above its largest."""
    return target.max_exponent + 1 if target.is_fixed else target.max_exponent
