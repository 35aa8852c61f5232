"""A convolution, as a kind of product."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

import torch
from torch import Tensor

from mpbench.kernels.launch import Operand
from mpbench.kernels.layout import Ints
from mpbench.ops.conv_loops import Convolution, over_windows, stage
from mpbench.ops.float32 import direct_convolution
from mpbench.ops.geometry import ConvGeometry
from mpbench.ops.passes import BIAS, INPUT, OUTPUT, WEIGHT, Pass, for_pytorch
from mpbench.ops.product_layer import Arranged, BackwardCall, along_of
from mpbench.ops.pytorch_conv import pytorch_convolution, row_major, with_extra_padding
from mpbench.ops.scaled_conv import conv_output
from mpbench.ops.scaled_conv_gradients import conv_input_gradient, conv_weight_gradient
from mpbench.ops.scaled_sums import Factor


@dataclass(frozen=True)
class Conv:
    """A convolution over any number of spatial axes. It is a ProductLayer."""

    geometry: ConvGeometry

    def output_shape(self, x: Tensor, weight: Tensor) -> Ints:
        """Returns the shape of the result."""
        sizes = (window.outputs for window in self.geometry.windows(x.shape, weight.shape))
        return (x.shape[0], weight.shape[0], *sizes)

    def forward(self, this_pass: Pass, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the output, in a pass with no scaled format."""
        conv = convolution_for(self.geometry, x.shape, weight.shape, x.is_cpu)
        weights = this_pass.operand(weight, WEIGHT)
        inputs = this_pass.operand(x, INPUT)
        biases = None if bias is None else this_pass.operand(bias, BIAS)
        if this_pass.on_pytorch:
            return _pytorch_forward(conv, inputs, weights, biases)
        staging = conv.output
        a = stage(weights, conv.weight_shape, staging.a)
        b = stage(inputs, conv.x_shape, staging.b)
        staged_bias = None if biases is None else biases.staged()
        return this_pass.contract(OUTPUT, staging.loops, a, b, staged_bias)

    def backward(self, call: BackwardCall) -> list[Tensor]:
        """Returns the wanted gradients, in passes with no scaled format."""
        this_pass = call.backward_pass
        wanted = call.wanted
        conv = convolution_for(self.geometry, call.x.shape, call.weight.shape, call.x.is_cpu)
        gradient, inputs, weights = call.operands()
        if this_pass.on_pytorch:
            return _pytorch_backward(conv, gradient, inputs, weights, wanted)
        gradients = []
        if wanted[INPUT]:
            staging = conv.input_gradient
            a = stage(weights, conv.weight_shape, staging.a)
            b = stage(gradient, conv.y_shape, staging.b)
            gradients.append(this_pass.contract(INPUT, staging.loops, a, b))
        if wanted[WEIGHT] or wanted[BIAS]:
            staging = conv.weight_gradient
            a = stage(gradient, conv.y_shape, staging.a)
            if wanted[WEIGHT]:
                b = stage(inputs, conv.x_shape, staging.b)
                gradients.append(this_pass.contract(WEIGHT, staging.loops, a, b))
            if wanted[BIAS]:
                gradients.append(this_pass.bias_gradient(conv.bias_gradient, a))
        return gradients

    def arrange(self, role: int, tensor: Tensor) -> Arranged:
        """Returns how the elements of an input, a weight or a gradient share scales."""
        return arrange_in_groups(role, tensor, self.geometry.groups, axis=2)

    def broadcast_bias(self, bias: Tensor, out: Tensor) -> Tensor:
        """Returns a view of the bias that broadcasts to the output."""
        return by_channel(bias, out)

    def scaled_output(self, this_pass: Pass, x: Factor, weight: Factor) -> Tensor:
        """Returns the output with no bias, from sums of elements that are scaled afterwards."""
        return conv_output(this_pass, self._of_factors(x, weight), x, weight)

    def scaled_gradient(
        self, this_pass: Pass, role: int, x: Factor, weight: Factor, gradient: Factor
    ) -> Tensor:
        """Returns the gradient of the input or the weight, as `role` says, scaled likewise."""
        conv = self._of_factors(x, weight)
        if role == INPUT:
            return conv_input_gradient(this_pass, conv, gradient, weight)
        return conv_weight_gradient(this_pass, conv, gradient, x)

    def _of_factors(self, x: Factor, weight: Factor) -> Convolution:
        return convolution_for(self.geometry, x.tensor.shape, weight.tensor.shape, x.tensor.is_cpu)


def arrange_in_groups(role: int, tensor: Tensor, groups: int, axis: int) -> Arranged:
    """Splits a tensor's channels into groups, and says which elements share scales.

    `axis`, 1 or 2, is where the summed channels are after the split.
    """
    view = torch.unflatten(tensor, 0 if role == WEIGHT else 1, (groups, -1))
    kept_channels = 1 if axis == 2 else 2
    along = along_of(role, axis, (0, kept_channels), is_one_weight=True, is_convolved=True)
    return Arranged(view, along, groups)


def by_channel(bias: Tensor, out: Tensor) -> Tensor:
    """Returns a view of a convolution's bias that broadcasts over the output's pixels."""
    return bias.view((-1,) + (1,) * (out.dim() - 2))


def pytorch_operand(operand: Operand) -> Tensor:
    """Returns rounded, contiguous values."""
    return row_major(for_pytorch(operand))


@lru_cache(maxsize=4096)
def convolution_for(
    geometry: ConvGeometry, x_shape: Ints, weight_shape: Ints, on_cpu: bool
) -> Convolution:
    """Returns the convolution of tensors with these shapes, which caches its loops."""
    windows = geometry.windows(x_shape, weight_shape)
    return over_windows(x_shape[0], weight_shape, geometry.groups, windows, on_cpu)


def _pytorch_forward(
    conv: Convolution, x: Operand, weight: Operand, bias: Operand | None
) -> Tensor:
    rounded_bias = None if bias is None else for_pytorch(bias)
    return pytorch_convolution(conv, for_pytorch(x), for_pytorch(weight), rounded_bias)


def _pytorch_backward(
    conv: Convolution, gradient: Operand, x: Operand, weight: Operand, wanted: Sequence[bool]
) -> list[Tensor]:
    padded = with_extra_padding(conv, pytorch_operand(x))
    bias_shape = weight.tensor.shape[:1]
    with direct_convolution(padded.device):
        results = torch.ops.aten.convolution_backward(
            pytorch_operand(gradient),
            padded,
            pytorch_operand(weight),
            bias_shape,
            *conv.pytorch_settings,
            wanted,
        )
    gradients = list(compress(results, wanted))
    if wanted[INPUT]:
        without_extra_padding = tuple(slice(size) for size in x.tensor.shape)
        gradients[0] = gradients[0][without_extra_padding]
    return [result.contiguous() for result in gradients]
