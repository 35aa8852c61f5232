"""Sums over the elements of scaled operands, with the scales applied afterwards in float32.

A scaled format holds a tensor as narrow elements times scales. A block is a stretch of elements
along the summed axis that share a scale. An axis that is not summed is called kept.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import Format, Scale
from mpbench.formats.base import abridged
from mpbench.kernels.launch import PADDING, Operand
from mpbench.kernels.layout import Ints
from mpbench.kernels.product_tables import coded_operand
from mpbench.ops import axes, block_scaled_sums, block_sums, whole_sums
from mpbench.ops.passes import INPUT, OUTPUT, SEEDS_PER_CALL, WEIGHT, Pass
from mpbench.ops.scales import Along, Scaled, has_channel_scales, in_blocks, split


@dataclass(frozen=True)
class Factor:
    """A tensor that is not yet rounded, since its blocks and scales depend on what is summed."""

    tensor: Tensor
    role: int
    format: Format
    seed: int
    scale: Tensor | None = None  # of exported weights, which must not be found anew
    channel_axis: int | None = None  # of a depthwise layer's input, whose channels are scaled apart
    is_coded: bool = False  # for a table multiplier

    @classmethod
    def of(cls, this_pass: Pass, role: int, tensor: Tensor) -> "Factor":
        """Returns the tensor with this role in a pass."""
        target = this_pass.formats[role]
        if target.is_opaque:  # before any padding, since zero may not be among its values
            return cls(target.round(tensor), role, target.element, this_pass.seed + role)
        is_coded = this_pass.spec.table is not None
        factor = cls(tensor, role, target, this_pass.seed + role, is_coded=is_coded)
        return factor.viewed(tensor + 0) if factor.marks_padding else factor

    @property
    def marks_padding(self) -> bool:
        """Whether -0 in the tensor is padding, because a true zero would not stay zero."""
        return self.is_coded or not self.format.element.has_zero

    def viewed(self, view: Tensor) -> "Factor":
        """Returns the same factor, with its tensor arranged in another way."""
        return replace(self, tensor=view)

    def in_groups(self, view: Tensor, group_axis: int, group_channels: int) -> "Factor":
        """Returns a convolution's factor, viewed with its groups of so many channels on an axis."""
        groups = view.shape[group_axis]
        if self.role == INPUT and has_channel_scales(self.format, groups, groups * group_channels):
            return replace(self, tensor=view, channel_axis=group_axis)
        return self.viewed(view)

    def split(self, channels: Ints, samples: Ints, axis: int, block: int) -> Scaled:
        """Rounds the tensor into elements and scales.

        Args:
            channels: The axes along which a weight has separate scales.
            samples: The axes along which an input has separate scales. A gradient has only one.
            axis: The summed axis, which blocks run along.
            block: The length of a block, or 0 for none.
        """
        scaled_apart = {WEIGHT: channels, INPUT: samples, OUTPUT: ()}[self.role]
        # The second factor of a product of two batches has samples, and is no layer's weight.
        is_second_batch = self.role == WEIGHT and bool(samples) and len(self.tensor) > 1
        is_weight = self.role == WEIGHT and not is_second_batch
        along = Along(scaled_apart, axis, is_weight, is_second_batch)
        if self.channel_axis is not None:
            along = along.by_channel(self.channel_axis)
        scaled = split(self.tensor, self.format, along, self.seed, block, self.scale)
        if not self.marks_padding:
            return scaled
        elements = scaled.elements
        if self.is_coded:
            centred = elements.mul_(2.0**-scaled.format.step_exponent)
            elements = coded_operand(centred, scaled.zero_point, is_input=self.role == INPUT)
        source = in_blocks(self.tensor, axis, self.format.block or block)
        is_padding = source.view(torch.int32) == torch.iinfo(torch.int32).min
        return replace(scaled, elements=elements.masked_fill_(is_padding, PADDING))


def contract(this_pass: Pass, role: int, a: Factor, b: Factor, shape: Ints) -> Tensor:
    """Multiplies two tensors of one rank, and sums over the axes that have size 1 in `shape`."""
    sizes = np.broadcast_shapes(a.tensor.shape, b.tensor.shape)
    summed = [axis for axis, size in enumerate(sizes) if shape[axis] == 1 and size > 1]
    kept = tuple(axis for axis in range(len(shape)) if axis not in summed)
    samples = (0,) if 0 in kept and role == OUTPUT else ()
    # Each factor gets a last axis of size 1, for blocks to run along where nothing is summed.
    block_axis = summed[-1] if summed else len(shape)
    block_axis_size = sizes[block_axis] if summed else 1
    block = common_block(a, b)

    def split_factor(factor: Factor) -> Scaled:
        expanded_shape = [*factor.tensor.shape, 1]
        expanded_shape[block_axis] = block_axis_size
        expanded = factor.tensor[..., None].expand(expanded_shape)
        return factor.viewed(expanded).split(kept, samples, block_axis, block)

    scaled_a, scaled_b = split_factor(a), split_factor(b)
    out_shape = [size if axis in kept else 1 for axis, size in enumerate(sizes)]
    length = whole_sums.part_length(this_pass, a.format, b.format, block_axis_size, a.tensor.device)
    if length and len(summed) <= 1:
        out = whole_sums.multiply(
            this_pass, scaled_a.elements, scaled_b.elements, block_axis + 1, length
        )
        # With no blocks the scales are float32 values, so this rounds as their exact product would.
        this_pass.apply_scales(out, scaled_a.scale.float() * scaled_b.scale.float())
        return out.view(out_shape).expand(shape)
    if block_scaled_sums.applies_block_scales(this_pass.spec):
        this_pass, places = for_block_scaled_unit(this_pass, a, b, block_axis_size)
        scaled_a = block_scaled_sums.packed(scaled_a, a.format, block_axis + 1, places)
        scaled_b = block_scaled_sums.packed(scaled_b, b.format, block_axis + 1, places)
    out = sum_scaled(
        this_pass,
        role,
        scaled_a,
        scaled_b,
        across_blocks=[*summed[:-1], block_axis],
        within_block=block_axis + 1,
        has_blocks=block > 0,
    )
    return out.view(out_shape).expand(shape)


def common_block(a: Factor, b: Factor) -> int:
    """Returns the length of the factors' blocks, or 0 if neither has any."""
    scaled_formats = [target for target in (a.format, b.format) if target.is_scaled]
    blocks = {target.block for target in scaled_formats} - {0}
    if len(blocks) > 1 or any(target.scale is Scale.ROW for target in scaled_formats):
        names = abridged(" and ".join(map(str, scaled_formats)))
        raise InputError(f"{names} can meet only with /fp32")
    return blocks.pop() if blocks else 0


def for_block_scaled_unit(this_pass: Pass, a: Factor, b: Factor, length: int) -> tuple[Pass, int]:
    """Returns the pass for blocks along an axis of this length, and the terms that each takes."""
    spec, block = this_pass.spec, a.format.block
    block_scaled_sums.check_formats(spec, a.format, b.format)
    places = block_scaled_sums.places_for(spec, block, min(length, block))
    return replace(this_pass, spec=block_scaled_sums.for_places(spec, block, places)), places


def sum_scaled(
    this_pass: Pass,
    role: int,
    a: Scaled,
    b: Scaled,
    across_blocks: list[int],
    within_block: int,
    has_blocks: bool,
) -> Tensor:
    """Sums `a * b` over the axes `across_blocks` and `within_block`.

    Without blocks that is one sum, as it is in a unit that applies their scales. Otherwise each
    block's sum is scaled, and these are added in order, in float32.
    """
    sizes = np.broadcast_shapes(a.elements.shape, b.elements.shape)
    summed = (*across_blocks, within_block)
    shape = tuple(1 if axis in summed else size for axis, size in enumerate(sizes))
    is_one_sum = not has_blocks or block_scaled_sums.applies_block_scales(this_pass.spec)
    block_axes = [] if is_one_sum else across_blocks
    if block_axes and block_sums.applies(this_pass, a, b, within_block):
        return block_sums.sum_blocks(this_pass, role, a, b, block_axes, within_block, shape)
    total = None
    # With no axes, ndindex gives one empty index.
    for number, index in enumerate(np.ndindex(*(sizes[axis] for axis in block_axes))):
        block_index = list(zip(block_axes, index, strict=True))
        a_block = Operand(_block_at(a.elements, block_index), a.format)
        b_block = Operand(_block_at(b.elements, block_index), b.format)
        block_pass = replace(this_pass, seed=this_pass.seed + SEEDS_PER_CALL * number)
        block_sum = axes.sum_products(block_pass, role, a_block, b_block, shape)
        scales = _block_at(a.scale, block_index) * _block_at(b.scale, block_index)
        this_pass.apply_scales(block_sum, scales.float())
        total = block_sum if total is None else total.add_(block_sum)
    assert total is not None
    return total


def _block_at(tensor: Tensor, block_index: list[tuple[int, int]]) -> Tensor:
    """Narrows each given axis to the given index, unless the tensor is broadcast along it."""
    for axis, index in block_index:
        tensor = tensor.narrow(axis, min(index, tensor.shape[axis] - 1), 1)
    return tensor
