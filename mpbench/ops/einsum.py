"""x times weight, summed over some axes, plus a bias. The tensors have one rank, and broadcast.

A summed axis stays in the result, with size 1. Terms go in the order of the axes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.kernels.layout import Ints
from mpbench.ops import axes, scaled_sums
from mpbench.ops.float32 import float32_kernel
from mpbench.ops.passes import BIAS, INPUT, OUTPUT, WEIGHT, Pass, for_pytorch
from mpbench.ops.product_layer import Arranged, BackwardCall, along_of
from mpbench.ops.scaled_sums import Factor


@dataclass(frozen=True)
class Einsum:
    """A product that sums over the given axes. It is a ProductLayer."""

    summed: Ints

    def output_shape(self, x: Tensor, weight: Tensor) -> Ints:
        """Returns the shape of the result."""
        shape = []
        for axis, (x_size, weight_size) in enumerate(zip(x.shape, weight.shape, strict=True)):
            broadcast_size = weight_size if x_size == 1 else x_size
            shape.append(1 if axis in self.summed else broadcast_size)
        return tuple(shape)

    def forward(self, this_pass: Pass, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the output, in a pass with no scaled format."""
        inputs = this_pass.operand(x, INPUT)
        weights = this_pass.operand(weight, WEIGHT)
        biases = None if bias is None else this_pass.operand(bias, BIAS)
        shape = self.output_shape(x, weight)
        if not this_pass.on_pytorch:
            return axes.forward(this_pass, axes.UNNAMED, inputs, weights, biases, shape)
        out = _pytorch_sum(for_pytorch(inputs), for_pytorch(weights), shape)
        return out if biases is None else out + for_pytorch(biases)

    def backward(self, call: BackwardCall) -> list[Tensor]:
        """Returns the wanted gradients, in passes with no scaled format."""
        this_pass = call.backward_pass
        wanted = call.wanted
        gradient, inputs, weights = call.operands()
        if not this_pass.on_pytorch:
            return axes.backward(
                this_pass, axes.UNNAMED, gradient, inputs, weights, call.bias, wanted
            )
        rounded = for_pytorch(gradient)
        gradients = []
        if wanted[INPUT]:
            gradients.append(_pytorch_sum(rounded, for_pytorch(weights), call.x.shape))
        if wanted[WEIGHT]:
            gradients.append(_pytorch_sum(rounded, for_pytorch(inputs), call.weight.shape))
        if call.bias is not None and wanted[BIAS]:
            # With nothing to sum this would be the gradient itself, which an op may not return.
            gradients.append(rounded.sum_to_size(call.bias.shape).clone())
        return gradients

    def arrange(self, role: int, tensor: Tensor) -> Arranged:
        """Returns how the elements of an input, a weight or a gradient share scales."""
        rank = tensor.dim()
        channels = tuple(axis for axis in range(rank) if axis not in self.summed)
        # A gradient has size 1 along the summed axes, so its blocks run along another.
        block_axes = channels if role == OUTPUT else self.summed
        axis = block_axes[-1] if block_axes else rank - 1
        return Arranged(tensor, along_of(role, axis, channels, is_one_matrix(tensor)))

    def broadcast_bias(self, bias: Tensor, out: Tensor) -> Tensor:
        """Returns a view of the bias that broadcasts to the output."""
        return bias

    def scaled_output(self, this_pass: Pass, x: Factor, weight: Factor) -> Tensor:
        """Returns the output with no bias, from sums of elements that are scaled afterwards."""
        shape = self.output_shape(x.tensor, weight.tensor)
        return scaled_sums.contract(this_pass, OUTPUT, x, weight, shape)

    def scaled_gradient(
        self, this_pass: Pass, role: int, x: Factor, weight: Factor, gradient: Factor
    ) -> Tensor:
        """Returns the gradient of the input or the weight, as `role` says, scaled likewise."""
        shape = self.output_shape(x.tensor, weight.tensor)
        gradient = gradient.viewed(gradient.tensor.reshape(shape))
        if role == INPUT:
            return scaled_sums.contract(this_pass, role, gradient, weight, x.tensor.shape)
        return scaled_sums.contract(this_pass, role, gradient, x, weight.tensor.shape)


def is_one_matrix(tensor: Tensor) -> bool:
    """Whether a tensor is one matrix, as a layer's weight is, and not a batch of them."""
    return tensor.dim() == 2 or tensor.shape[:1] == (1,)


def _pytorch_sum(a: Tensor, b: Tensor, shape: Ints) -> Tensor:
    """Sums `a * b` over the axes that have size 1 in `shape`."""
    all_axes = list(range(len(shape)))
    kept = [axis for axis in all_axes if shape[axis] != 1]
    with float32_kernel(a.device):
        out = torch.einsum(a, all_axes, b, all_axes, kept)
    sizes = dict(zip(kept, out.shape, strict=True))
    return a.new_empty(shape).copy_(out.reshape([sizes.get(axis, 1) for axis in all_axes]))
