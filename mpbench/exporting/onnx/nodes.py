"""Turns each mark of a trace into ONNX nodes, while PyTorch's exporter records them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
from onnxscript import opset21
from torch import Tensor

from mpbench.exporting.onnx.codes import Activation, Constant, Scales
from mpbench.exporting.onnx.limits import onnx_type
from mpbench.exporting.onnx.tracing import Mark
from mpbench.formats import Scale

OPSET = 21  # the first with 4-bit and 16-bit codes, and with blocks
op: Any = opset21


def translation_of(marks: Mapping[int, Mark]) -> Callable[..., Any]:
    """Returns the function that the exporter calls for each mark."""

    def translate(x, number: int):  # type: ignore[no-untyped-def] # the exporter reads annotations
        mark = marks[number]
        if isinstance(mark.tensor, Constant):
            return _dequantized(mark.name, mark.tensor)
        return _quantized_and_dequantized(mark.name, mark.tensor, x)

    return translate


def _dequantized(name: str, constant: Constant) -> ir.Value:
    scales = constant.scales
    codes = _stored(f"{name}.codes", constant.codes, _type_of_codes(scales))
    values = op.DequantizeLinear(codes, *_parameters(name, scales), **_attributes(scales))
    if constant.codes.shape == constant.shape:
        return values
    return op.Reshape(values, op.Constant(value_ints=list(constant.shape)))


def _quantized_and_dequantized(name: str, activation: Activation, x: ir.Value) -> ir.Value:
    scales = activation.scales
    attributes = _attributes(scales)
    overflow = {} if scales.format.element.saturates else {"saturate": 0}
    parameters = _parameters(name, scales)
    codes = op.QuantizeLinear(_limited(name, activation, x), *parameters, **attributes, **overflow)
    codes.name = f"{name}.codes"
    return op.DequantizeLinear(codes, *parameters, **attributes)


def _limited(name: str, activation: Activation, x: ir.Value) -> ir.Value:
    """Keeps a tensor within our format's range, since ONNX's signed integers reach one lower.

    The other types but uint8 get the Max node too, although it changes no code. Without it, ONNX
    Runtime's optimiser treats them as 8-bit integers, and then fails or gives wrong results.
    """
    scales = activation.scales
    target = scales.format
    element = target.element
    if onnx_type(target) == "UINT8":
        return x

    def bound(suffix: str, codes: Tensor | float) -> ir.Value:
        values = scales.scale * codes
        if scales.axis is not None:
            values = values.view(-1, *[1] * (activation.rank - scales.axis - 1))
        return _stored(f"{name}.{suffix}", values, ir.DataType.FLOAT)

    if not element.saturates:
        return op.Max(x, bound("lowest", -math.inf))
    if not element.has_integer_codes:  # ONNX's fnuz types make NaN of an infinity
        largest = bound("largest", element.largest)
        # The exporter would merge a Min and a Max of scalars into one Clip.
        x = op.Clip(x, None, largest) if scales.axis is None else op.Min(x, largest)
    lowest = -scales.zero_point if target.scale is Scale.ZERO_POINT else element.lowest
    return op.Max(x, bound("lowest", lowest))


def _parameters(name: str, scales: Scales) -> tuple[ir.Value, ir.Value]:
    scale = _stored(f"{name}.scale", scales.scale, ir.DataType.FLOAT)
    return scale, _stored(f"{name}.zero_point", scales.zero_point, _type_of_codes(scales))


def _attributes(scales: Scales) -> dict[str, int]:
    if scales.axis is None:
        return {}
    if scales.block:
        return {"axis": scales.axis, "block_size": scales.block}
    return {"axis": scales.axis}


def _type_of_codes(scales: Scales) -> ir.DataType:
    return ir.DataType[str(onnx_type(scales.format))]


def _stored(name: str, tensor: Tensor, data_type: ir.DataType) -> ir.Value:
    """Returns a constant of this type, which holds the tensor's values exactly."""
    array = tensor.detach().contiguous().numpy().astype(data_type.numpy())
    value = op.Constant(value=ir.Tensor(array, data_type, name=name))
    value.name = name
    return value
