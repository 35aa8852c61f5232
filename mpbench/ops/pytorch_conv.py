"""Runs a convolution of rounded operands on PyTorch's own float32 kernels."""

import torch
from torch import Tensor

from mpbench.kernels.layout import contiguous_strides
from mpbench.ops.conv_loops import Convolution
from mpbench.ops.float32 import direct_convolution


def pytorch_convolution(
    conv: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Returns the contiguous output."""
    padded = with_extra_padding(conv, row_major(x))
    bias = None if bias is None else row_major(bias)
    with direct_convolution(x.device):
        out = torch.convolution(padded, row_major(weight), bias, *conv.pytorch_settings)
    # An empty result may be a view, which a caller could not change in place.
    return out.contiguous() if out.numel() else out.new_empty(out.shape)


def row_major(tensor: Tensor) -> Tensor:
    """Gives a tensor plain strides, since PyTorch adds in another order for channels_last."""
    if tensor.stride() == contiguous_strides(tensor.shape):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def with_extra_padding(conv: Convolution, x: Tensor) -> Tensor:
    """Adds what "same" pads at the far ends alone, since PyTorch pads both ends alike."""
    if not conv.extra_padding:
        return x
    return torch.nn.functional.pad(x, conv.extra_padding)
