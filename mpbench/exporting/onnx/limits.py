"""Says which formats and sums ONNX has, and refuses the others."""

from dataclasses import replace

from mpbench.errors import InputError
from mpbench.formats import FLOAT32, FloatFormat, Format, RoundingMode, Spec, Underflow
from mpbench.formats.base import abridged
from mpbench.formats.settings import PRODUCT_KINDS
from mpbench.ops.precision import Precision

# The names in ONNX's `TensorProto.DataType`, by ours.
_INTEGER_TYPES = {
    name: name.upper() for name in ("int4", "uint4", "int8", "uint8", "int16", "uint16")
}
_FLOAT_TYPES = {
    name: f"FLOAT8{name.upper()}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
}
_FORWARD_ROLES = ("input", "weight", "bias", "output")
SUM_BITS = 32


class InexpressibleError(InputError):
    """A layer has a feature that an ONNX export cannot hold."""

    @classmethod
    def of(cls, layer: str, feature: str, remedy: str) -> "InexpressibleError":
        """Makes the error for a layer, as `describe_layer` names it."""
        message = f"{layer} has {feature}, which an ONNX export cannot express; {remedy}"
        return cls(abridged(message))


def onnx_type(target: Format) -> str | None:
    """Returns the name of the ONNX type that holds a format's codes, if there is one."""
    if target.is_opaque or (target.is_scaled and not target.has_float_scales):
        return None
    if not isinstance(target.element, FloatFormat):
        return None
    return _INTEGER_TYPES.get(target.name) or _FLOAT_TYPES.get(target.element.name)


def check_precision(layer: str, kind: str, precision: Precision) -> None:
    """Raises an InexpressibleError unless QDQ nodes can stand for a layer's forward pass.

    Dynamic scales and overflowing sums depend on the tensors, and are left to `tracing`.
    """
    if kind not in PRODUCT_KINDS:
        remedy = f"the rule 'op:{kind}=fp32' keeps it in float32"
        raise InexpressibleError.of(layer, f"a simulated {kind} operator", remedy)
    if precision.forward.requant:  # ONNX leaves the rounding of a rescaled sum to each runtime
        feature = f"the integer multiplier and shift of {precision.forward.accumulator}"
        remedy = "an output= format in its place rounds the output in float32"
        raise InexpressibleError.of(layer, feature, remedy)
    for role in _FORWARD_ROLES:
        quantiser = precision.quantisers.get(role)
        if callable(quantiser):
            feature = f"its {role} rounded by the function {quantiser}"
            raise InexpressibleError.of(layer, feature, "give it as a format")
        if quantiser is not None or role != "output":
            _check_format(layer, role, precision.format(role))
    _check_products_and_sums(layer, precision.forward)


def _check_format(layer: str, role: str, target: Format) -> None:
    if target == FLOAT32:
        return
    if onnx_type(target) is None:
        remedy = f"use one of {', '.join([*_INTEGER_TYPES, *_FLOAT_TYPES])}, or fp32"
        raise InexpressibleError.of(layer, f"its {role} in {target}", remedy)
    element = target.element
    assert isinstance(element, FloatFormat)
    plain = replace(element, rounding=RoundingMode.EVEN, underflow=Underflow.GRADUAL, wraps=False)
    if element != plain:
        feature = f"its {role} in {target} (rounded {element.describe_rounding()})"
        remedy = "ONNX rounds to nearest, with ties to even and with subnormals"
        raise InexpressibleError.of(layer, feature, remedy)


def _check_products_and_sums(layer: str, spec: Spec) -> None:
    if spec.sum is None:
        return
    if spec.table:
        feature = f"the table multiplier {spec.multiplier}"
    elif spec.accumulator.unit:
        feature = f"the matrix unit {spec.accumulator}"
    elif not (spec.sum.counts_codes and spec.sum.bits == SUM_BITS):
        feature = f"a sum in {spec.accumulator}"
    elif spec.product:
        feature = f"products in {spec.product}"
    else:
        return
    remedy = f"use the spec OPERANDS/fp32, or OPERANDS/int{SUM_BITS} for integers"
    raise InexpressibleError.of(layer, feature, remedy)
