"""Runs a layer in integers alone, as `:requant` asks.

The products of the codes are summed, and a bias in int32 is added. An integer multiplier and a
shift for each channel then take that total to the output's codes.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import relu, relu6

from mpbench.errors import InputError
from mpbench.formats import Format, Scale
from mpbench.formats.float_format import Requant
from mpbench.ops.conv import Conv
from mpbench.ops.matmul import MATMUL
from mpbench.ops.passes import INPUT, OUTPUT, WEIGHT, Pass
from mpbench.ops.product_layer import ProductLayer
from mpbench.ops.scaled_sums import Factor
from mpbench.ops.scales import Along, find_scales, out_of_blocks, split
from mpbench.ops.transposed import TransposedConv

_LEAST_INT32, _MOST_INT32 = -(2**31), 2**31 - 1
_MULTIPLIER_BITS = 31  # all after the point
_LEAST_SHIFT, _MOST_SHIFT = -31, 30
_MOST_BIAS = 2**30  # which leaves as much room again for the sum


@dataclass(frozen=True)
class Requantised:
    """One call of an integer layer. Each tensor but the weight broadcasts to the output.

    Attributes:
        weight: The weight's codes less any zero point, under scales of 1.
        weight_scale: What a step of those codes is worth, for each output channel.
        bias: In units of the input's scale times the weight's.
        sums: The sums of products, with no bias.
        multiplier: From 2^30 to 2^31 - 1, or 0 where every output is zero.
        shift: A total is scaled by multiplier * 2^(shift - 31).
        output_scale: What a step of the output's codes is worth.
        zero_point: The output's code for zero.
        lowest: The least code that the clamp lets through.
        highest: The greatest.
        unclamped: The output's codes before the clamp.
    """

    weight: Factor
    weight_scale: Tensor
    bias: Tensor
    sums: Tensor
    multiplier: Tensor
    shift: Tensor
    output_scale: Tensor
    zero_point: Tensor
    lowest: int
    highest: int
    unclamped: Tensor

    @property
    def codes(self) -> Tensor:
        """The output's codes."""
        return self.unclamped.clamp(self.lowest, self.highest)

    def values(self) -> Tensor:
        """Returns what the codes stand for, in float32. A NaN that reached a sum stays."""
        values = self.codes.sub_(self.zero_point).float().mul_(self.output_scale.float())
        return values.masked_fill_(self.sums.isnan() | self.bias.isnan(), torch.nan)


def requantised(
    layer: ProductLayer,
    this_pass: Pass,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stored_scale: Tensor | None = None,
) -> Requantised:
    """Runs a convolution or a linear layer under `:requant`.

    An input or an output with no fixed range takes each sample's own, as in any other spec.

    Args:
        layer: The product.
        this_pass: Its arithmetic.
        x: Its input, which is not empty.
        weight: Its weight.
        bias: Its bias, if it has one.
        stored_scale: The weight's scales in the export that it came from, if it did.
    """
    assert this_pass.spec.requant is not None
    if not (isinstance(layer, Conv | TransposedConv) or (layer == MATMUL and weight.dim() == 2)):
        raise InputError("requant is for convolutions, and for products with one matrix of weights")
    bias = x.new_zeros(1) if bias is None else bias
    input_scale, _ = _sample_scales(x, this_pass.formats[INPUT])
    weight_factor = replace(Factor.of(this_pass, WEIGHT, weight), scale=stored_scale)
    weight_factor, weight_scale = _weight_codes(layer, weight_factor, bias, input_scale.min())
    sums = layer.scaled_output(this_pass, Factor.of(this_pass, INPUT, x), weight_factor).double()

    weight_scale = layer.broadcast_bias(weight_scale, sums)
    unit = input_scale * weight_scale  # exact, in float64
    bias_codes = (
        (layer.broadcast_bias(bias, sums) / unit).round_().clamp_(_LEAST_INT32, _MOST_INT32)
    )
    totals = (sums + bias_codes).clamp_(_LEAST_INT32, _MOST_INT32)
    target = this_pass.formats[OUTPUT]
    for_range = totals if target.calibrated else totals * unit
    output_scale, zero_point = _sample_scales(for_range.float(), target)
    multiplier, shift = multiplier_and_shift(unit / output_scale)
    scaled = rescaled(totals.nan_to_num_().long(), multiplier, shift, this_pass.spec.requant)
    return Requantised(
        weight_factor,
        weight_scale,
        bias_codes,
        sums,
        multiplier,
        shift,
        output_scale,
        zero_point,
        *_clamp_of(target),
        unclamped=scaled.add_(zero_point),
    )


def after_fused_activation(outputs: Tensor, target: Format) -> Tensor:
    """Puts a float32 layer's outputs through the ReLU or ReLU6 that an output range stands for."""
    if not (isinstance(target.calibrated, tuple) and target.calibrated[0] == 0):
        return outputs
    return relu6(outputs) if target.calibrated == (0, 6) else relu(outputs)


def multiplier_and_shift(ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the integers M and n for which M * 2^(n - 31) is nearest each float64 ratio."""
    fraction, exponent = ratio.frexp()
    multiplier = (fraction * 2**_MULTIPLIER_BITS + 0.5).floor().long()
    carry = multiplier >> _MULTIPLIER_BITS  # where the fraction has rounded up to 1
    multiplier, shift = multiplier >> carry, exponent + carry
    vanishes = shift < _LEAST_SHIFT
    multiplier = multiplier.masked_fill(vanishes, 0).masked_fill(shift > _MOST_SHIFT, _MOST_INT32)
    return multiplier, shift.masked_fill(vanishes, 0).clamp(max=_MOST_SHIFT)


def rescaled(totals: Tensor, multiplier: Tensor, shift: Tensor, rule: Requant) -> Tensor:
    """Multiplies int32 totals by multiplier * 2^(shift - 31), and rounds as the rule says."""
    if rule is Requant.ONCE:
        right = _MULTIPLIER_BITS - shift
        return (totals * multiplier).add_(1 << (right - 1)).bitwise_right_shift_(right)
    left, right = shift.clamp(min=0), (-shift).clamp(min=0)
    product = (totals << left).clamp_(_LEAST_INT32, _MOST_INT32).mul_(multiplier)
    high_half = product.add_(1 << (_MULTIPLIER_BITS - 1)).bitwise_right_shift_(_MULTIPLIER_BITS)
    half = (1 << right) >> 1
    return high_half.abs().add_(half).bitwise_right_shift_(right).mul_(high_half.sign())


def _sample_scales(x: Tensor, target: Format) -> tuple[Tensor, Tensor]:
    """Returns the scale and the zero point of each sample, or the one pair of a fixed range."""
    scaled = find_scales(x, target, Along(scaled_apart=(0,), axis=x.dim() - 1))
    scale = scaled.scale.squeeze(-1)
    if scaled.zero_point is None:
        return scale, torch.zeros_like(scale, dtype=torch.int64)
    return scale, scaled.zero_point.squeeze(-1).long()


def _weight_codes(
    layer: ProductLayer, weight: Factor, bias: Tensor, input_scale: Tensor
) -> tuple[Factor, Tensor]:
    """Rounds a weight into codes, and a scale for each channel under which the bias fits int32.

    Folding a normalisation can leave a channel with next to no weights, and a bias. That channel's
    scale is doubled, and its codes halved, as often as it takes.
    """
    arranged = layer.arrange(WEIGHT, weight.tensor)
    along = arranged.along
    scaled = split(arranged.view, weight.format, along, weight.seed, scale=weight.scale)
    codes = out_of_blocks(scaled.elements, along.axis, arranged.view.shape[along.axis])
    summed = [axis for axis in range(codes.dim()) if axis not in along.scaled_apart]
    has_weights = codes.abs().amax(summed, keepdim=True) != 0
    # Zeros get a scale of 1, which would be too coarse for the bias.
    scale = scaled.scale.squeeze(along.axis).where(has_weights, scaled.scale.min())

    bias_by_channel = bias.expand(*bias.shape[:-1], scale.numel()).reshape(-1, *scale.shape)
    largest_bias = bias_by_channel.nan_to_num(nan=0, posinf=0, neginf=0).abs().amax(0)
    excess = largest_bias / (input_scale * scale * _MOST_BIAS)
    growth = torch.ldexp(torch.ones_like(scale), excess.frexp().exponent.clamp(min=0))
    codes = (codes * growth.reciprocal().float()).round_().reshape(weight.tensor.shape) + 0
    unscaled = replace(weight, tensor=codes, scale=torch.ones_like(scaled.scale))
    return unscaled, (scale * growth).flatten()


def _clamp_of(target: Format) -> tuple[int, int]:
    """Returns the least and greatest codes. A range that starts at zero clamps there."""
    largest = int(target.element.largest)
    is_unsigned = target.scale is Scale.ZERO_POINT
    starts_at_zero = isinstance(target.calibrated, tuple) and target.calibrated[0] == 0
    return (0 if is_unsigned or starts_at_zero else -largest), largest
