"""A convolution's gradients from the elements of scaled operands.

Each factor gets new blocks and scales, along the sums of that gradient.
"""

import math
from itertools import product

from torch import Tensor

from mpbench.kernels.arithmetic import Arithmetic
from mpbench.kernels.launch import PADDING, Operand, Staging, copy_into, runs_in_phases
from mpbench.ops import whole_sums
from mpbench.ops.conv_loops import FIRST_SPATIAL, Convolution
from mpbench.ops.passes import INPUT, WEIGHT, Pass
from mpbench.ops.scaled_conv import Slides, correlate, padded_input, patches_of, with_groups_last
from mpbench.ops.scaled_sums import (
    Factor,
    common_block,
    contract,
    sum_scaled,
)
from mpbench.ops.scales import Scaled


def conv_input_gradient(
    this_pass: Pass, conv: Convolution, gradient: Factor, weight: Factor
) -> Tensor:
    """Returns the gradient of a convolution's input.

    The output's gradient is spread out by the stride, and mirrored so that the taps keep their
    order. It is then convolved as an input is.
    """
    is_one_sum = not common_block(gradient, weight)
    # An output whose window starts past the input is left out, and so has no say in the scale.
    keeps_outputs = all((w.outputs - 1) * w.stride < w.before + w.inputs for w in conv.windows)
    if is_one_sum and keeps_outputs and not gradient.marks_padding and this_pass.may_rearrange:
        return _staged_input_gradient(this_pass, conv, gradient, weight)
    mirrored = _spread_and_mirrored(gradient.tensor, conv)
    if conv.groups_last:
        mirrored = with_groups_last(mirrored, group_axis=1)
    slides = [(1, window.inputs) for window in conv.windows]
    out = correlate(this_pass, INPUT, conv, gradient.viewed(mirrored), weight, slides)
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
    patches = patches_of(padded_input(x, conv), conv, slides)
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
    if common_block(gradient, x) or gradient.format.stochastic or x.format.stochastic:
        return False
    return all(window.dilation == 1 and window.stride <= window.taps for window in conv.windows)


def _weight_gradient_over_windows(
    this_pass: Pass, conv: Convolution, gradient: Factor, x: Factor, slides: Slides
) -> Tensor:
    """Views both factors as [group, output channel, input channel, *taps, sample, *pixels]."""
    rank = len(slides)
    inputs = padded_input(x, conv, conv.groups_last)
    for axis, window in enumerate(conv.windows, FIRST_SPATIAL):
        inputs = inputs.narrow(axis, 0, (window.outputs - 1) * window.stride + window.taps)
    outputs = gradient.tensor.reshape(conv.y_shape)
    if conv.groups_last:
        outputs = with_groups_last(outputs, group_axis=1)

    def split_factor(factor: Factor, view: Tensor) -> Scaled:
        grouped = factor.in_groups(view, group_axis=1, group_channels=view.shape[2])
        return grouped.split(channels=(), samples=(), axis=2, block=0)

    def view_gradient(tensor: Tensor) -> Tensor:
        by_group = tensor.squeeze(2).movedim(0, 2)
        return by_group[(slice(None),) * 2 + (None,) * (1 + rank)]

    def view_input(tensor: Tensor) -> Tensor:
        pixel_axes, tap_axes = range(4, 4 + rank), range(4 + rank, 4 + 2 * rank)
        return patches_of(tensor, conv, slides).permute(1, 2, 3, *tap_axes, 0, *pixel_axes)

    a, b = (
        split_factor(gradient, outputs).map(view_gradient),
        split_factor(x, inputs).map(view_input),
    )
    *outer, last = range(3 + rank, 4 + 2 * rank)
    out = sum_scaled(
        this_pass, WEIGHT, a, b, across_blocks=outer, within_block=last, has_blocks=False
    )
    return out.view(conv.groups, conv.group_outputs, -1, 1)
