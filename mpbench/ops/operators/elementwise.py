"""Arithmetic element by element, functions of one value, and sums.

Each is built from `Steps`, whose every operation is exact and then rounded once. An operand's role,
`input` or `weight`, chooses the format that it is first rounded to.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from mpbench.kernels.fusion import Chain
from mpbench.ops.checks import as_float32
from mpbench.ops.operators.fused import FusedSteps
from mpbench.ops.operators.steps import Saved, Steps, operate
from mpbench.ops.precision import Precision
from mpbench.torch_internals import base_of

Axes = int | Sequence[int] | None
TensorOrNumber = Tensor | float


def is_weight(tensor: Tensor) -> bool:
    """Whether a tensor is a parameter, or a view of one."""
    return isinstance(base_of(tensor), torch.nn.Parameter)


@dataclass(frozen=True)
class _Binary:
    """An operator of two operands that broadcast."""

    shapes: tuple[torch.Size | None, ...]  # of each operand, or None if it needs no gradient
    chain: ClassVar[Chain | None] = None  # which runs it in one pass

    def forward(self, steps: Steps, a: Tensor, b: Tensor) -> tuple[Tensor, Saved]:
        raise NotImplementedError

    def gradient_terms(self, steps: Steps, side: int, gradient: Tensor, *saved: Tensor) -> Tensor:
        """Returns the gradient of `a` for side 0, or of `b` for side 1, in the output's shape."""
        raise NotImplementedError

    def backward(self, steps: Steps, gradient: Tensor, *saved: Tensor) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None, None]
        for side, shape in enumerate(self.shapes):
            if shape is not None:
                terms = self.gradient_terms(steps, side, gradient, *saved)
                gradients[side] = steps.total_to(terms, shape)
        return gradients


class _Add(_Binary):
    chain = Chain.ADD

    def forward(self, steps: Steps, a: Tensor, b: Tensor) -> tuple[Tensor, Saved]:
        return steps.add(a, b), ()

    def gradient_terms(self, steps: Steps, side: int, gradient: Tensor, *saved: Tensor) -> Tensor:
        return gradient


class _Subtract(_Binary):
    def forward(self, steps: Steps, a: Tensor, b: Tensor) -> tuple[Tensor, Saved]:
        return steps.subtract(a, b), ()

    def gradient_terms(self, steps: Steps, side: int, gradient: Tensor, *saved: Tensor) -> Tensor:
        return gradient if side == 0 else -gradient


class _Multiply(_Binary):
    chain = Chain.MULTIPLY

    def forward(self, steps: Steps, a: Tensor, b: Tensor) -> tuple[Tensor, Saved]:
        return steps.multiply(a, b), (a, b)

    def gradient_terms(self, steps: Steps, side: int, gradient: Tensor, *saved: Tensor) -> Tensor:
        a, b = saved
        return steps.multiply(gradient, b if side == 0 else a)


class _Divide(_Binary):
    def forward(self, steps: Steps, a: Tensor, b: Tensor) -> tuple[Tensor, Saved]:
        return steps.divide(a, b), (a, b)

    def gradient_terms(self, steps: Steps, side: int, gradient: Tensor, *saved: Tensor) -> Tensor:
        a, b = saved
        over_b = steps.divide(gradient, b)
        if side == 0:
            return over_b
        return -steps.multiply(over_b, steps.divide(a, b))


def _binary(
    operator: type[_Binary], precision: Precision, a: TensorOrNumber, b: TensorOrNumber
) -> Tensor:
    device = _device_of(a, b)
    operands = _as_operand(a, device), _as_operand(b, device)
    (x_role, x), (y_role, y) = operands
    if operator.chain and x_role and y_role:  # a chain would round a number too
        fused = FusedSteps.for_call(precision, x, y)
        if fused and x.device == y.device:
            return fused.combine(operator.chain, *torch.broadcast_tensors(x, y))
    shapes = tuple(tensor.shape if tensor.requires_grad else None for _, tensor in operands)
    return operate(operator(shapes), precision, *operands)


def _device_of(*values: TensorOrNumber) -> torch.device:
    """PyTorch lets a number, or a CPU tensor with no axes, meet a tensor on any device."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return tensors[0].device


def _as_operand(value: TensorOrNumber, device: torch.device) -> tuple[str | None, Tensor]:
    """Returns a value's role, which a number lacks, and the value as a float32 tensor."""
    if not isinstance(value, Tensor):
        return None, torch.full((), value, dtype=torch.float32, device=device)
    role = "weight" if is_weight(value) else "input"
    is_promoted = value.dim() == 0 or not value.is_floating_point()  # by PyTorch, to float32
    if is_promoted and not value.is_complex():
        return role, value.to(device, torch.float32)
    (operand,) = as_float32(value)
    return role, operand


def _times_alpha(precision: Precision, value: TensorOrNumber, alpha: float) -> TensorOrNumber:
    if alpha == 1:
        return value
    return multiply(precision, value, alpha) if isinstance(value, Tensor) else value * alpha


def add(
    precision: Precision, input: TensorOrNumber, other: TensorOrNumber, *, alpha: float = 1
) -> Tensor:
    """Simulates `torch.add`."""
    return _binary(_Add, precision, input, _times_alpha(precision, other, alpha))


def subtract(
    precision: Precision, input: TensorOrNumber, other: TensorOrNumber, *, alpha: float = 1
) -> Tensor:
    """Simulates `torch.sub`."""
    return _binary(_Subtract, precision, input, _times_alpha(precision, other, alpha))


def multiply(precision: Precision, input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """Simulates `torch.mul`."""
    return _binary(_Multiply, precision, input, other)


def divide(precision: Precision, input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """Simulates `torch.div`, with no rounding to a whole number."""
    return _binary(_Divide, precision, input, other)


@dataclass(frozen=True)
class _Function:
    """A function that works element by element. Its value is one step, and so is each gradient."""

    function: Callable[..., Tensor]

    def forward(self, steps: Steps, *operands: Tensor) -> tuple[Tensor, Saved]:
        return steps.evaluate(self.function, *torch.broadcast_tensors(*operands)), operands

    def backward(self, steps: Steps, gradient: Tensor, *saved: Tensor) -> list[Tensor]:
        broadcast = torch.broadcast_tensors(gradient, *saved)
        gradients = []
        for position, operand in enumerate(saved):
            terms = steps.evaluate(partial(self._times_slope, position), *broadcast)
            gradients.append(steps.total_to(terms, operand.shape))
        return gradients

    def _times_slope(self, position: int, gradient: Tensor, *operands: Tensor) -> Tensor:
        """Multiplies the gradient by the function's derivative in the operand at `position`."""
        with torch.enable_grad():
            varied = operands[position].requires_grad_()
            # Copies, because the function may work in place, as `relu_` does.
            value = self.function(*(operand.clone() for operand in operands))
        return torch.autograd.grad(value, varied, gradient)[0]


def evaluate(precision: Precision, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Simulates any differentiable function that works element by element."""
    operands = []
    for tensor in tensors:
        (operand,) = as_float32(tensor)
        operands.append(("input", operand))
    return operate(_Function(function), precision, *operands)


def activate(precision: Precision, function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Does what `evaluate` does, for a function that is worth a table. Equal ones share it."""
    (x,) = as_float32(input)
    fused = FusedSteps.for_call(precision, x)
    out = fused.look_up(function, x) if fused else None
    return evaluate(precision, function, x) if out is None else out


@dataclass(frozen=True)
class _Reduce:
    """A sum or a mean over some axes."""

    input_shape: torch.Size
    axes: list[int]
    average: bool

    def forward(self, steps: Steps, x: Tensor) -> tuple[Tensor, Saved]:
        if self.average:
            return steps.mean(x, self.axes), ()
        return steps.total(x, self.axes), ()

    def backward(self, steps: Steps, gradient: Tensor) -> list[Tensor]:
        if self.average:
            count = math.prod([self.input_shape[axis] for axis in self.axes])
            gradient = steps.divide(gradient, gradient.new_full((), count))
        return [gradient.expand(self.input_shape)]


def axes_of(x: Tensor, dim: Axes) -> list[int]:
    """Returns the axes that `dim` names, in ascending order. None, or no axes, means all."""
    all_axes = range(x.dim())
    if not all_axes:
        return []
    if isinstance(dim, int):
        return [all_axes[dim]]
    return sorted({all_axes[axis] for axis in dim or all_axes})


def _reduce(
    precision: Precision,
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    average: bool,
) -> Tensor:
    (x,) = as_float32(input if dtype is None else input.to(dtype))
    axes = axes_of(x, dim)
    out = operate(_Reduce(x.shape, axes, average), precision, ("input", x))
    return out if keepdim or not axes else out.squeeze(axes)


def total(precision: Precision, *args: Any, **kwargs: Any) -> Tensor:
    """Simulates `torch.sum`."""
    return _reduce(precision, *args, **kwargs, average=False)


def mean(precision: Precision, *args: Any, **kwargs: Any) -> Tensor:
    """Simulates `torch.mean`."""
    return _reduce(precision, *args, **kwargs, average=True)
