"""Writes codes as the text that hardware tools read: `$readmemh`, Verilog constants and C."""

import math

import numpy as np

from mpbench.exporting.vectors.encodings import Coded
from mpbench.exporting.vectors.tensors import LayerVectors
from mpbench.formats import SequentialSum
from mpbench.formats.float_format import Requant
from mpbench.formats.multipliers import EXACT
from mpbench.kernels.layout import Ints
from mpbench.ops.conv import Conv
from mpbench.ops.geometry import ConvGeometry
from mpbench.ops.matmul import MATMUL

_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_VALUES_ON_A_LINE = 16
_NOTICE = "// Written by mpbench vectors. manifest.json says what each name means."


def memh_text(coded: Coded) -> bytes:
    """Returns one code a line, in hexadecimal, with the last axis fastest."""
    digits = math.ceil(coded.encoding.bits / 4)
    lines = np.full((coded.patterns.size, digits + 1), ord("\n"), np.uint8)
    for digit in range(digits):
        lines[:, digits - 1 - digit] = _HEX_DIGITS[(coded.patterns.ravel() >> 4 * digit) & 15]
    return lines.tobytes()


def is_integer_layer(vectors: LayerVectors) -> bool:
    """Tells whether a layer's operands and sums are all integers or fixed point."""
    assert vectors.spec.sum is not None
    operands = (vectors.tensors[name].encoding for name in ("input", "weight"))
    return vectors.spec.sum.is_fixed and all(encoding.is_integer for encoding in operands)


def verilog_constants(vectors: LayerVectors) -> str:
    """Returns a file of `localparam`s, to include inside a module."""
    constants = _constants(vectors)
    lines = [f"localparam integer {name.upper()} = {value};" for name, value in constants.items()]
    if _is_simple(vectors):
        lines.append("`define SIMPLE_INTEGER_LAYER")
    return "\n".join([_NOTICE, *lines, ""])


def c_header(vectors: LayerVectors, prefix: str) -> str:
    """Returns a header with an integer layer's constants and tensors, whose names have a prefix."""
    lines = [_NOTICE, "#pragma once", "#include <math.h>", "#include <stdint.h>", ""]
    lines += ["// LAYER(input) is the input of the first layer that is included.", "#ifndef LAYER"]
    lines += [f"#define LAYER(name) {prefix}_##name", "#endif", ""]
    lines += [f"#define {prefix}_is_simple {int(_is_simple(vectors))}", "", "enum {"]
    lines += [f"    {prefix}_{name} = {value}," for name, value in _constants(vectors).items()]
    lines.append("};")
    for name, coded in vectors.tensors.items():
        lines += ["", f"// {' x '.join(map(str, coded.patterns.shape))}"]
        lines += _c_array(f"{prefix}_{name}", coded)
    return "\n".join([*lines, ""])


def _is_simple(vectors: LayerVectors) -> bool:
    """Tells whether a layer has `:requant`, a geometry, exact products and a sum in order."""
    spec = vectors.spec
    is_plain = spec.multiplier == EXACT and type(spec.accumulator) is SequentialSum
    return vectors.clamp is not None and is_plain and bool(_geometry(vectors))


def _c_array(name: str, coded: Coded) -> list[str]:
    array = coded.as_array().ravel()
    is_float = array.dtype.kind == "f"
    values = list(map(_c_float if is_float else str, array.tolist()))
    starts = range(0, len(values), _VALUES_ON_A_LINE)
    rows = [f"    {', '.join(values[start : start + _VALUES_ON_A_LINE])}," for start in starts]
    c_type = "float" if is_float else f"{array.dtype.name}_t"
    return [f"static const {c_type} {name}[{array.size}] = {{", *rows, "};"]


def _c_float(value: float) -> str:
    if math.isfinite(value):
        return f"{value:.8e}f"  # nine digits name any float32
    return str(value).replace("inf", "INFINITY").replace("nan", "NAN")


def _constants(vectors: LayerVectors) -> dict[str, int]:
    """Returns the geometry, each tensor's size and width, and the settings of an integer sum."""
    constants = _geometry(vectors)
    for name, coded in vectors.tensors.items():
        constants[f"{name}_size"] = coded.patterns.size
        constants[f"{name}_bits"] = coded.encoding.bits
        if coded.encoding.is_integer:
            constants[f"{name}_signed"] = int(coded.encoding.is_signed)
    total = vectors.spec.sum
    assert total is not None
    constants |= {"accumulator_bits": total.bits, "accumulator_wraps": int(total.wraps)}
    if vectors.clamp:
        constants["roundings"] = 2 if vectors.call.this_pass.spec.requant is Requant.TWICE else 1
        constants["lowest_code"], constants["highest_code"] = vectors.clamp
    return constants


def _geometry(vectors: LayerVectors) -> dict[str, int]:
    """Describes a layer as a convolution in two dimensions, if it is one.

    A linear layer is one with a single pixel, and a one-dimensional convolution has a height of 1.
    """
    call = vectors.call
    if call.product == MATMUL and call.weight.dim() == 2:
        samples, channels = math.prod(call.x.shape[:-1]), call.x.shape[-1]
        geometry = ConvGeometry(groups=1)
        sizes: dict[str, Ints] = {"input": (), "kernel": (), "output": ()}
    elif isinstance(call.product, Conv) and call.x.dim() <= 4:
        samples, channels = call.x.shape[:2]
        geometry = call.product.geometry
        shapes = {"input": call.x, "kernel": call.weight, "output": vectors.output}
        sizes = {name: tensor.shape[2:] for name, tensor in shapes.items()}
    else:
        return {}
    constants = {"samples": samples, "groups": geometry.groups}
    constants |= {"input_channels": channels, "output_channels": len(call.weight)}
    for name, size in (sizes | {"stride": geometry.stride, "dilation": geometry.dilation}).items():
        constants[f"{name}_height"], constants[f"{name}_width"] = (1, 1, *size)[-2:]
    constants["padding_top"], constants["padding_left"] = (0, 0, *geometry.padding_before)[-2:]
    return constants
