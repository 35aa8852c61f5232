"""A transposed convolution: the input gradient of the convolution that runs the other way."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

import torch
from torch import Tensor

from mpbench.kernels.launch import Operand
from mpbench.kernels.layout import Ints
from mpbench.ops import axes
from mpbench.ops.conv import arrange_in_groups, by_channel, pytorch_operand
from mpbench.ops.conv_loops import Convolution, over_windows, stage
from mpbench.ops.float32 import direct_convolution
from mpbench.ops.geometry import TransposedGeometry
from mpbench.ops.passes import BIAS, INPUT, OUTPUT, WEIGHT, Pass
from mpbench.ops.product_layer import Arranged, BackwardCall
from mpbench.ops.scaled_conv import conv_output
from mpbench.ops.scaled_conv_gradients import conv_input_gradient, conv_weight_gradient
from mpbench.ops.scaled_sums import Factor


@dataclass(frozen=True)
class TransposedConv:
    """A transposed convolution over any number of spatial axes. It is a ProductLayer."""

    geometry: TransposedGeometry

    def output_shape(self, x: Tensor, weight: Tensor) -> Ints:
        """Returns the shape of the result."""
        sizes = (window.inputs for window in self.geometry.windows(x.shape, weight.shape))
        return (x.shape[0], weight.shape[1] * self.geometry.groups, *sizes)

    def forward(self, this_pass: Pass, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the output, in a pass with no scaled format."""
        weights = this_pass.operand(weight, WEIGHT)
        inputs = this_pass.operand(x, INPUT)
        biases = None if bias is None else this_pass.operand(bias, BIAS)
        if this_pass.on_pytorch:
            return _pytorch_forward(self.geometry, inputs, weights, biases)
        conv = _other_way(self.geometry, x.shape, weight.shape, x.is_cpu)
        staging = conv.input_gradient
        a = stage(weights, conv.weight_shape, staging.a)
        b = stage(inputs, conv.y_shape, staging.b)
        staged_bias = None if biases is None else biases.staged()
        return this_pass.contract(OUTPUT, staging.loops, a, b, staged_bias)

    def backward(self, call: BackwardCall) -> list[Tensor]:
        """Returns the wanted gradients, in passes with no scaled format."""
        this_pass = call.backward_pass
        wanted = call.wanted
        if this_pass.on_pytorch:
            return _pytorch_backward(self.geometry, call)
        gradient, inputs, weights = call.operands()
        conv = _other_way(self.geometry, call.x.shape, call.weight.shape, call.x.is_cpu)
        gradients = []
        if wanted[INPUT] or wanted[WEIGHT]:
            b = stage(gradient, conv.x_shape, conv.output.b)
        if wanted[INPUT]:
            a = stage(weights, conv.weight_shape, conv.output.a)
            gradients.append(this_pass.contract(INPUT, conv.output.loops, a, b))
        if wanted[WEIGHT]:
            a = stage(inputs, conv.y_shape, conv.weight_gradient.a)
            gradients.append(this_pass.contract(WEIGHT, conv.weight_gradient.loops, a, b))
        if wanted[BIAS]:
            channels = call.gradient.shape[1]
            bias_shape = (channels,) + (1,) * len(conv.windows)
            gradients.append(axes.sum_to(this_pass, gradient.staged(), bias_shape).view(channels))
        return gradients

    def arrange(self, role: int, tensor: Tensor) -> Arranged:
        """Returns how the elements of an input, a weight or a gradient share scales."""
        axis = 1 if role == WEIGHT else 2  # a weight has its input channels first
        return arrange_in_groups(role, tensor, self.geometry.groups, axis)

    def broadcast_bias(self, bias: Tensor, out: Tensor) -> Tensor:
        """Returns a view of the bias that broadcasts to the output."""
        return by_channel(bias, out)

    def scaled_output(self, this_pass: Pass, x: Factor, weight: Factor) -> Tensor:
        """Returns the output with no bias, from sums of elements that are scaled afterwards."""
        return conv_input_gradient(this_pass, self._of_factors(x, weight), x, weight)

    def scaled_gradient(
        self, this_pass: Pass, role: int, x: Factor, weight: Factor, gradient: Factor
    ) -> Tensor:
        """Returns the gradient of the input or the weight, as `role` says, scaled likewise."""
        conv = self._of_factors(x, weight)
        if role == INPUT:
            return conv_output(this_pass, conv, gradient, weight)
        return conv_weight_gradient(this_pass, conv, x, gradient)

    def _of_factors(self, x: Factor, weight: Factor) -> Convolution:
        return _other_way(self.geometry, x.tensor.shape, weight.tensor.shape, on_cpu=False)


@lru_cache(maxsize=4096)
def _other_way(
    geometry: TransposedGeometry, x_shape: Ints, weight_shape: Ints, on_cpu: bool
) -> Convolution:
    """Returns the ordinary convolution whose output has `x_shape`, with the same weight."""
    windows = geometry.windows(x_shape, weight_shape)
    return over_windows(x_shape[0], weight_shape, geometry.groups, windows, on_cpu)


def _pytorch_arguments(geometry: TransposedGeometry) -> tuple[Ints, Ints, Ints, bool, Ints, int]:
    """Returns the arguments of `torch.convolution` that follow the bias."""
    transposed = True
    return (
        geometry.stride,
        geometry.padding,
        geometry.dilation,
        transposed,
        geometry.output_padding,
        geometry.groups,
    )


def _pytorch_forward(
    geometry: TransposedGeometry, x: Operand, weight: Operand, bias: Operand | None
) -> Tensor:
    arguments = _pytorch_arguments(geometry)
    rounded_bias = None if bias is None else pytorch_operand(bias)
    with direct_convolution(x.tensor.device):
        out = torch.convolution(
            pytorch_operand(x), pytorch_operand(weight), rounded_bias, *arguments
        )
    return out.contiguous()


def _pytorch_backward(geometry: TransposedGeometry, call: BackwardCall) -> list[Tensor]:
    gradient, x, weight = (pytorch_operand(operand) for operand in call.operands())
    bias_shape = [gradient.shape[1]]
    with direct_convolution(x.device):
        results = torch.ops.aten.convolution_backward(
            gradient, x, weight, bias_shape, *_pytorch_arguments(geometry), call.wanted
        )
    return [result.contiguous() for result in compress(results, call.wanted)]
