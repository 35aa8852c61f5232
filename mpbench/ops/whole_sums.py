"""Gives PyTorch's float32 kernels the integer sums that provably never round, such as int8/int32's.

Those have no order, so any kernel gives the same bits, and PyTorch's are a CPU's fastest. A sum too
long for float32 is taken in parts, which are added in float64.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from mpbench.formats import Format, KernelFormat, Scale, Spec
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.launch import runs_cuda
from mpbench.kernels.shortcuts import terms_exact_in_float32
from mpbench.ops.conv_loops import Convolution
from mpbench.ops.float32 import float32_kernel
from mpbench.ops.passes import Pass
from mpbench.ops.pytorch_conv import pytorch_convolution

_FEWEST_TERMS = 64  # in a part; with fewer, our own kernel is faster


def part_length(this_pass: Pass, a: Format, b: Format, terms: int, device: torch.device) -> int:
    """Returns how many terms PyTorch may add at once, or 0 if the sums need our own kernel."""
    if a.block or b.block or Scale.ROW in (a.scale, b.scale):
        return 0
    if runs_cuda(device) or not this_pass.may_join_contractions:
        return 0
    return _part_length(this_pass.spec, a.element, b.element, terms)


@lru_cache(maxsize=4096)
def _part_length(spec: Spec, a: KernelFormat, b: KernelFormat, terms: int) -> int:
    length = terms_exact_in_float32(Arithmetic(a, b, spec).with_integer_stages_resolved(), terms)
    return length if length >= min(terms, _FEWEST_TERMS) else 0


def convolve(
    this_pass: Pass, conv: Convolution, x: Tensor, weight: Tensor, channels: int
) -> Tensor:
    """Convolves elements that are seen in groups, so many input channels at a time."""

    def convolve_part(x: Tensor, weight: Tensor) -> Tensor:
        x, weight = x.flatten(1, 2), weight.flatten(0, 1)
        # With this bias no sum is -0, and a NaN reaches even the sums where it meets padding.
        totals = weight.flatten(1).sum(1)
        return pytorch_convolution(conv, x, weight, bias=totals - totals)

    return _in_parts(this_pass, convolve_part, x, weight, axis=2, length=channels).view(
        conv.y_shape
    )


def multiply(this_pass: Pass, a: Tensor, b: Tensor, axis: int, length: int) -> Tensor:
    """Sums `a * b` along an axis, which is left with a size of 1, so many terms at a time."""
    labels = list(range(a.dim()))
    kept = [label for label in labels if label != axis]

    def multiply_part(a: Tensor, b: Tensor) -> Tensor:
        with float32_kernel(a.device):
            return torch.einsum(a, labels, b, labels, kept)

    sums = _in_parts(this_pass, multiply_part, a, b, axis, length).unsqueeze(axis)
    return sums.flatten().add_(0).view(sums.shape)  # in row-major order, and with no -0


def _in_parts(
    this_pass: Pass,
    compute: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    b: Tensor,
    axis: int,
    length: int,
) -> Tensor:
    """Returns the sums as `Pass.contract` does: in float64 under `:requant`, or else in float32."""
    parts = -(-a.shape[axis] // length)
    if parts == 1:
        total = compute(a, b)
    else:
        sums = map(compute, a.tensor_split(parts, axis), b.tensor_split(parts, axis))
        total = next(sums).double()
        for part in sums:
            total += part
    return total.double() if this_pass.spec.requant else total.float()
