"""The codes, scales and zero points of a rounded tensor, in the shapes that QDQ nodes take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.exporting.onnx.limits import SUM_BITS, InexpressibleError
from mpbench.exporting.onnx.marks import Rounding, terms_in_a_sum
from mpbench.exporting.weights import rounded_weight
from mpbench.formats import Format
from mpbench.formats.base import ChannelRanges
from mpbench.ops.passes import BIAS, INPUT, WEIGHT
from mpbench.ops.product_layer import Arranged
from mpbench.ops.rounding import arrange_operand
from mpbench.ops.scales import Along, Scaled, out_of_blocks, split

_ROLES = {"input": INPUT, "weight": WEIGHT, "bias": BIAS}


@dataclass(frozen=True)
class Scales:
    """What QuantizeLinear and DequantizeLinear take besides their tensor.

    Attributes:
        format: The format of the codes.
        scale: One for the tensor, one for each index of `axis`, or one for each block.
        zero_point: The code of zero, in the same shape.
        axis: The axis of the channels or of the blocks, or None for a single scale.
        block: The length of a block, or 0 for none.
    """

    format: Format
    scale: Tensor
    zero_point: Tensor
    axis: int | None = None
    block: int = 0


@dataclass(frozen=True)
class Activation:
    """A tensor that the runtime rounds. It has `rank` axes."""

    scales: Scales
    rank: int


@dataclass(frozen=True)
class Constant:
    """A tensor that the file holds as codes. They may be a view of it, with `shape` its own."""

    scales: Scales
    codes: Tensor
    shape: tuple[int, ...]


def activation(target: Format, rank: int) -> Activation:
    """Returns the scales of a format that has a fixed range, or none."""
    if not target.is_scaled:
        return Activation(Scales(target, torch.ones(()), torch.zeros(())), rank)
    ranges = target.calibrated
    channels = len(ranges) if isinstance(ranges, ChannelRanges) else 1
    along = Along(scaled_apart=(), axis=1, channel_axis=0)
    scaled = split(torch.zeros(channels, 1), target, along, seed=0)
    scale, zero_point = (tensor.squeeze() for tensor in _scale_and_zero_point(scaled))
    return Activation(Scales(target, scale, zero_point, axis=1 if channels > 1 else None), rank)


def constant(rounding: Rounding, tensor: Tensor) -> Constant:
    """Rounds a weight, a bias or another tensor that no input changes, as its layer does.

    Raises:
        InexpressibleError: It holds a NaN, and its format is an integer one.
    """
    target = rounding.format
    arranged, scaled = _rounded(rounding, tensor)
    if target.element.has_integer_codes and scaled.elements.isnan().any():
        feature = f"a NaN in its {rounding.role} in {target}"
        raise InexpressibleError.of(rounding.site.description, feature, "integers have no NaN")
    axis = arranged.along.axis
    length = arranged.view.shape[axis]
    scale, zero_point = _scale_and_zero_point(scaled)
    codes = out_of_blocks(scaled.elements + zero_point, axis, length)
    scale, zero_point = scale.squeeze(axis + 1), zero_point.squeeze(axis + 1)

    # A convolution's weight has its groups on an axis of their own, which runtimes do not expect.
    has_group_axis = rounding.role == "weight" and codes.dim() > tensor.dim()
    if has_group_axis and (axis > 1 or len(codes) == 1):
        codes, scale, zero_point = (part.flatten(0, 1) for part in (codes, scale, zero_point))
        axis -= 1
    if rounding.is_transposed:
        tensor, codes, scale, zero_point = tensor.mT, codes.mT, scale.mT, zero_point.mT
        axis = codes.dim() - 2

    varying = [index for index, size in enumerate(scale.shape) if size > 1]
    if len(varying) <= 1 and scale.shape[axis] == 1:
        channel_axis = varying[0] if varying else None
        scales = Scales(target, scale.squeeze(), zero_point.squeeze(), channel_axis)
    else:
        shape = list(codes.shape)
        shape[axis] = scale.shape[axis]
        block = scaled.elements.shape[arranged.along.axis + 1]
        scales = Scales(target, scale.expand(shape), zero_point.expand(shape), axis, block)
    return Constant(scales, codes, tuple(tensor.shape))


def check_sums(rounding: Rounding, weight: Tensor, is_constant: bool) -> None:
    """Raises an InexpressibleError if some input could overflow a layer's integer sums.

    Args:
        rounding: That of the layer's weight, or second factor.
        weight: The weight. Unless it `is_constant`, only its shape is read.
        is_constant: Whether it is the same for every input.
    """
    assert rounding.product is not None
    if is_constant:
        arranged, scaled = _rounded(rounding, weight)
        along = arranged.along
        if rounding.format.block:
            summed = [along.axis + 1]
        else:
            kept = [axis + 1 if axis > along.axis else axis for axis in along.scaled_apart]
            summed = [axis for axis in range(scaled.elements.dim()) if axis not in kept]
        weight_total = float(scaled.elements.double().abs().sum(summed).max())
    else:
        weight_total = terms_in_a_sum(rounding.product, weight) * rounding.format.element.largest
    largest_sum = weight_total * rounding.precision.format("input").element.largest
    if largest_sum >= 2 ** (SUM_BITS - 1):
        bits = int(largest_sum).bit_length() + 1
        feature = f"a sum in int{SUM_BITS} that can overflow (it may need {bits} bits)"
        remedy = "use narrower operands, or the spec OPERANDS/fp32"
        raise InexpressibleError.of(rounding.site.description, feature, remedy)


def _rounded(rounding: Rounding, tensor: Tensor) -> tuple[Arranged, Scaled]:
    assert rounding.product is not None
    target = rounding.format
    arranged = arrange_operand(rounding.product, _ROLES[rounding.role], tensor, target)
    is_scaled_weight = rounding.role == "weight" and target.is_scaled
    loaded = rounding.precision.loaded_weight if is_scaled_weight else None
    return arranged, rounded_weight(arranged, target, loaded)


def _scale_and_zero_point(scaled: Scaled) -> tuple[Tensor, Tensor]:
    scale = scaled.scale.float()
    return scale, torch.zeros_like(scale) if scaled.zero_point is None else scaled.zero_point
