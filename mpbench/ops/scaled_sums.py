"""Sums over the elements of scaled operands, with the scales applied afterwards in float32.

A scaled format holds a tensor as narrow elements times scales. A block is a stretch of elements
along the summed axis that share a scale. An axis that is not summed is called kept. A tap is one
position of a convolution's kernel.
"""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from mpbench.errors import InputError
from mpbench.formats import Format, Scale
from mpbench.formats.base import abridged
from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.launch import PADDING, Operand, Staging, copy_into, runs_in_phases
from mpbench.kernels.layout import Ints
from mpbench.kernels.product_tables import coded_operand
from mpbench.ops import axes, block_scaled_sums, block_sums, whole_sums
from mpbench.ops.conv_loops import FIRST_SPATIAL, Convolution
from mpbench.ops.passes import INPUT, OUTPUT, SEEDS_PER_CALL, WEIGHT, Pass
from mpbench.ops.scales import Along, Scaled, has_channel_scales, in_blocks, split

# How a kernel slides along each spatial axis: by what stride, and to how many positions.
_Slides = list[tuple[int, int]]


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
    block = _common_block(a, b)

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
        this_pass.apply_scales(out, (scaled_a.scale * scaled_b.scale).float())
        return out.view(out_shape).expand(shape)
    if block_scaled_sums.applies_block_scales(this_pass.spec):
        this_pass, places = _for_block_scaled_unit(this_pass, a, b, block_axis_size)
        scaled_a = block_scaled_sums.packed(scaled_a, a.format, block_axis + 1, places)
        scaled_b = block_scaled_sums.packed(scaled_b, b.format, block_axis + 1, places)
    out = _sum(
        this_pass,
        role,
        scaled_a,
        scaled_b,
        across_blocks=[*summed[:-1], block_axis],
        within_block=block_axis + 1,
        has_blocks=block > 0,
    )
    return out.view(out_shape).expand(shape)


def conv_output(this_pass: Pass, conv: Convolution, x: Factor, weight: Factor) -> Tensor:
    """Returns a convolution's output, with no bias."""
    taps = math.prod(conv.weight_shape[FIRST_SPATIAL:])
    terms = conv.group_inputs * taps
    length = whole_sums.part_length(this_pass, x.format, weight.format, terms, x.tensor.device)
    # An input's random bits depend on its place among the padding.
    if length >= taps and not x.format.stochastic:
        return _whole_conv_output(this_pass, conv, x, weight, channels=length // taps)
    padded = x.viewed(_padded(x, conv, conv.groups_last))
    slides = [(window.stride, window.outputs) for window in conv.windows]
    return _correlate(this_pass, OUTPUT, conv, padded, weight, slides).flatten(1, 2)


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


def conv_input_gradient(
    this_pass: Pass, conv: Convolution, gradient: Factor, weight: Factor
) -> Tensor:
    """Returns the gradient of a convolution's input.

    The output's gradient is spread out by the stride, and mirrored so that the taps keep their
    order. It is then convolved as an input is.
    """
    is_one_sum = not _common_block(gradient, weight)
    # An output whose window starts past the input is left out, and so has no say in the scale.
    keeps_outputs = all((w.outputs - 1) * w.stride < w.before + w.inputs for w in conv.windows)
    if is_one_sum and keeps_outputs and not gradient.marks_padding and this_pass.may_rearrange:
        return _staged_input_gradient(this_pass, conv, gradient, weight)
    mirrored = _spread_and_mirrored(gradient.tensor, conv)
    if conv.groups_last:
        mirrored = _groups_last(mirrored, group_axis=1)
    slides = [(1, window.inputs) for window in conv.windows]
    out = _correlate(this_pass, INPUT, conv, gradient.viewed(mirrored), weight, slides)
    return _mirrored(out).flatten(1, 2)


def _staged_input_gradient(
    this_pass: Pass, conv: Convolution, gradient: Factor, weight: Factor
) -> Tensor:
    """Returns the same bits from the loops of an unscaled layer, which have phases.

    Random bits depend on an element's place once it is mirrored, so only they need that done.
    """
    view = gradient.tensor.reshape(conv.y_shape)
    if gradient.format.stochastic:
        view = _spread_and_mirrored(view, conv)
    gradient = gradient.in_groups(view, group_axis=1, group_channels=conv.group_outputs)
    gradients = gradient.split(channels=(), samples=(0,), axis=2, block=0)
    elements = gradients.elements.squeeze(2)
    if gradient.format.stochastic:
        elements = _at(_mirrored(elements), _spread_places(conv))
    weight = weight.viewed(weight.tensor.reshape(conv.weight_shape))
    weights = weight.split(channels=(0, 2), samples=(), axis=1, block=0)
    weight_elements = weights.elements.squeeze(1)

    mirrors = any(stage.stochastic for stage in this_pass.spec.stages)
    staging = conv.mirrored_input_gradient if mirrors else conv.input_gradient
    a = Operand(_among_zeros(weight_elements, staging.a), weights.format)
    b = Operand(_among_zeros(elements, staging.b), gradients.format)
    out = this_pass.contract(INPUT, staging.loops, a, b).view(conv.x_shape)
    if mirrors:
        out = _mirrored(out)
    if runs_in_phases(staging.loops, Arithmetic(a.format, b.format, this_pass.spec), out.device):
        _add_skipped_nans(out, conv, weight_elements)
    scales = gradients.scale.squeeze(2) * weights.scale.squeeze((1, 2))
    this_pass.apply_scales(out, scales.float())
    return out.flatten(1, 2)


def _add_skipped_nans(out: Tensor, conv: Convolution, weight: Tensor) -> None:
    """Puts NaN where a phase left out a zero times a weight that is not finite."""
    is_nonfinite = weight.isfinite().logical_not_().any(1)
    for stretches in product(*(window.phases(mirrored=False) for window in conv.windows)):
        skipped = is_nonfinite.clone()
        _at(skipped, [stretch.taps for stretch in stretches]).fill_(False)
        is_nan = skipped.any(tuple(range(-len(stretches), 0)), keepdim=True)
        _at(out, [stretch.places for stretch in stretches]).masked_fill_(is_nan, math.nan)


def _at(tensor: Tensor, places: list[range]) -> Tensor:
    """Returns a view of these places along the last axes."""
    whole_axes = [slice(None)] * (tensor.dim() - len(places))
    return tensor[(*whole_axes, *(slice(axis.start, axis.stop, axis.step) for axis in places))]


def _among_zeros(elements: Tensor, staging: Staging) -> Tensor:
    """Lays elements out for a kernel, with true zeros in place of padding."""
    has_gaps = staging.size > elements.numel()
    if not has_gaps and elements.stride() == staging.strides:
        return elements
    buffer = elements.new_zeros(staging.size) if has_gaps else elements.new_empty(staging.size)
    copy_into(buffer.as_strided(elements.shape, staging.strides, staging.start), elements)
    return buffer


def _spread_places(conv: Convolution) -> list[range]:
    """Returns where the output's gradient lies once it is spread out."""
    return [range(w.reach, w.reach + w.outputs * w.stride, w.stride) for w in conv.windows]


def _spread_and_mirrored(gradient: Tensor, conv: Convolution) -> Tensor:
    spread = gradient.new_full(conv.spread_shape, PADDING)
    _at(spread, _spread_places(conv)).copy_(gradient.reshape(conv.y_shape))
    return _at(_mirrored(spread), [range(w.after, w.padded + w.reach) for w in conv.windows])


def _mirrored(tensor: Tensor) -> Tensor:
    return tensor.flip(list(range(FIRST_SPATIAL, tensor.dim())))


def conv_weight_gradient(this_pass: Pass, conv: Convolution, gradient: Factor, x: Factor) -> Tensor:
    """Returns the gradient of a convolution's weight, as [group, output channel, the rest, 1].

    Blocks run along the samples and pixels as one axis, so each tap's input is copied out, unless
    it would be rounded alike for every tap.
    """
    slides = [(window.stride, window.outputs) for window in conv.windows]
    terms = conv.samples * math.prod(conv.y_shape[FIRST_SPATIAL:])
    on_pytorch = whole_sums.part_length(
        this_pass, gradient.format, x.format, terms, x.tensor.device
    )
    if not on_pytorch and _taps_round_alike(conv, gradient, x):
        return _weight_gradient_over_windows(this_pass, conv, gradient, x, slides)
    patches = _patches(_padded(x, conv), conv, slides)
    first_tap_axis = FIRST_SPATIAL + len(slides)
    pixel_axes = range(FIRST_SPATIAL, first_tap_axis)
    tap_axes = range(first_tap_axis, patches.dim())
    columns = patches.permute(1, 2, *tap_axes, 0, *pixel_axes).reshape(conv.groups, 1, -1, terms)
    rows = gradient.tensor.reshape(conv.y_shape).movedim(0, 2).reshape(conv.groups, -1, 1, terms)
    shape = (conv.groups, conv.group_outputs, columns.shape[2], 1)
    # In a transposed convolution, `gradient` is the layer's input.
    gradient = gradient.in_groups(rows, group_axis=0, group_channels=conv.group_outputs)
    x = x.in_groups(columns, group_axis=0, group_channels=conv.x_shape[2])
    return contract(this_pass, WEIGHT, gradient, x, shape)


def _taps_round_alike(conv: Convolution, gradient: Factor, x: Factor) -> bool:
    """Tells whether the factors may be rounded where they lie, before any window slides over them.

    An element's block and random bits would depend on its tap, and a range on the pixels skipped.
    """
    if _common_block(gradient, x) or gradient.format.stochastic or x.format.stochastic:
        return False
    return all(window.dilation == 1 and window.stride <= window.taps for window in conv.windows)


def _weight_gradient_over_windows(
    this_pass: Pass, conv: Convolution, gradient: Factor, x: Factor, slides: _Slides
) -> Tensor:
    """Views both factors as [group, output channel, input channel, *taps, sample, *pixels]."""
    rank = len(slides)
    inputs = _padded(x, conv, conv.groups_last)
    for axis, window in enumerate(conv.windows, FIRST_SPATIAL):
        inputs = inputs.narrow(axis, 0, (window.outputs - 1) * window.stride + window.taps)
    outputs = gradient.tensor.reshape(conv.y_shape)
    if conv.groups_last:
        outputs = _groups_last(outputs, group_axis=1)

    def split_factor(factor: Factor, view: Tensor) -> Scaled:
        grouped = factor.in_groups(view, group_axis=1, group_channels=view.shape[2])
        return grouped.split(channels=(), samples=(), axis=2, block=0)

    def view_gradient(tensor: Tensor) -> Tensor:
        by_group = tensor.squeeze(2).movedim(0, 2)
        return by_group[(slice(None),) * 2 + (None,) * (1 + rank)]

    def view_input(tensor: Tensor) -> Tensor:
        pixel_axes, tap_axes = range(4, 4 + rank), range(4 + rank, 4 + 2 * rank)
        return _patches(tensor, conv, slides).permute(1, 2, 3, *tap_axes, 0, *pixel_axes)

    a, b = (
        split_factor(gradient, outputs).map(view_gradient),
        split_factor(x, inputs).map(view_input),
    )
    *outer, last = range(3 + rank, 4 + 2 * rank)
    out = _sum(this_pass, WEIGHT, a, b, across_blocks=outer, within_block=last, has_blocks=False)
    return out.view(conv.groups, conv.group_outputs, -1, 1)


def _groups_last(tensor: Tensor, group_axis: int) -> Tensor:
    """Returns a copy whose groups lie side by side."""
    copy = tensor.new_empty(tensor.movedim(group_axis, -1).shape).movedim(-1, group_axis)
    copy_into(copy, tensor)
    return copy


def _padded(x: Factor, conv: Convolution, groups_last: bool = False) -> Tensor:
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


def _patches(x: Tensor, conv: Convolution, slides: _Slides) -> Tensor:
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


def _correlate(
    this_pass: Pass, role: int, conv: Convolution, x: Factor, weight: Factor, slides: _Slides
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
        return _patches(tensor, conv, slides).unsqueeze(2)

    def view_weight(tensor: Tensor) -> Tensor:
        if role != OUTPUT:  # its kept channels follow the blocks
            tensor = tensor.movedim(3, 1)
        sample_and_channels = (None,) + (slice(None),) * 4
        return tensor[sample_and_channels + (None,) * len(slides)]

    weight = weight.viewed(weight.tensor.reshape(conv.weight_shape))
    if conv.groups_last:
        weight = weight.viewed(_groups_last(weight.tensor, group_axis=0))
    x = x.in_groups(x.tensor, group_axis=1, group_channels=x.tensor.shape[2])
    block = _common_block(x, weight)
    scaled_x = x.split(channels=(), samples=(0,), axis=2, block=block)
    scaled_weight = weight.split((0, kept_channels), samples=(), axis=summed_channels, block=block)
    if block_scaled_sums.applies_block_scales(this_pass.spec):
        this_pass, places = _for_block_scaled_unit(this_pass, x, weight, x.tensor.shape[2])
        scaled_x = block_scaled_sums.packed(scaled_x, x.format, 3, places)
        scaled_weight = block_scaled_sums.packed(
            scaled_weight, weight.format, summed_channels + 1, places
        )
    out = _sum(
        this_pass,
        role,
        scaled_weight.map(view_weight),
        scaled_x.map(view_input),
        across_blocks=[block_axis, *range(first_tap_axis, first_tap_axis + len(slides))],
        within_block=within_block,
        has_blocks=block > 0,
    )
    return out.view(out.shape[:block_axis] + out.shape[first_pixel_axis:first_tap_axis])


def _common_block(a: Factor, b: Factor) -> int:
    """Returns the length of the factors' blocks, or 0 if neither has any."""
    scaled_formats = [target for target in (a.format, b.format) if target.is_scaled]
    blocks = {target.block for target in scaled_formats} - {0}
    if len(blocks) > 1 or any(target.scale is Scale.ROW for target in scaled_formats):
        names = abridged(" and ".join(map(str, scaled_formats)))
        raise InputError(f"{names} can meet only with /fp32")
    return blocks.pop() if blocks else 0


def _for_block_scaled_unit(this_pass: Pass, a: Factor, b: Factor, length: int) -> tuple[Pass, int]:
    """Returns the pass for blocks along an axis of this length, and the terms that each takes."""
    spec, block = this_pass.spec, a.format.block
    block_scaled_sums.check_formats(spec, a.format, b.format)
    places = block_scaled_sums.places_for(spec, block, min(length, block))
    return replace(this_pass, spec=block_scaled_sums.for_places(spec, block, places)), places


def _sum(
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
