"""Says what a tensor's bit patterns stand for, fully enough for a reader that has no mpbench."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mpbench.errors import InputError
from mpbench.exporting.packing import encode, is_twos_complement
from mpbench.files import Json
from mpbench.formats import FLOAT32, FloatFormat, KernelFormat, RoundingMode, TableFormat
from mpbench.kernels.scale_rules import MAX_SHARED_EXPONENT

_ROUNDINGS = {
    RoundingMode.EVEN: "nearest even",
    RoundingMode.AWAY: "nearest away",
    RoundingMode.ZERO: "toward zero",
    RoundingMode.UP: "up",
    RoundingMode.DOWN: "down",
    RoundingMode.ODD: "to odd",
    RoundingMode.STOCHASTIC: "stochastic",
}


@dataclass(frozen=True)
class Encoding:
    """A way of holding numbers in bits.

    Attributes:
        name: Its key in the manifest.
        bits: The width of a code.
        is_integer: Whether each code counts equal steps, as in an integer or in fixed point.
        is_signed: Whether such a code is two's complement.
        fields: The rest of what the manifest says of it.
    """

    name: str
    bits: int
    is_integer: bool
    is_signed: bool
    fields: Mapping[str, Json]

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The narrowest of NumPy's types that holds a code. Float32's codes are float32."""
        if self.name == "float32":
            return np.dtype("<f4")
        size = next(size for size in (1, 2, 4) if 8 * size >= self.bits)
        return np.dtype(f"<{'i' if self.is_signed else 'u'}{size}")

    def described(self) -> Json:
        """Returns its entry in the manifest."""
        return {"bits": self.bits, **self.fields}


@dataclass(frozen=True)
class Coded:
    """A tensor as bit patterns, which are never negative."""

    patterns: NDArray[np.int64]
    encoding: Encoding

    @classmethod
    def of(cls, values: Tensor, target: KernelFormat) -> "Coded":
        """Encodes values of a format."""
        try:
            patterns = encode(values.cpu(), target)
        except InputError:
            raise InputError(f"a value is NaN, which {target.name} has no code for") from None
        return cls(patterns.reshape(values.shape), encoding_of(target))

    @classmethod
    def of_integers(cls, values: Tensor, bits: int, is_signed: bool) -> "Coded":
        """Encodes whole numbers."""
        encoding = integer_encoding(bits, is_signed)
        if values.isnan().any():
            raise InputError(f"a value is NaN, which {encoding.name} has no code for")
        return cls(values.cpu().long().numpy() % 2**bits, encoding)

    def as_array(self) -> NDArray[np.generic]:
        """Returns the codes in the encoding's `dtype`, with any sign extended."""
        dtype = self.encoding.dtype
        if dtype.kind == "f":
            return self.patterns.astype("<u4").view(dtype)
        if not self.encoding.is_signed:
            return self.patterns.astype(dtype)
        sign_bit = 1 << (self.encoding.bits - 1)
        return ((self.patterns ^ sign_bit) - sign_bit).astype(dtype)


POWER_OF_TWO = Encoding(
    "e8m0",
    bits=8,
    is_integer=False,
    is_signed=False,
    fields={"type": "power of two", "bias": MAX_SHARED_EXPONENT},
)


def integer_encoding(bits: int, is_signed: bool, fraction_bits: int = 0) -> Encoding:
    """Returns the encoding of integers, or with fraction bits of fixed point."""
    name = f"int{bits}" if is_signed else f"uint{bits}"
    if fraction_bits:
        name = f"fixed{bits}.{fraction_bits}"
    fields: dict[str, Json] = {
        "type": "integer",
        "signed": is_signed,
        "fraction_bits": fraction_bits,
    }
    return Encoding(name, bits, True, is_signed, fields)


def encoding_of(target: KernelFormat) -> Encoding:
    """Returns the encoding of a format's values."""
    if isinstance(target, TableFormat):
        return Encoding(target.name, target.bits, False, False, _table_fields(target))
    if is_twos_complement(target):
        return integer_encoding(target.bits, is_signed=True, fraction_bits=-target.step_exponent)
    fields: dict[str, Json] = {
        "type": "float",
        "exponent_bits": target.exp,
        "fraction_bits": target.man,
        "bias": target.bias,
        "specials": target.specials.value,
    }
    name = "float32" if target.values == FLOAT32 else target.name
    return Encoding(name, target.bits, False, False, fields)


def rounding_to(target: KernelFormat) -> dict[str, Json]:
    """Says how a product or a sum is rounded to its format."""
    fields: dict[str, Json] = {
        "encoding": encoding_of(target).name,
        "rounding": _ROUNDINGS[target.rounding],
        "lowest": target.lowest,
        "largest": target.largest,
        "overflow": _overflow_of(target),
    }
    if isinstance(target, FloatFormat) and not target.has_integer_codes:
        fields["underflow"] = target.underflow.value
    if target.stochastic:
        fields["random_bits"] = target.random_bits
    return fields


def _overflow_of(target: KernelFormat) -> str:
    if target.wraps:
        return "wraps"
    if math.isnan(target.overflow):
        return "nan"
    return "infinity" if math.isinf(target.overflow) else "saturates"


def _table_fields(target: TableFormat) -> dict[str, Json]:
    table = target.table
    # JSON has no numbers for these, so they are the texts "inf", "-inf" and "nan".
    values = [value if math.isfinite(value) else str(value) for value in table.by_code]
    return {
        "type": "table",
        "values": values,
        "thresholds": table.thresholds,
        "beyond": table.beyond,
    }
