"""x[..., m, k] times weight[..., n, k], plus a bias, as contractions. Leading axes broadcast."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.kernels.launch import Operand
from mpbench.kernels.layout import Ints
from mpbench.ops import axes
from mpbench.ops.einsum import Einsum, is_one_matrix
from mpbench.ops.float32 import float32_kernel
from mpbench.ops.passes import BIAS, INPUT, WEIGHT, Pass, for_pytorch
from mpbench.ops.product_layer import Arranged, BackwardCall, along_of
from mpbench.ops.scaled_sums import Factor

_NAMES = ("mk", "nk", "mn")


@dataclass(frozen=True)
class Matmul:
    """A matrix product. It is a ProductLayer."""

    def output_shape(self, x: Tensor, weight: Tensor) -> Ints:
        """Returns the shape of the result."""
        batch = x.shape[:-2]
        if weight.dim() != 2:
            batch = torch.broadcast_shapes(batch, weight.shape[:-2])
        return (*batch, x.shape[-2], weight.shape[-2])

    def forward(self, this_pass: Pass, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the output, in a pass with no scaled format."""
        inputs = this_pass.operand(x, INPUT)
        weights = this_pass.operand(weight, WEIGHT)
        biases = None if bias is None else this_pass.operand(bias, BIAS)
        if not this_pass.on_pytorch:
            return axes.forward(
                this_pass, _NAMES, inputs, weights, biases, self.output_shape(x, weight)
            )
        rounded_bias = None if biases is None else for_pytorch(biases)
        with float32_kernel(x.device):
            out = _pytorch_forward(for_pytorch(inputs), for_pytorch(weights), rounded_bias)
        return out.contiguous()

    def backward(self, call: BackwardCall) -> list[Tensor]:
        """Returns the wanted gradients, in passes with no scaled format."""
        this_pass = call.backward_pass
        gradient, inputs, weights = call.operands()
        if not this_pass.on_pytorch:
            return axes.backward(
                this_pass, _NAMES, gradient, inputs, weights, call.bias, call.wanted
            )
        with float32_kernel(call.x.device):
            return _pytorch_backward(for_pytorch(gradient), inputs, weights, call.bias, call.wanted)

    def arrange(self, role: int, tensor: Tensor) -> Arranged:
        """Returns how the elements of an input, a weight or a gradient share scales."""
        last = tensor.dim() - 1
        return Arranged(tensor, along_of(role, last, tuple(range(last)), is_one_matrix(tensor)))

    def broadcast_bias(self, bias: Tensor, out: Tensor) -> Tensor:
        """Returns a view of the bias that broadcasts to the output."""
        return bias

    def scaled_output(self, this_pass: Pass, x: Factor, weight: Factor) -> Tensor:
        """Returns the output with no bias, from sums of elements that are scaled afterwards."""
        einsum, a, b = _as_einsum(x, weight)
        return einsum.scaled_output(this_pass, a, b).view(
            self.output_shape(x.tensor, weight.tensor)
        )

    def scaled_gradient(
        self, this_pass: Pass, role: int, x: Factor, weight: Factor, gradient: Factor
    ) -> Tensor:
        """Returns the gradient of the input or the weight, as `role` says, scaled likewise."""
        einsum, a, b = _as_einsum(x, weight)
        return einsum.scaled_gradient(this_pass, role, a, b, gradient)


MATMUL = Matmul()


def _as_einsum(x: Factor, weight: Factor) -> tuple[Einsum, Factor, Factor]:
    """Returns the same product of x[..., m, 1, k] and weight[..., 1, n, k], which have one rank."""
    rank = max(x.tensor.dim(), weight.tensor.dim()) + 1

    def with_axis(factor: Factor, axis: int) -> Factor:
        view = factor.tensor.unsqueeze(axis)
        return factor.viewed(view[(None,) * (rank - view.dim())])

    return Einsum((rank - 1,)), with_axis(x, -2), with_axis(weight, -3)


def _pytorch_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2 and (bias is None or bias.dim() == 1):
        return torch.nn.functional.linear(x, weight, bias)
    product = x @ weight.mT
    return product if bias is None else product + bias


def _pytorch_backward(
    gradient: Tensor, x: Operand, weight: Operand, bias: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor]:
    gradients = []
    if wanted[INPUT]:
        gradients.append((gradient @ for_pytorch(weight)).sum_to_size(x.tensor.shape))
    if wanted[WEIGHT]:
        a, b = gradient, for_pytorch(x)
        if weight.tensor.dim() == 2:  # one sum over the whole batch
            a, b = a.flatten(end_dim=-2), b.flatten(end_dim=-2)
        gradients.append((a.mT @ b).sum_to_size(weight.tensor.shape))
    if bias is not None and wanted[BIAS]:
        # With nothing to sum this would be the gradient itself, which an op may not return.
        gradients.append(gradient.sum_to_size(bias.shape).clone())
    return [result.contiguous() for result in gradients]
