"""Gives the codes of one call of a layer: its operands, their scales, its sums and its output."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from mpbench.conversion.product_calls import ProductCall
from mpbench.errors import InputError
from mpbench.exporting.vectors.encodings import POWER_OF_TWO, Coded
from mpbench.exporting.vectors.sums import Sums
from mpbench.formats import FLOAT32, KernelFormat, RoundingMode, Scale, ScaledFormat, Spec
from mpbench.kernels.scale_rules import MAX_SHARED_EXPONENT, NVFP4_SCALE
from mpbench.ops.passes import BIAS, INPUT, OUTPUT, WEIGHT, Pass
from mpbench.ops.product_layer import Arranged, ProductLayer
from mpbench.ops.requantisation import Requantised, requantised
from mpbench.ops.rounding import arrange_operand, round_operand
from mpbench.ops.scaled_sums import Factor
from mpbench.ops.scales import out_of_blocks, split

_WORD_BITS = 32
_SHIFT_BITS = 8

Tensors = dict[str, Coded]  # by the names that the manual gives


@dataclass(frozen=True)
class LayerVectors:
    """One call of a layer, in codes.

    Attributes:
        call: The call, with any stochastic operands drawn already.
        spec: Its arithmetic, with any intN stage as the fixed point that it stands for.
        output: What the layer gives the rest of the model.
        tensors: The codes.
        sums: The launches that made the output.
        clamp: Under `:requant`, the least and the greatest code of the output.
        followed: The indices of the outputs that `running_sums` has a row for.
    """

    call: ProductCall
    spec: Spec
    output: Tensor
    tensors: Tensors
    sums: Sums
    clamp: tuple[int, int] | None = None
    followed: list[list[int]] = field(default_factory=list)

    @property
    def block(self) -> int:
        """The elements that share a scale along the summed channels, or 0 for no blocks."""
        return max(self.call.this_pass.formats[role].block for role in (INPUT, WEIGHT))


def layer_vectors(call: ProductCall, running_sums: int) -> LayerVectors:
    """Runs a call whose sum is ours, and gathers its codes.

    Args:
        call: The call.
        running_sums: How many outputs to follow term by term.

    Raises:
        InputError: A value has no code, or the call is under `:requant` with no fixed ranges.
    """
    call = _with_operands_drawn(call)
    run = call.this_pass
    stored_scale = call.from_export[0] if call.from_export else None
    x = Factor.of(run, INPUT, call.x)
    weight = replace(Factor.of(run, WEIGHT, call.weight), scale=stored_scale)
    bias = None if call.bias is None else _rounded_bias(call, call.bias)
    integers = None
    if run.spec.requant:
        if not (run.formats[INPUT].calibrated and run.formats[OUTPUT].calibrated):
            raise InputError("requant has no fixed multipliers until the layer is calibrated")
        integers = requantised(call.product, run, call.x, call.weight, bias, stored_scale)
        weight = integers.weight

    def without_bias(other_pass: Pass) -> Tensor:
        if run.is_scaled:
            return call.product.scaled_output(other_pass, x, weight)
        return call.product.forward(other_pass, call.x, call.weight, None)

    sums = Sums.of(run, without_bias)
    spec = run.spec.for_factors(x.format.element, weight.format.element)
    output = call.run()
    tensors = _operand("input", call.product, x) | _operand("weight", call.product, weight)
    if run.spec.table:
        tensors["products"] = _product_table(run)
    if run.is_scaled and len(sums.contractions) == 1:
        tensors["sums"] = Coded.of(sums.whole(), sum_register(spec))
    if integers:
        tensors |= _requantisation(integers, run, tensors["weight_zero_point"])
    else:
        if bias is not None:
            tensors["bias"] = Coded.of(bias, _bias_format(run))
        tensors["output"] = Coded.of(output, FLOAT32 if run.is_scaled else sum_register(spec))
    vectors = LayerVectors(call, spec, output, tensors, sums)
    if integers:
        vectors = replace(vectors, clamp=(integers.lowest, integers.highest))
    return _with_running_sums(vectors, running_sums) if running_sums else vectors


def sum_register(spec: Spec) -> KernelFormat:
    """Returns the format that holds a finished sum. A matrix unit may not fill all its bits."""
    assert spec.sum is not None
    unit = spec.accumulator.unit
    if unit is None:
        return spec.sum
    return FLOAT32 if spec.accumulator.chunk else unit.output_format


def _with_running_sums(vectors: LayerVectors, count: int) -> LayerVectors:
    indices, values = vectors.sums.running(count)
    tensors = vectors.tensors | {"running_sums": Coded.of(values, sum_register(vectors.spec))}
    return replace(vectors, tensors=tensors, followed=indices.tolist())


def _with_operands_drawn(call: ProductCall) -> ProductCall:
    """Rounds any stochastic operand with scales once, so that it has the same codes at each use."""
    run = call.this_pass
    tensors = {INPUT: call.x, WEIGHT: call.weight}
    formats = list(run.formats)
    for role, tensor in tensors.items():
        target = formats[role]
        if isinstance(target, ScaledFormat) and target.stochastic:
            tensors[role] = round_operand(call.product, role, tensor, target, run.seed)
            nearest = replace(target.element, rounding=RoundingMode.EVEN)
            formats[role] = replace(target, element=nearest)
    drawn = replace(run, formats=tuple(formats))
    return replace(call, this_pass=drawn, x=tensors[INPUT], weight=tensors[WEIGHT])


def _rounded_bias(call: ProductCall, bias: Tensor) -> Tensor:
    run = call.this_pass
    return round_operand(call.product, BIAS, bias, run.formats[BIAS], run.seed)


def _bias_format(run: Pass) -> KernelFormat:
    target = run.formats[BIAS]
    return FLOAT32 if target.is_scaled else target.element


def _operand(name: str, product: ProductLayer, factor: Factor) -> Tensors:
    """Gives a factor's codes in its own shape, and any scales and zero points."""
    target = factor.format
    arranged = arrange_operand(product, factor.role, factor.tensor, target)
    axis = arranged.along.axis
    scaled = split(arranged.view, target, arranged.along, factor.seed, scale=factor.scale)
    elements = scaled.elements if scaled.zero_point is None else scaled.elements + scaled.zero_point
    codes = out_of_blocks(elements, axis, arranged.view.shape[axis]).reshape(factor.tensor.shape)
    if not isinstance(target, ScaledFormat):
        return {name: Coded.of(codes, target.element)}

    def beside_codes(part: Tensor) -> Tensor:
        return _with_rank_of_codes(part, arranged, factor)

    if target.is_integer:
        zero_point = (
            torch.zeros_like(scaled.scale) if scaled.zero_point is None else scaled.zero_point
        )
        tensors = {
            name: Coded.of_integers(codes, target.bits, not target.unsigned),
            f"{name}_zero_point": Coded.of_integers(
                beside_codes(zero_point), target.bits, not target.unsigned
            ),
        }
    else:
        tensors = {name: Coded.of(codes, target.element)}
    scale = beside_codes(scaled.scale)
    if target.scale is Scale.POWER_OF_TWO:
        exponents = scale.frexp().exponent - 1 + MAX_SHARED_EXPONENT
        return tensors | {f"{name}_scale": Coded(exponents.cpu().long().numpy(), POWER_OF_TWO)}
    if scaled.tensor_scale is None:
        return tensors | {f"{name}_scale": Coded.of(scale, FLOAT32)}
    tensor_scale = beside_codes(scaled.tensor_scale)
    return tensors | {
        f"{name}_scale": Coded.of((scale / tensor_scale).float(), NVFP4_SCALE),
        f"{name}_tensor_scale": Coded.of(tensor_scale, FLOAT32),
    }


def _with_rank_of_codes(part: Tensor, arranged: Arranged, factor: Factor) -> Tensor:
    """Gives scales the tensor's own axes, with the groups and the channels as one again."""
    part = part.squeeze(arranged.along.axis + 1)
    if part.dim() == factor.tensor.dim():
        return part
    group_axis = 0 if factor.role == WEIGHT else 1
    return part.flatten(group_axis, group_axis + 1)


def _product_table(run: Pass) -> Coded:
    """Gives a table multiplier's results, by the input's code and then the weight's."""
    table = run.spec.table
    assert table is not None
    reading = table.reading_for(run.formats[INPUT], run.formats[WEIGHT])
    differences = table.differences(reading)
    inputs, weights = reading.factors(differences.shape)
    return _words(torch.from_numpy(differences + inputs * weights))


def _requantisation(integers: Requantised, run: Pass, weight_zero_point: Coded) -> Tensors:
    """Gives an integer layer's output, and its parameters for each output channel."""
    target = run.formats[OUTPUT]
    is_signed = target.scale is Scale.SYMMETRIC
    channels = integers.weight_scale.numel()
    bias = integers.bias.flatten() if integers.bias.numel() == channels else integers.bias
    zero_points = np.broadcast_to(weight_zero_point.patterns.flatten(), channels)
    return {
        "weight_zero_point": replace(weight_zero_point, patterns=zero_points),
        "weight_scale": Coded.of(integers.weight_scale.flatten(), FLOAT32),
        "bias": _words(bias),
        "multiplier": _words(integers.multiplier.flatten()),
        "shift": Coded.of_integers(integers.shift.flatten(), _SHIFT_BITS, is_signed=True),
        "output": Coded.of_integers(integers.codes, target.bits, is_signed),
        "output_zero_point": Coded.of_integers(
            integers.zero_point.flatten(), target.bits, is_signed
        ),
        "output_scale": Coded.of(integers.output_scale.flatten(), FLOAT32),
    }


def _words(values: Tensor) -> Coded:
    return Coded.of_integers(values, _WORD_BITS, is_signed=True)
