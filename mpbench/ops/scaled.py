"""Runs any product in a pass, whose operands may be in scaled formats.

With `/fp32` such operands are rounded, multiplied back by their scales, and go to the layer as
float32. With any other sum the kernels add up elements, and the scales follow in float32, or under
`:requant` in integers.
"""

from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from mpbench.formats import FLOAT32, ScaledFormat, Spec
from mpbench.ops.passes import BIAS, INPUT, OUTPUT, WEIGHT, Pass, for_pytorch
from mpbench.ops.product_layer import BackwardCall, ProductLayer
from mpbench.ops.requantisation import requantised
from mpbench.ops.rounding import clipped_operand, round_operand
from mpbench.ops.scaled_sums import Factor

_ON_PYTORCH = Spec(FLOAT32)


def forward(
    layer: ProductLayer,
    this_pass: Pass,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None = None,
    loaded_weight: Tensor | None = None,
) -> Tensor:
    """Returns the layer's output.

    `weight_scale` and `loaded_weight` come from an exported file. The scale is used only while
    `weight` still equals `loaded_weight`.
    """
    if not this_pass.is_scaled:
        return layer.forward(this_pass, x, weight, bias)
    if loaded_weight is not None:
        if not torch.equal(weight, loaded_weight):
            weight_scale = None
        elif this_pass.on_pytorch:
            this_pass = _without_weight_rounding(this_pass)
    if bias is not None:
        bias = _rounded_if_scaled(layer, this_pass, BIAS, bias)
    if this_pass.on_pytorch or not (x.numel() and weight.numel()):
        x = _rounded_if_scaled(layer, this_pass, INPUT, x)
        weight = _rounded_if_scaled(layer, this_pass, WEIGHT, weight)
        return layer.forward(_without_scales(this_pass, _ON_PYTORCH), x, weight, bias)
    if bias is not None:
        bias = for_pytorch(_without_scales(this_pass, _ON_PYTORCH).operand(bias, BIAS))
    if this_pass.spec.requant:
        return requantised(layer, this_pass, x, weight, bias, weight_scale).values()
    weight_factor = replace(Factor.of(this_pass, WEIGHT, weight), scale=weight_scale)
    out = layer.scaled_output(this_pass, Factor.of(this_pass, INPUT, x), weight_factor)
    if bias is not None:
        out += layer.broadcast_bias(bias, out)
    return out.detach()  # so that it is no view, which a caller could not change in place


def backward(
    layer: ProductLayer, call: BackwardCall, loaded_weight: Tensor | None = None
) -> list[Tensor]:
    """Returns the wanted gradients, which are zero where a fixed range clips the operand.

    A weight that is still `loaded_weight` is rounded already.
    """
    if not (call.forward_pass.is_scaled or call.backward_pass.is_scaled):
        return layer.backward(call)
    if call.forward_pass.spec.requant and call.x.numel() and call.weight.numel():
        integers = requantised(layer, call.forward_pass, call.x, call.weight, call.bias)
        is_clamped = integers.codes != integers.unclamped
        call = replace(call, gradient=call.gradient.masked_fill(is_clamped, 0))
    gradients = _straight_through(layer, call, loaded_weight)
    operands = compress([(INPUT, call.x), (WEIGHT, call.weight), (BIAS, call.bias)], call.wanted)
    for gradient, (role, operand) in zip(gradients, operands, strict=True):
        target = call.forward_pass.formats[role]
        if operand is None or not operand.numel():
            continue
        if isinstance(target, ScaledFormat) and target.calibrated:
            gradient.masked_fill_(clipped_operand(layer, role, operand, target), 0)
    return gradients


def _straight_through(
    layer: ProductLayer, call: BackwardCall, loaded_weight: Tensor | None
) -> list[Tensor]:
    """Returns the wanted gradients with respect to the rounded operands."""
    forward_pass = call.forward_pass
    this_pass = call.backward_pass
    sums_elements = this_pass.formats[OUTPUT].is_scaled and not this_pass.on_pytorch
    if sums_elements and call.x.numel() and call.weight.numel():
        return _gradients_from_elements(layer, call)
    if loaded_weight is not None and torch.equal(call.weight, loaded_weight):
        forward_pass = _without_weight_rounding(forward_pass)
    unscaled_call = BackwardCall(
        forward_pass=_without_scales(forward_pass, forward_pass.spec),
        backward_pass=_without_scales(this_pass, _ON_PYTORCH if sums_elements else this_pass.spec),
        gradient=_rounded_if_scaled(layer, this_pass, OUTPUT, call.gradient),
        x=_rounded_if_scaled(layer, forward_pass, INPUT, call.x),
        weight=_rounded_if_scaled(layer, forward_pass, WEIGHT, call.weight),
        bias=call.bias,
        wanted=call.wanted,
    )
    return layer.backward(unscaled_call)


def _gradients_from_elements(layer: ProductLayer, call: BackwardCall) -> list[Tensor]:
    """Runs a backward pass in which each factor gets new blocks and scales, along its sums."""
    forward_pass = replace(call.forward_pass, spec=call.forward_pass.spec.for_gradients)
    factors = (
        Factor.of(forward_pass, INPUT, call.x),
        Factor.of(forward_pass, WEIGHT, call.weight),
        Factor.of(call.backward_pass, OUTPUT, call.gradient),
    )
    gradients = []
    for role, tensor in ((INPUT, call.x), (WEIGHT, call.weight)):
        if call.wanted[role]:
            gradient = layer.scaled_gradient(call.backward_pass, role, *factors)
            gradients.append(gradient.reshape(tensor.shape).contiguous())
    if call.bias is not None and call.wanted[BIAS]:
        total = call.gradient.sum_to_size(layer.broadcast_bias(call.bias, call.gradient).shape)
        # With nothing to sum this would be the gradient itself, which an op may not return.
        gradients.append(total.reshape(call.bias.shape).clone())
    return gradients


def _rounded_if_scaled(layer: ProductLayer, this_pass: Pass, role: int, tensor: Tensor) -> Tensor:
    """Rounds the tensor if its format has scales. The layer rounds any other."""
    target = this_pass.formats[role]
    if not (target.is_scaled and tensor.numel()):
        return tensor
    return round_operand(layer, role, tensor, target, this_pass.seed)


def _without_scales(this_pass: Pass, spec: Spec) -> Pass:
    """Returns the pass in `spec`, for operands whose scaled formats have been applied already."""
    formats = tuple(FLOAT32 if target.is_scaled else target for target in this_pass.formats)
    return replace(this_pass, spec=spec, formats=formats)


def _without_weight_rounding(this_pass: Pass) -> Pass:
    formats = list(this_pass.formats)
    formats[WEIGHT] = FLOAT32
    return replace(this_pass, formats=tuple(formats))
