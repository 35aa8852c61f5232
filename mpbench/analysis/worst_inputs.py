"""Builds, for each row of weights, the inputs that drive its sum highest and lowest.

Each input is chosen alone, from all the finite values of its format and padding. If both factors
vary, every value that one of them can take is tried as a row of weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mpbench.conversion.product_calls import ProductCall
from mpbench.formats import Format, Scale, Spec
from mpbench.formats.base import ChannelRanges
from mpbench.kernels.launch import PADDING
from mpbench.kernels.product_tables import CODES, coded_operand, differences_of
from mpbench.ops.contractions import Contraction
from mpbench.ops.conv import Conv
from mpbench.ops.passes import BIAS, INPUT, WEIGHT
from mpbench.ops.scales import Along, split
from mpbench.ops.transposed import TransposedConv

_ELEMENTS_AT_ONCE = 2**22
_BIAS_STRIDES = 3  # among a loop's


@dataclass(frozen=True)
class KnownOperands:
    """Which of a product's operands are the same for any input.

    Attributes:
        factor: The role of the factor that is, `WEIGHT` or `INPUT`, or None if neither is.
        bias: Whether the bias is.
    """

    factor: int | None
    bias: bool


@dataclass(frozen=True)
class WorstCase:
    """Sums at one extreme, with a row for each, and a column for each term in the kernel's order.

    Attributes:
        a: The first factors, in the format of the contraction's `a`.
        b: The second factors.
        bias: One for each row, if the bias is a term.
    """

    a: Tensor
    b: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class _Rows:
    """Rows of weights whose inputs have the same zero points to choose from."""

    weights: Tensor
    zero_points: list[int | None]
    biases: tuple[Tensor, Tensor] | None  # the lowest and the highest for each row


def factor_roles(call: ProductCall) -> tuple[int, int]:
    """Returns the roles of the factors `a` and `b` in a product's contractions."""
    is_convolution = isinstance(call.product, Conv | TransposedConv)
    return (WEIGHT, INPUT) if is_convolution else (INPUT, WEIGHT)


def worst_cases(
    call: ProductCall, contraction: Contraction, known: KnownOperands, adds_exactly: bool
) -> Iterator[tuple[WorstCase, WorstCase]]:
    """Yields pairs of sums whose terms are each at their lowest, and each at their highest.

    Args:
        call: The product.
        contraction: One of its contractions.
        known: Its operands that no input changes.
        adds_exactly: Whether nothing is rounded. The highest sum is then convex in a zero point
            that follows the data, so that the least and the greatest of those are enough. A sum
            that rounds gets the codes of both at once, which span those of any other.
    """
    spec = contraction.run.spec
    weight_role = WEIGHT if known.factor is None else known.factor
    input_role = INPUT if weight_role == WEIGHT else WEIGHT
    input_format = call.this_pass.formats[input_role]
    weight_is_a = factor_roles(call)[0] == weight_role
    if known.factor is None:
        all_rows = _rows_of_any_weights(call, contraction)
    else:
        all_rows = _rows_of_weights(call, contraction, input_format, weight_is_a, known.bias)
    for rows in all_rows:
        choices = [_values(input_format, spec, input_role, point) for point in rows.zero_points]
        for values in choices if adds_exactly else [torch.cat(choices)]:
            extremes = _extreme_inputs(rows.weights, values, spec)
            for is_padding in _padding_patterns(call, contraction):
                cases = []
                for inputs, bias in zip(extremes, rows.biases or (None, None), strict=True):
                    padded = inputs.masked_fill(is_padding, PADDING)
                    a, b = (rows.weights, padded) if weight_is_a else (padded, rows.weights)
                    cases.append(WorstCase(a, b, bias))
                yield cases[0], cases[1]


def _rows_of_weights(
    call: ProductCall,
    contraction: Contraction,
    input_format: Format,
    weight_is_a: bool,
    knows_bias: bool,
) -> Iterator[_Rows]:
    """Yields a contraction's rounded weights, a few rows at a time."""
    loops = contraction.loops
    own_loops, other_loops = (loops.rows, loops.columns)
    if not weight_is_a:
        own_loops, other_loops = other_loops, own_loops
    knows_bias = knows_bias and not any(other_loops.stride[_BIAS_STRIDES])
    # One sum's number for each row of weights, by batch. A depthwise layer's batch is a channel.
    numbers = torch.arange(loops.batch.count)[:, None] * loops.rows.count * loops.columns.count
    numbers = numbers + torch.arange(own_loops.count) * (loops.columns.count if weight_is_a else 1)
    for zero_points, batches in _batches_by_zero_points(input_format, loops.batch.count):
        rows_at_once = max(_ELEMENTS_AT_ONCE // loops.terms.count, 1)
        for some in numbers[batches].flatten().split(rows_at_once):
            a, b, bias = (tensor.cpu() for tensor in contraction.operands_of(some))
            biases = _any_biases(call, contraction, len(some))
            if biases and knows_bias:
                biases = bias[:, 0], bias[:, 0]
            yield _Rows(a if weight_is_a else b, zero_points, biases)


def _rows_of_any_weights(call: ProductCall, contraction: Contraction) -> Iterator[_Rows]:
    """Yields a row for each value of the second factor that could make an extreme product."""
    input_format, weight_format = (call.this_pass.formats[role] for role in (INPUT, WEIGHT))
    spec = contraction.run.spec
    zero_points = dict.fromkeys(_any_zero_points(weight_format))
    values = torch.cat([_values(weight_format, spec, WEIGHT, point) for point in zero_points])
    weights = values[:, None].repeat(1, contraction.loops.terms.count)
    biases = _any_biases(call, contraction, len(weights))
    yield _Rows(weights, _any_zero_points(input_format), biases)


def _any_biases(
    call: ProductCall, contraction: Contraction, rows: int
) -> tuple[Tensor, Tensor] | None:
    if contraction.bias is None:
        return None
    target = call.this_pass.formats[BIAS].element
    return torch.full((rows,), target.lowest), torch.full((rows,), target.largest)


def _batches_by_zero_points(target: Format, batches: int) -> list[tuple[list[int | None], Tensor]]:
    """Groups a contraction's batches by the zero points that their inputs may have."""
    if target.scale is Scale.ZERO_POINT and isinstance(target.calibrated, ChannelRanges):
        by_channel = _fixed_zero_points(target)
        if len(by_channel) == batches:
            return [([int(point)], by_channel == point) for point in by_channel.unique()]
    return [(_any_zero_points(target), torch.arange(batches))]


def _any_zero_points(target: Format) -> list[int | None]:
    """Lists the least and the greatest zero point that a format may have, or None for none."""
    if target.scale is not Scale.ZERO_POINT:
        return [None]
    if not target.calibrated:
        return [0, 2**target.bits - 1]
    points = _fixed_zero_points(target)
    return list(dict.fromkeys([int(points.min()), int(points.max())]))


def _fixed_zero_points(target: Format) -> Tensor:
    """Returns the zero point of each of a format's fixed ranges."""
    ranges = len(target.calibrated) if isinstance(target.calibrated, ChannelRanges) else 1
    along = Along(scaled_apart=(), axis=1).by_channel(0)
    zero_points = split(torch.zeros(ranges, 1), target, along, seed=0).zero_point
    assert zero_points is not None
    return zero_points.flatten()


def _values(target: Format, spec: Spec, role: int, zero_point: int | None) -> Tensor:
    """Lists the factors that could make an extreme product, as a kernel takes them.

    Those are the ends of the range, or for a table multiplier every code.
    """
    element = target.element
    lowest, largest = element.lowest, element.largest
    if zero_point is not None:
        lowest, largest = 0 - zero_point, 2**target.bits - 1 - zero_point
    if not spec.table:
        return torch.tensor([lowest, largest], dtype=torch.float32)
    step = 2.0**element.step_exponent
    centred = torch.arange(lowest / step, largest / step + 1, dtype=torch.float32)
    offset = None if zero_point is None else torch.tensor(float(zero_point))
    return coded_operand(centred, offset, is_input=role == INPUT)


def _extreme_inputs(weights: Tensor, values: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """Chooses for each weight the value, or padding, with the lowest product and the highest."""
    if not spec.table:
        lowest, largest = (
            end if end.sign() == sign else torch.tensor(PADDING)
            for end, sign in ((values.min(), -1), (values.max(), 1))
        )
        is_positive = weights > 0
        return lowest.where(is_positive, largest), largest.where(is_positive, lowest)
    distinct, places = weights.unique(return_inverse=True)
    codes = (distinct[:, None].double() % 1 + values.double() % 1) * CODES**2
    products = distinct[:, None].floor() * values.floor()
    products += torch.from_numpy(differences_of(spec)).flatten()[codes.long()]
    products = torch.nn.functional.pad(products, (0, 1))
    values = torch.nn.functional.pad(values, (0, 1), value=PADDING)
    return values[products.argmin(1)][places], values[products.argmax(1)][places]


def _padding_patterns(call: ProductCall, contraction: Contraction) -> list[Tensor]:
    """Marks the terms that are always padding, for each kind of output.

    Only a transposed convolution has several kinds, since its stride leaves some taps out of each.
    """
    terms = contraction.loops.terms.count
    phases = torch.zeros(terms, dtype=torch.int64)
    has_blocks = any(call.this_pass.formats[role].block for role in (INPUT, WEIGHT))
    if isinstance(call.product, TransposedConv) and not has_blocks:
        geometry = call.product.geometry
        phases = torch.zeros((), dtype=torch.int64)
        axes = zip(call.weight.shape[2:], geometry.stride, geometry.dilation, strict=True)
        for taps, stride, dilation in axes:
            phases = phases[..., None] * stride + torch.arange(taps) * dilation % stride
        phases = phases.flatten().repeat(terms // phases.numel())
    return [phases != phase for phase in phases.unique()]
