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
from mpbench.formats import Format, KernelFormat, RoundingMode, Scale, ScaledFormat, TableFormat
from mpbench.formats.base import ChannelRanges, FixedRange
from mpbench.kernels.launch import PADDING, Operand, combine
from mpbench.kernels.plans import Operation
from mpbench.kernels.scale_rules import NVFP4_SCALE, ScaleRule, scale_rule, tensor_scale_rule
from mpbench.kernels.scaling import Found, range_scales, round_blocks, scale_blocks


@dataclass(frozen=True)
class Along:
    """How a tensor's elements share scales."""

    scaled_apart: tuple[int, ...]  # each index of these axes, a sample or a channel, has a scale
    axis: int  # the summed one, which blocks run along
    is_weight: bool = False
    is_second_batch: bool = False  # a second factor with samples along its first axis
    channel_axis: int | None = None  # where a format's ranges by channel lie, if it may have them
    is_convolved: bool = False  # so it is made contiguous before PyTorch sums it

    def by_channel(self, axis: int) -> "Along":
        """Returns the same, with separate scales for the channels along this axis too."""
        return replace(self, scaled_apart=(*self.scaled_apart, axis), channel_axis=axis)

    def in_blocks(self) -> "Along":
        """Returns the same for the tensor from `in_blocks`, with `axis` the one within a block."""
        apart = tuple(axis + 1 if axis > self.axis else axis for axis in self.scaled_apart)
        channel_axis = self.channel_axis
        if channel_axis is not None and channel_axis >= self.axis:
            channel_axis += 1
        return Along(apart, self.axis + 1, self.is_weight, self.is_second_batch, channel_axis)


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
    keep_zero_sign = not target.is_integer
    if _has_scale_for_each_block(target):
        block = target.block or x.shape[along.axis]
        tensor_scale = _tensor_scale(x, target, along)
        length = x.shape[along.axis]
        if length % block and not along.is_convolved:
            # The order of PyTorch's sums depends on how far apart rows lie: in whole blocks here.
            x = in_blocks(x, along.axis, block).flatten(along.axis, along.axis + 1)
        values = round_blocks(
            x, along.axis, block, _rule(target), tensor_scale, seed, keep_zero_sign
        )
        return values if x.shape[along.axis] == length else values.narrow(along.axis, 0, length)
    if target.scale is not Scale.ROW:
        scale, zero_point, _ = _by_ranges(x, target.calibrated, along, _rule(target))
        return combine(
            Operation.RESCALE, x, scale, target.element, seed, keep_zero_sign, zero_point
        )
    scaled = split(x, target, along, seed)
    if target.bits == 8:
        values = scaled.values()
    else:  # a 4-bit code times its fp16 scale is exact in float32
        assert scaled.offset is not None
        values = scaled.elements.mul_(scaled.scale.float()).add_(scaled.offset)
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
    if scale is None and _has_scale_for_each_block(target):
        return _by_blocks(blocks, target, along, seed)
    scaled = _scales_of(blocks, target, along)
    if target.scale is Scale.ROW:  # whose elements are rounded already
        return scaled
    if scale is None:
        scale = scaled.scale
    else:
        element = replace(element, rounding=RoundingMode.EVEN)
        scale = torch.empty_like(scaled.scale).copy_(scale.view(scaled.scale.shape))
    zero_point = scaled.zero_point
    elements = combine(
        Operation.SCALE, blocks, scale, element, seed, keep_zero_sign=False, zero_points=zero_point
    )
    return Scaled(elements, element, scale, zero_point, tensor_scale=scaled.tensor_scale)


def find_scales(x: Tensor, target: Format, along: Along) -> Scaled:
    """Returns the scales that `split` would find, beside elements that are not rounded yet."""
    assert isinstance(target, ScaledFormat)
    return _scales_of(in_blocks(x, along.axis, target.block), target, along)


def clipped(x: Tensor, target: ScaledFormat, along: Along) -> Tensor:
    """Marks the elements that a format's fixed range clips.

    As in PyTorch's fake quantisation, those are the ones whose nearest value would lie past the
    format's last, if the values went on.
    """
    element = target.element
    blocks = in_blocks(x, along.axis, block=0)
    lowest: Tensor | float = element.lowest
    largest: Tensor | float = element.largest
    tensor_scale = _tensor_scale(blocks, target, along.in_blocks())
    if tensor_scale is not None:  # the range limits a block's scale
        scale = tensor_scale * NVFP4_SCALE.largest
    else:
        scaled = _scales_of(blocks, target, along)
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


def _has_scale_for_each_block(target: ScaledFormat) -> bool:
    if target.scale in (Scale.POWER_OF_TWO, Scale.NVFP4):
        return True
    return target.scale is not Scale.ROW and target.block > 0 and not target.calibrated


def _rule(target: ScaledFormat) -> ScaleRule:
    return scale_rule(target.scale, target.element, target.round_up)


def _scales_of(blocks: Tensor, target: ScaledFormat, along: Along) -> Scaled:
    """Finds the scales of a tensor in blocks. Only a format of rows gets its elements rounded."""
    if target.scale is Scale.ROW:
        return _row(blocks, target, along)
    if _has_scale_for_each_block(target):
        return _by_blocks(blocks, target, along, seed=None)
    scaling = _by_ranges(blocks, target.calibrated, along.in_blocks(), _rule(target))
    return Scaled(blocks, target.element, scaling.scale, scaling.zero_point)


def _by_blocks(blocks: Tensor, target: ScaledFormat, along: Along, seed: int | None) -> Scaled:
    """Finds a scale for each block. With a seed, it rounds the elements in the same pass."""
    tensor_scale = _tensor_scale(blocks, target, along.in_blocks())
    scaling = scale_blocks(blocks, along.axis + 1, _rule(target), tensor_scale, seed)
    elements = blocks if scaling.elements is None else scaling.elements
    return Scaled(elements, target.element, scaling.scale, scaling.zero_point, None, tensor_scale)


def _by_ranges(x: Tensor, fixed: FixedRange | None, along: Along, rule: ScaleRule) -> Found:
    """Finds the scales that cover a fixed range, or else the ranges of the finite elements."""
    if not fixed:
        apart = tuple(axis for axis in along.scaled_apart if axis != along.axis)
        return range_scales(x, apart, rule)
    if isinstance(fixed, ChannelRanges):
        _check_channels(x, fixed, along)
        ends = _ends_of(fixed, x.dim(), along.channel_axis, x.device)
        return range_scales(ends, (along.channel_axis or 0,), rule)
    return range_scales(_ends_of(fixed, x.dim(), None, x.device), (), rule)


def _check_channels(x: Tensor, ranges: ChannelRanges, along: Along) -> None:
    if along.channel_axis is None:
        raise InputError(
            f"ranges for {len(ranges)} channels suit only the input of a depthwise convolution, or "
            "a lone tensor with its channels on axis 1; give this tensor one range"
        )
    if x.shape[along.channel_axis] != len(ranges):
        raise InputError(
            f"the format has ranges for {len(ranges)} channels, "
            f"and the tensor has {x.shape[along.channel_axis]}"
        )


@lru_cache(maxsize=1024)
def _ends_of(
    fixed: FixedRange, rank: int, channel_axis: int | None, device: torch.device
) -> Tensor:
    """Makes a tensor of this rank that has just that range, with any channels along their axis."""
    values = [fixed.lows, fixed.highs] if isinstance(fixed, ChannelRanges) else fixed
    ends = torch.tensor(values, dtype=torch.float32, device=device)
    if channel_axis is None:
        return ends.view(2, *[1] * (rank - 1))
    return ends.view(2, -1, *[1] * (rank - 2)).movedim(1, channel_axis)


def _tensor_scale(x: Tensor, target: ScaledFormat, along: Along) -> Tensor | None:
    """Finds nvfp4's float32 scale for the tensor, or gives None for any other format."""
    if target.scale is not Scale.NVFP4:
        return None
    rule = tensor_scale_rule(target.element)
    return _by_ranges(x, target.calibrated, _along_for_tensor_scale(along), rule).scale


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
    apart = along.in_blocks().scaled_apart
    shared_axes = [axis for axis in range(blocks.dim()) if axis not in apart]
    low, high = finite_extremes(blocks, shared_axes)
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
