"""Finds the scales of a tensor in a scaled format, and rounds its elements under them.

A block is a stretch of elements along one axis that share a scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import (
    FLOAT32,
    Format,
    KernelFormat,
    RoundingMode,
    Scale,
    ScaledFormat,
    TableFormat,
    parse_format,
)
from mpbench.formats.base import ChannelRanges
from mpbench.kernels.launch import PADDING, Operand, combine
from mpbench.kernels.plans import Operation

MAX_SHARED_EXPONENT = 127
NVFP4_SCALE = parse_format("e4m3fn:sat").element
_FLOAT64_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Along:
    """How a tensor's elements share scales."""

    scaled_apart: tuple[int, ...]  # each index of these axes, a sample or a channel, has a scale
    axis: int  # the summed one, which blocks run along
    is_weight: bool = False
    is_second_batch: bool = False  # a second factor with samples along its first axis
    channel_axis: int | None = None  # where a format's ranges by channel lie, if it may have them

    def by_channel(self, axis: int) -> "Along":
        """Returns the same, with separate scales for the channels along this axis too."""
        return replace(self, scaled_apart=(*self.scaled_apart, axis), channel_axis=axis)


@dataclass(frozen=True)
class Scaled:
    """A tensor as elements * scale + offset.

    The summed axis has become two: one across the blocks, and one within a block.
    """

    elements: Tensor
    format: KernelFormat
    scale: Tensor  # float64, which holds nvfp4's product of two scales
    zero_point: Tensor | None = None  # which has been taken off the elements
    offset: Tensor | None = None
    tensor_scale: Tensor | None = None  # nvfp4's, which `scale` includes

    def map(self, view: Callable[[Tensor], Tensor]) -> "Scaled":
        """Returns the elements and the scale, both seen through the same view."""
        return Scaled(view(self.elements), self.format, view(self.scale))

    def values(self) -> Tensor:
        """Returns the float32 values, each rounded once, as by a fused multiply-add."""
        values = self.elements.double().mul_(self.scale)
        if self.offset is not None:
            values.add_(self.offset.double())
        return values.float()


def has_channel_scales(target: Format, groups: int, channels: int) -> bool:
    """Tells whether a convolution's input gets a scale for each channel.

    It does if the convolution is depthwise, where no sum crosses channels, and the format would
    otherwise have one scale for a whole sample. A single fixed range still holds for all channels.

    Args:
        target: The input's format.
        groups: The groups of the convolution, which may be transposed.
        channels: Its input channels.
    """
    return groups == channels > 1 and target.can_calibrate and not target.per_tensor


def simulate(x: Tensor, target: ScaledFormat, along: Along, seed: int) -> Tensor:
    """Rounds a tensor to a scaled format, and returns the values that stand for it in float32."""
    if not x.numel():
        return x.clone()
    if target.scale is Scale.ROW and target.bits == 8:
        values = split(x, target, along, seed).values()
    elif target.unsigned:  # a 4-bit code times its fp16 scale is exact in float32
        scaled = split(x, target, along, seed)
        values = scaled.elements.mul_(scaled.scale.float())
        if scaled.offset is not None:
            values.add_(scaled.offset)
    else:
        blocks = in_blocks(x, along.axis, target.block)
        scale = _ROUTINES[target.scale](blocks, target, along).scale.expand_as(blocks)
        keep_zero_sign = not target.is_integer
        values = combine(Operation.RESCALE, blocks, scale, target.element, seed, keep_zero_sign)
    return out_of_blocks(values, along.axis, x.shape[along.axis])


def split(
    x: Tensor, target: Format, along: Along, seed: int, block: int = 0, scale: Tensor | None = None
) -> Scaled:
    """Rounds a tensor into elements and scales. A format with no scales gets a scale of 1.

    Args:
        x: The tensor, in float32.
        target: Its format.
        along: How its elements share scales.
        seed: For stochastic rounding.
        block: The length of the blocks to cut it into, if the format has none of its own.
        scale: The scales that `x` was rounded under before, to use in place of new ones.
    """
    element = target.element
    if not isinstance(target, ScaledFormat):
        elements = in_blocks(Operand(x, element, seed).staged().tensor, along.axis, block)
        return Scaled(elements, element, x.new_ones([1] * elements.dim(), dtype=torch.float64))
    blocks = in_blocks(x, along.axis, target.block or block)
    scaled = _ROUTINES[target.scale](blocks, target, along)
    if target.scale is Scale.ROW:  # whose routine rounds the elements too
        return scaled
    if scale is not None:
        element = replace(element, rounding=RoundingMode.EVEN)
        scaled = replace(scaled, format=element, scale=scale.to(x.device).view(scaled.scale.shape))
    divisors = scaled.scale.expand_as(blocks)
    elements = combine(Operation.SCALE, blocks, divisors, element, seed, keep_zero_sign=False)
    if scaled.zero_point is not None:
        # Several times as fast as clamp_, whose form with tensors is not vectorised.
        torch.maximum(elements, 0 - scaled.zero_point, out=elements)
        torch.minimum(elements, 2**target.bits - 1 - scaled.zero_point, out=elements)
    return replace(scaled, elements=elements)


def find_scales(x: Tensor, target: Format, along: Along) -> Scaled:
    """Returns the scales that `split` would find, beside elements that are not rounded yet."""
    assert isinstance(target, ScaledFormat)
    return _ROUTINES[target.scale](in_blocks(x, along.axis, target.block), target, along)


def clipped(x: Tensor, target: ScaledFormat, along: Along) -> Tensor:
    """Marks the elements that a format's fixed range clips.

    As in PyTorch's fake quantisation, those are the ones whose nearest value would lie past the
    format's last, if the values went on.
    """
    element = target.element
    blocks = in_blocks(x, along.axis, block=0)
    lowest: Tensor | float = element.lowest
    largest: Tensor | float = element.largest
    if target.scale is Scale.NVFP4:  # the range limits a block's scale
        scale = _nvfp4_tensor_scale(blocks, target, along) * NVFP4_SCALE.largest
    else:
        scaled = _ROUTINES[target.scale](blocks, target, along)
        scale = scaled.scale
        if scaled.zero_point is not None:
            lowest = -scaled.zero_point
            largest = 2**target.bits - 1 - scaled.zero_point
    top_step = element.top_step
    if isinstance(element, TableFormat):  # whose values need be no multiples of that
        quotients = blocks / scale
        bottom_step = element.table.values[1] - element.lowest
        is_past = (quotients < lowest - bottom_step / 2) | (quotients > largest + top_step / 2)
    else:
        steps = (blocks / (scale * top_step)).round_()
        is_past = (steps < lowest / top_step) | (steps > largest / top_step)
    return out_of_blocks(is_past, along.axis, x.shape[along.axis])


def in_blocks(x: Tensor, axis: int, block: int) -> Tensor:
    """Splits an axis in two: across blocks of length `block`, and within one.

    A `block` of 0 makes a single block. A short last block is filled with padding, which is -0.
    """
    length = x.shape[axis]
    size = max(min(block or length, length), 1)
    missing = -length % size
    if missing:
        later_axes = x.dim() - 1 - axis
        x = torch.nn.functional.pad(x, [0, 0] * later_axes + [0, missing], value=PADDING)
    return x.unflatten(axis, (x.shape[axis] // size, size))


def out_of_blocks(blocks: Tensor, axis: int, length: int) -> Tensor:
    """Undoes `in_blocks`, for an axis that had this length."""
    return blocks.flatten(axis, axis + 1).narrow(axis, 0, length)


def finite_extremes(blocks: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """Returns the lowest and the highest finite element along some axes, which keep a size of 1.

    An infinity then saturates, and a NaN spoils no neighbour.
    """
    if blocks.is_cpu:  # try without a copy first; on a GPU the test would make the host wait
        low, high = blocks.amin(axes, keepdim=True), blocks.amax(axes, keepdim=True)
        if math.isfinite(float(high.max()) - float(low.min())):
            return low, high
    finite = blocks.nan_to_num(nan=0, posinf=0, neginf=0)
    return finite.amin(axes, keepdim=True), finite.amax(axes, keepdim=True)


def _block_magnitudes(blocks: Tensor, along: Along) -> Tensor:
    """Returns the largest finite magnitude in each block."""
    within_block = along.axis + 1
    magnitudes = blocks.abs()
    if blocks.shape[within_block] == 1:  # as in a depthwise layer
        return magnitudes.nan_to_num_(nan=0, posinf=0)
    if blocks.is_cpu:
        largest = magnitudes.amax(within_block, keepdim=True)
        if largest.max().isfinite():
            return largest
    return magnitudes.nan_to_num_(nan=0, posinf=0).amax(within_block, keepdim=True)


def _shared_axes(blocks: Tensor, along: Along) -> list[int]:
    """Returns the axes that a scale is shared along, numbered as `in_blocks` leaves them."""
    apart = {axis + 1 if axis > along.axis else axis for axis in along.scaled_apart}
    return [axis for axis in range(blocks.dim()) if axis not in apart]


def _range(blocks: Tensor, target: ScaledFormat, along: Along) -> tuple[Tensor, Tensor]:
    """Returns the lowest and the highest value that each scale covers.

    That is the calibrated range, or else the range of the finite elements, widened to hold zero.
    """
    if isinstance(target.calibrated, ChannelRanges):
        shape = _shape_of_channel_ranges(blocks, target.calibrated, along)
        lows, highs = _as_tensors(target.calibrated, blocks.device)
        return lows.view(shape), highs.view(shape)
    if target.calibrated:
        low, high = (blocks.new_full([1] * blocks.dim(), end) for end in target.calibrated)
        return low, high
    if target.block and target.has_float_scales:
        low, high = finite_extremes(blocks, [along.axis + 1])
    else:
        low, high = finite_extremes(blocks, _shared_axes(blocks, along))
    return low.clamp(max=0), high.clamp(min=0)


def _shape_of_channel_ranges(blocks: Tensor, ranges: ChannelRanges, along: Along) -> list[int]:
    """Returns the shape in which the ranges broadcast to a tensor in blocks, if they fit it."""
    if along.channel_axis is None:
        raise InputError(
            f"ranges for {len(ranges)} channels suit only the input of a depthwise convolution, or "
            "a lone tensor with its channels on axis 1; give this tensor one range"
        )
    axis = along.channel_axis + 1 if along.channel_axis >= along.axis else along.channel_axis
    if blocks.shape[axis] != len(ranges):
        raise InputError(
            f"the format has ranges for {len(ranges)} channels, "
            f"and the tensor has {blocks.shape[axis]}"
        )
    shape = [1] * blocks.dim()
    shape[axis] = len(ranges)
    return shape


@lru_cache(maxsize=1024)
def _as_tensors(ranges: ChannelRanges, device: torch.device) -> tuple[Tensor, Tensor]:
    lows, highs = torch.tensor([ranges.lows, ranges.highs], dtype=torch.float32, device=device)
    return lows, highs


def _range_magnitude(blocks: Tensor, target: ScaledFormat, along: Along) -> Tensor:
    low, high = _range(blocks, target, along)
    return torch.maximum(-low, high)


def _float32_scale(span: Tensor, steps: float, if_zero: float = 1) -> Tensor:
    """Returns `span / steps` as a float32 value held in float64, or `if_zero` where it is zero."""
    # By a tensor, because a GPU would multiply by the reciprocal of a number.
    scale = (span.double() / span.new_full((), steps, dtype=torch.float64)).float()
    return scale.double().where(scale > 0, if_zero)


def _symmetric(blocks: Tensor, target: ScaledFormat, along: Along) -> Scaled:
    # In a table with no zero, only the least of scales leaves zeros as good as zero.
    if_zero = 1 if target.element.has_zero else FLOAT32.smallest
    scale = _float32_scale(_range_magnitude(blocks, target, along), target.element.largest, if_zero)
    return Scaled(blocks, target.element, scale)


def _zero_point(blocks: Tensor, target: ScaledFormat, along: Along) -> Scaled:
    top_code = 2**target.bits - 1
    low, high = _range(blocks, target, along)
    scale = _float32_scale(high.double() - low, top_code)
    zero_point = (-low / scale).round().clamp(max=top_code).float()
    return Scaled(blocks, target.element, scale, zero_point)


def _power_of_two(blocks: Tensor, target: ScaledFormat, along: Along) -> Scaled:
    """Puts each block's largest magnitude at the largest exponent of the elements' format."""
    element = target.element
    largest = _block_magnitudes(blocks, along).double()
    power_below = (largest.view(torch.int64) & _FLOAT64_EXPONENT_BITS).view(torch.float64)
    scale = power_below.mul_(2.0**-element.max_exponent)
    if target.round_up:
        scale = scale.where(largest <= scale * element.largest, 2 * scale)
    scale.clamp_(2.0**-MAX_SHARED_EXPONENT, 2.0**MAX_SHARED_EXPONENT)
    return Scaled(blocks, element, scale)


def _nvfp4(blocks: Tensor, target: ScaledFormat, along: Along) -> Scaled:
    """Finds a float32 scale for the tensor, and under it an e4m3fn one for each block."""
    top = target.element.largest
    block_magnitudes = _block_magnitudes(blocks, along)
    tensor_scale = _nvfp4_tensor_scale(block_magnitudes, target, along)
    divisors = (top * tensor_scale).expand_as(block_magnitudes)
    block_scale = combine(Operation.SCALE, block_magnitudes, divisors, NVFP4_SCALE)
    # A block whose scale is zero is zeros, as it is under any scale too large for its elements.
    scale = block_scale.where(block_scale > 0, 1).double().mul_(tensor_scale)
    return Scaled(blocks, target.element, scale, tensor_scale=tensor_scale)


def _nvfp4_tensor_scale(blocks: Tensor, target: ScaledFormat, along: Along) -> Tensor:
    magnitude = _range_magnitude(blocks, target, _along_for_tensor_scale(along))
    return _float32_scale(magnitude, target.element.largest * NVFP4_SCALE.largest)


def _along_for_tensor_scale(along: Along) -> Along:
    """Returns what shares nvfp4's tensor scale: a whole weight, or each sample of a batch."""
    if along.is_weight:
        return replace(along, scaled_apart=())
    if along.is_second_batch:
        return replace(along, scaled_apart=(0,) if 0 in along.scaled_apart else ())
    return along


def _row(blocks: Tensor, target: ScaledFormat, along: Along) -> Scaled:
    """Follows PyTorch's embedding-bag packers step for step, which round in float32 or fp16."""
    top_code = 2**target.bits - 1
    low, high = finite_extremes(blocks, _shared_axes(blocks, along))
    steps = high.new_full((), top_code)
    if target.bits == 8:
        scale = (high - low) / steps
        inverse = steps / (high - low + 1e-8)
    else:
        limit = torch.finfo(torch.float16).max
        low = low.clamp(-limit, limit).half().float()
        scale = ((high - low) / steps).clamp(-limit, limit).half().float()
        scale = scale.where(scale != 0, 1)
        inverse = scale.reciprocal()
    elements = (blocks - low).mul_(inverse).round_().clamp_(0, top_code)
    return Scaled(elements, target.element, scale.double(), offset=low)


# Each finds the scales for a tensor in blocks. All but `_row` leave its elements unrounded.
_ROUTINES = {
    Scale.SYMMETRIC: _symmetric,
    Scale.ZERO_POINT: _zero_point,
    Scale.POWER_OF_TWO: _power_of_two,
    Scale.NVFP4: _nvfp4,
    Scale.ROW: _row,
}
