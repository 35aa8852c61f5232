"""Batch, instance, group, layer and RMS normalisation, and softmax."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.errors import InputError
from mpbench.ops.checks import as_float32
from mpbench.ops.operators.fused import FusedSteps
from mpbench.ops.operators.steps import Saved, Steps, operate
from mpbench.ops.precision import Precision


@dataclass
class _Normalise:
    """(x - mean) / sqrt(variance + eps) * weight + bias, where the last two may be missing."""

    axes: Sequence[int]  # those that the statistics are taken over; none where they are given
    eps: float
    centred: bool = True  # whether the mean is taken off, which RMS normalisation omits
    statistics: tuple[Tensor, ...] = ()  # the mean and variance that the forward pass measured

    def forward(
        self,
        steps: Steps,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
    ) -> tuple[Tensor, Saved]:
        """Reads `mean` and `variance` only if there are no axes to measure them over."""
        if self.centred:
            if self.axes:
                mean = steps.mean(x, self.axes)
            x = steps.subtract(x, mean)
        if self.axes:
            variance = steps.mean(steps.multiply(x, x), self.axes)
            self.statistics = mean, variance
        scale = steps.evaluate(self.scale_of, variance)
        normalised = steps.multiply(x, scale)
        # A copy, because the caller may overwrite the output, and `backward` needs `normalised`.
        out = normalised.clone() if weight is None else steps.multiply(normalised, weight)
        if bias is not None:
            out = steps.add(out, bias)
        return out, (normalised, scale, weight, bias)

    def scale_of(self, variance: Tensor) -> Tensor:
        return (variance + self.eps).rsqrt()

    def backward(
        self,
        steps: Steps,
        gradient: Tensor,
        normalised: Tensor,
        scale: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> list[Tensor | None]:
        weighted = gradient if weight is None else steps.multiply(gradient, weight)
        if self.axes:
            weighted = self._through_statistics(steps, weighted, normalised)
        input_gradient = steps.multiply(weighted, scale)
        weight_gradient = bias_gradient = None
        if weight is not None:
            weight_gradient = steps.total_to(steps.multiply(gradient, normalised), weight.shape)
        if bias is not None:
            bias_gradient = steps.total_to(gradient, bias.shape)
        return [input_gradient, weight_gradient, bias_gradient]

    def _through_statistics(self, steps: Steps, gradient: Tensor, normalised: Tensor) -> Tensor:
        """Takes off the parts of a gradient that a change in the mean and variance cancels."""
        correlation = steps.mean(steps.multiply(gradient, normalised), self.axes)
        through_variance = steps.multiply(normalised, correlation)
        if self.centred:
            gradient = steps.subtract(gradient, steps.mean(gradient, self.axes))
        return steps.subtract(gradient, through_variance)


def _normalise(
    operator: _Normalise,
    precision: Precision,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
) -> Tensor:
    """Runs the operator. The weight, bias, mean and variance take `shape`, to broadcast to `x`."""
    for tensor in (weight, bias, mean, variance):
        if tensor is not None and tensor.numel() != math.prod(shape):
            raise InputError(f"the normalisation's weights do not fit an input of {tuple(x.shape)}")

    def viewed(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        _, checked = as_float32(x, tensor)  # with x, so that their devices are compared
        return checked.reshape(shape)

    (checked_x,) = as_float32(x)
    given = [tensor for tensor in (mean, variance, weight, bias) if tensor is not None]
    if len(given) == 4 and all(tensor.dim() == 1 for tensor in given):
        _, *given = as_float32(x, *given)
        if fused := FusedSteps.for_call(precision, checked_x, *given):
            return fused.normalise(checked_x, torch.stack(given).view(4, *shape), operator.scale_of)
    # The mean is added as a bias is, and the variance scales as a weight does, so they round alike.
    return operate(
        operator,
        precision,
        ("input", checked_x),
        ("weight", viewed(weight)),
        ("bias", viewed(bias)),
        ("bias", viewed(mean)),
        ("weight", viewed(variance)),
    )


def by_channel(
    sample_axes: tuple[int, ...],
    precision: Precision,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Simulates `F.batch_norm` if `sample_axes` is (0,), or `F.instance_norm` if it is empty."""
    shape = (input.shape[1],) + (1,) * (input.dim() - 2)
    if not training:
        operator = _Normalise(axes=(), eps=eps)
        return _normalise(
            operator, precision, input, shape, weight, bias, running_mean, running_var
        )
    operator = _Normalise((*sample_axes, *range(2, input.dim())), eps)
    count = math.prod(input.shape[axis] for axis in operator.axes)
    if count < 2:
        raise InputError("normalising in training takes more than one value a channel")
    out = _normalise(operator, precision, input, shape, weight, bias)
    mean, variance = operator.statistics
    unbiased_variance = variance * (count / (count - 1))
    _update_running(running_mean, mean, momentum)
    _update_running(running_var, unbiased_variance, momentum)
    return out


def _update_running(running: Tensor | None, measured: Tensor, momentum: float) -> None:
    if running is not None:
        running.detach().lerp_(measured.mean(0).flatten().to(running.dtype), momentum)


def group_norm(
    precision: Precision,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """Simulates `F.group_norm`."""
    x = input.unflatten(1, (num_groups, -1))
    shape = tuple(x.shape[1:3]) + (1,) * (x.dim() - 3)
    operator = _Normalise(range(2, x.dim()), eps)
    return _normalise(operator, precision, x, shape, weight, bias).reshape(input.shape)


def layer_norm(
    precision: Precision,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
    *,
    centred: bool = True,
) -> Tensor:
    """Simulates `F.layer_norm`, or if it is not `centred`, RMS normalisation."""
    first = input.dim() - len(normalized_shape)
    if tuple(input.shape[first:]) != tuple(normalized_shape):
        raise InputError(f"an input of {tuple(input.shape)} does not end in {normalized_shape}")
    operator = _Normalise(range(first, input.dim()), eps, centred)
    return _normalise(operator, precision, input, normalized_shape, weight, bias)


def rms_norm(
    precision: Precision,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Simulates `F.rms_norm`."""
    if eps is None:
        eps = torch.finfo(torch.float32).eps
    return layer_norm(precision, input, normalized_shape, weight, bias=None, eps=eps, centred=False)


@dataclass(frozen=True)
class _Softmax:
    """Softmax along one axis, or its logarithm."""

    axis: int
    logarithm: bool

    def forward(self, steps: Steps, x: Tensor) -> tuple[Tensor, Saved]:
        shifted = steps.subtract(x, x.amax(self.axis, keepdim=True))
        powers = steps.evaluate(torch.exp, shifted)
        total = steps.total(powers, [self.axis])
        if self.logarithm:
            out = steps.subtract(shifted, steps.evaluate(torch.log, total))
        else:
            out = steps.divide(powers, total)
        return out, (out,)

    def backward(self, steps: Steps, gradient: Tensor, out: Tensor) -> list[Tensor]:
        if self.logarithm:
            probabilities = steps.evaluate(torch.exp, out)
            spread = steps.multiply(probabilities, steps.total(gradient, [self.axis]))
            return [steps.subtract(gradient, spread)]
        weighted_mean = steps.total(steps.multiply(gradient, out), [self.axis])
        return [steps.multiply(out, steps.subtract(gradient, weighted_mean))]


def softmax(
    logarithm: bool,
    precision: Precision,
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    _stacklevel: int = 3,
) -> Tensor:
    """Simulates `F.softmax`, or with `logarithm`, `F.log_softmax`."""
    (x,) = as_float32(input if dtype is None else input.to(dtype))
    if dim is None:
        dim = 0 if x.dim() in (0, 1, 3) else 1  # PyTorch's own choice
    return operate(_Softmax(dim, logarithm), precision, ("input", torch.atleast_1d(x))).view_as(x)
