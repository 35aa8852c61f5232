"""A convolution's output from the elements of scaled operands, as `scaled_sums.py` sums them.

A tap is one position of the convolution's kernel.
"""

import math

from torch import Tensor

from mpbench.kernels.launch import PADDING, copy_into
from mpbench.ops import block_scaled_sums, whole_sums
from mpbench.ops.conv_loops import FIRST_SPATIAL, Convolution
from mpbench.ops.passes import OUTPUT, Pass
from mpbench.ops.scaled_sums import (
    Factor,
    common_block,
    for_block_scaled_unit,
    sum_scaled,
)

# How a kernel slides along each spatial axis: by what stride, and to how many positions.
Slides = list[tuple[int, int]]


def conv_output(this_pass: Pass, conv: Convolution, x: Factor, weight: Factor) -> Tensor:
    """Returns a convolution's output, with no bias."""
    taps = math.prod(conv.weight_shape[FIRST_SPATIAL:])
    terms = conv.group_inputs * taps
    length = whole_sums.part_length(this_pass, x.format, weight.format, terms, x.tensor.device)
    # An input's random bits depend on its place among the padding.
    if length >= taps and not x.format.stochastic:
        return _whole_conv_output(this_pass, conv, x, weight, channels=length // taps)
    padded = x.viewed(padded_input(x, conv, conv.groups_last))
    slides = [(window.stride, window.outputs) for window in conv.windows]
    return correlate(this_pass, OUTPUT, conv, padded, weight, slides).flatten(1, 2)


def _whole_conv_output(
    this_pass: Pass, conv: Convolution, x: Factor, weight: Factor, channels: int
) -> Tensor:
    """Returns the output from sums that never round, over so many input channels at a time."""
    x = x.in_groups(x.tensor.reshape(conv.x_shape), group_axis=1, group_channels=conv.group_inputs)
    weight = weight.viewed(weight.tensor.reshape(conv.weight_shape))
    inputs = x.split(channels=(), samples=(0,), axis=2, block=0)
    weights = weight.split(channels=(0, 1), samples=(), axis=2, block=0)
    elements = inputs.elements.squeeze(2), weights.elements.squeeze(2)
    out = whole_sums.convolve(this_pass, conv, *elements, channels)
    scales = inputs.scale.squeeze(2) * weights.scale.squeeze((2, 3))
    this_pass.apply_scales(out, scales.float())
    return out.flatten(1, 2)


def with_groups_last(tensor: Tensor, group_axis: int) -> Tensor:
    """Returns a copy whose groups lie side by side."""
    copy = tensor.new_empty(tensor.movedim(group_axis, -1).shape).movedim(-1, group_axis)
    copy_into(copy, tensor)
    return copy


def padded_input(x: Factor, conv: Convolution, groups_last: bool = False) -> Tensor:
    """Pads an input. A table multiplier takes the padding as it does any other zero."""
    tensor = x.tensor.reshape(conv.x_shape)
    shape = (*conv.x_shape[:FIRST_SPATIAL], *(window.padded for window in conv.windows))
    if shape == conv.x_shape and not groups_last:
        return tensor
    filling = 0 if x.is_coded else PADDING
    if groups_last:
        padded = tensor.new_full((shape[0], *shape[2:], conv.groups), filling).movedim(-1, 1)
    else:
        padded = tensor.new_full(shape, filling)
    inside = padded
    for axis, window in enumerate(conv.windows, FIRST_SPATIAL):
        inside = inside.narrow(axis, window.before, window.inputs)
    copy_into(inside, tensor)
    return padded


def patches_of(x: Tensor, conv: Convolution, slides: Slides) -> Tensor:
    """Returns a view whose last axes, the pixels, have become the outputs and then the taps."""
    first_pixel_axis = x.dim() - len(slides)
    if set(x.shape[first_pixel_axis:]) == {1}:  # a scale that all pixels share, or a lone pixel
        return x[(...,) + (None,) * len(slides)]
    for i, window in enumerate(conv.windows):
        axis = first_pixel_axis + i
        stride, positions = slides[i]
        spans = x.unfold(axis, window.reach + 1, stride).narrow(axis, 0, positions)
        x = spans[..., :: window.dilation]
    return x


def correlate(
    this_pass: Pass, role: int, conv: Convolution, x: Factor, weight: Factor, slides: Slides
) -> Tensor:
    """Slides the weight over x[sample, group, channel, *pixels], which is padded already.

    The output sums over the weight's input channels, and the input's gradient over its output
    channels. Both factors are viewed as
    [sample, group, kept channel, block, summed channel in the block, *pixels, *taps].
    """
    block_axis, within_block, first_pixel_axis = 3, 4, 5
    first_tap_axis = first_pixel_axis + len(slides)
    summed_channels, kept_channels = (2, 1) if role == OUTPUT else (1, 2)  # the weight's axes

    def view_input(tensor: Tensor) -> Tensor:
        return patches_of(tensor, conv, slides).unsqueeze(2)

    def view_weight(tensor: Tensor) -> Tensor:
        if role != OUTPUT:  # its kept channels follow the blocks
            tensor = tensor.movedim(3, 1)
        sample_and_channels = (None,) + (slice(None),) * 4
        return tensor[sample_and_channels + (None,) * len(slides)]

    weight = weight.viewed(weight.tensor.reshape(conv.weight_shape))
    if conv.groups_last:
        weight = weight.viewed(with_groups_last(weight.tensor, group_axis=0))
    x = x.in_groups(x.tensor, group_axis=1, group_channels=x.tensor.shape[2])
    block = common_block(x, weight)
    scaled_x = x.split(channels=(), samples=(0,), axis=2, block=block)
    scaled_weight = weight.split((0, kept_channels), samples=(), axis=summed_channels, block=block)
    if block_scaled_sums.applies_block_scales(this_pass.spec):
        this_pass, places = for_block_scaled_unit(this_pass, x, weight, x.tensor.shape[2])
        scaled_x = block_scaled_sums.packed(scaled_x, x.format, 3, places)
        scaled_weight = block_scaled_sums.packed(
            scaled_weight, weight.format, summed_channels + 1, places
        )
    out = sum_scaled(
        this_pass,
        role,
        scaled_weight.map(view_weight),
        scaled_x.map(view_input),
        across_blocks=[block_axis, *range(first_tap_axis, first_tap_axis + len(slides))],
        within_block=within_block,
        has_blocks=block > 0,
    )
    return out.view(out.shape[:block_axis] + out.shape[first_pixel_axis:first_tap_axis])
