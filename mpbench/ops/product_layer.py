"""The interface that matrix products, einsums and convolutions share.

A scaled format holds a tensor as narrow elements times scales. A block is a stretch of elements
along the summed axis that share a scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from torch import Tensor

from mpbench.kernels.launch import Operand
from mpbench.kernels.layout import Ints
from mpbench.ops.passes import INPUT, OUTPUT, WEIGHT, Pass
from mpbench.ops.scaled_sums import Factor
from mpbench.ops.scales import Along


@dataclass(frozen=True)
class Arranged:
    """A view of a tensor in which the axis that the forward pass sums over is one axis."""

    view: Tensor
    along: Along
    groups: int = 1  # of a convolution, whose input's view is [sample, group, channel, *pixels]


@cache
def along_of(
    role: int, axis: int, channels: Ints, is_one_weight: bool, is_convolved: bool = False
) -> Along:
    """Gives a weight a scale for each output channel, an input one for each sample.

    A gradient has a single scale.

    Args:
        role: `INPUT`, `WEIGHT`, or `OUTPUT` for the gradient that enters.
        axis: The axis that blocks run along.
        channels: The axes that are not summed.
        is_one_weight: Whether the second factor is a single weight, and not a batch.
        is_convolved: Whether the product is a convolution.
    """
    if role == WEIGHT:
        scaled_apart = channels
    elif role == INPUT and 0 in channels:
        scaled_apart = (0,)
    else:
        scaled_apart = ()
    return Along(
        tuple(other for other in scaled_apart if other != axis),
        axis,
        is_weight=role == WEIGHT and is_one_weight,
        is_second_batch=role == WEIGHT and not is_one_weight,
        is_convolved=is_convolved,
    )


@dataclass(frozen=True)
class BackwardCall:
    """What a product's backward pass is given."""

    forward_pass: Pass  # which rounds x and the weight again
    backward_pass: Pass
    gradient: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    wanted: Sequence[bool]  # which of x, the weight and the bias need a gradient

    def operands(self) -> tuple[Operand, Operand, Operand]:
        """Returns the gradient, x and the weight, each as its own pass rounds it."""
        return (
            self.backward_pass.operand(self.gradient, OUTPUT),
            self.forward_pass.operand(self.x, INPUT),
            self.forward_pass.operand(self.weight, WEIGHT),
        )


class ProductLayer(Protocol):
    """A kind of product with its settings, as an immutable value. It holds no tensors."""

    def output_shape(self, x: Tensor, weight: Tensor) -> Ints:
        """Returns the shape of the result."""

    def forward(self, this_pass: Pass, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the output, in a pass with no scaled format."""

    def backward(self, call: BackwardCall) -> list[Tensor]:
        """Returns the wanted gradients, in passes with no scaled format."""

    def arrange(self, role: int, tensor: Tensor) -> Arranged:
        """Returns how the elements of an input, a weight or a gradient share scales."""

    def broadcast_bias(self, bias: Tensor, out: Tensor) -> Tensor:
        """Returns a view of the bias that broadcasts to the output."""

    def scaled_output(self, this_pass: Pass, x: Factor, weight: Factor) -> Tensor:
        """Returns the output with no bias, from sums of elements that are scaled afterwards."""

    def scaled_gradient(
        self, this_pass: Pass, role: int, x: Factor, weight: Factor, gradient: Factor
    ) -> Tensor:
        """Returns the gradient of the input or the weight, as `role` says, scaled likewise.

        It may have any shape with the right number of elements.
        """
