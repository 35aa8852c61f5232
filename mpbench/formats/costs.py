"""What a model's MACs cost in bits. The results, their plots and `search` all count it so.

A MAC is one multiply-accumulate. Records hold these values, so they are plain names and numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mpbench.formats.base import Format
from mpbench.formats.float_format import BFLOAT16, FLOAT16, FLOAT32
from mpbench.formats.product_tables import TableMultiplier
from mpbench.formats.specs import Spec

_USUAL_NAMES = {FLOAT32.name: "fp32", FLOAT16.name: "fp16", BFLOAT16.name: "bf16"}
_KAHAN_ADDITIONS = 4


def circuit_name(target: Format) -> str:
    """Names a format as a multiplier or an adder sees it, with no scale and no rounding mode.

    `uint8`, `mxint8` and `fixed8.4` are all "int8", and `mxfp4` is "e2m1fn".
    """
    if target.is_opaque:
        return target.name
    if target.element.has_integer_codes:
        return f"int{target.bits}"
    return _USUAL_NAMES.get(target.element.name, target.element.name)


def factors_name(weight: str, input: str) -> str:
    """Names an exact multiplier by its factors, as in "int8" or "int4@int8"."""
    return input if weight == input else f"{weight}@{input}"


@dataclass(frozen=True)
class Datapath:
    """The circuits that do one MAC.

    Attributes:
        multiplier: The factors' names, or the name of a table multiplier.
        adder: The name of the sum's format, "exact", or a matrix unit.
        additions: For each term.
        is_fused: Whether one unit multiplies and adds, so that its halves have no price.
    """

    multiplier: str
    adder: str
    additions: int = 1
    is_fused: bool = False

    @classmethod
    def of(cls, spec: Spec) -> "Datapath":
        """Gives a spec's circuits. Integers with no sum of their own are added in 32 bits."""
        multiplier = factors_name(*map(circuit_name, spec.sides.values()))
        if spec.table:
            multiplier = spec.table.circuit.name
        accumulator = spec.accumulator
        if accumulator.unit:
            return cls(multiplier, str(accumulator), is_fused=True)
        if accumulator.is_exact:
            return cls(multiplier, "exact")
        if spec.sum is None:
            are_integers = all(side.element.has_integer_codes for side in spec.sides.values())
            return cls(multiplier, "int32" if are_integers else "fp32")
        additions = _KAHAN_ADDITIONS if accumulator.compensated else 1
        return cls(multiplier, circuit_name(spec.sum), additions)

    def __str__(self) -> str:
        kahan = ":kahan" if self.additions == _KAHAN_ADDITIONS else ""
        return f"{self.multiplier}/{self.adder}{kahan}"


@dataclass(frozen=True)
class MacCount:
    """MACs of one forward pass that have the same arithmetic.

    Attributes:
        weight_bits: A weight's, with its share of the scales and zero points.
        input_bits: The same, for an input.
        given_up: What a table multiplier saves on an operand: see `bits_given_up`.
        block_sums: The sums of single blocks, which are added in float32.
        block_scalings: Those of them that are multiplied by a scale that is no power of two.
    """

    datapath: Datapath
    macs: int
    weight_bits: float
    input_bits: float
    sum_bits: int
    given_up: float = 0
    block_sums: int = 0
    block_scalings: int = 0

    @property
    def bits_per_mac(self) -> float:
        """The mean of the two operands' bits, and the running sum's."""
        return (self.weight_bits + self.input_bits) / 2 - self.given_up + self.sum_bits


@dataclass(frozen=True)
class MeanBits:
    """A model's MACs for one sample, and their mean widths. Each field is a column."""

    macs: int
    mac_weight_bits: float
    mac_input_bits: float
    mac_sum_bits: float
    bits_per_mac: float

    @classmethod
    def of(cls, counts: Sequence[MacCount]) -> "MeanBits":
        """Weights each count's widths by its MACs, of which there must be some."""
        macs = sum(count.macs for count in counts)
        return cls(
            macs,
            mac_weight_bits=sum(count.macs * count.weight_bits for count in counts) / macs,
            mac_input_bits=sum(count.macs * count.input_bits for count in counts) / macs,
            mac_sum_bits=sum(count.macs * count.sum_bits for count in counts) / macs,
            bits_per_mac=sum(count.macs * count.bits_per_mac for count in counts) / macs,
        )


def merged(counts: Sequence[MacCount]) -> list[MacCount]:
    """Joins the counts that have the same circuits, which changes no mean and no total."""
    alike: dict[tuple[Datapath, int, float], list[MacCount]] = {}
    for count in counts:
        alike.setdefault((count.datapath, count.sum_bits, count.given_up), []).append(count)
    joined = []
    for (datapath, sum_bits, given_up), parts in alike.items():
        means = MeanBits.of(parts)
        joined.append(
            MacCount(
                datapath,
                means.macs,
                means.mac_weight_bits,
                means.mac_input_bits,
                sum_bits,
                given_up,
                block_sums=sum(part.block_sums for part in parts),
                block_scalings=sum(part.block_scalings for part in parts),
            )
        )
    return joined


def bits_given_up(spec: Spec) -> float:
    """Gives how many bits narrower an exact multiplier could be, and err as much as the spec's.

    The errors are mean squares over all pairs of the operands' codes. Taking d bits off both
    factors adds (4^d - 1) / 12 to the variance of each.
    """
    if spec.table is None:
        return 0
    return _bits_given_up(spec.table, spec.operands, spec.weight_format)


@lru_cache(256)
def _bits_given_up(table: TableMultiplier, inputs: Format, weights: Format) -> float:
    reading = table.reading_for(inputs, weights)
    input_codes, weight_codes = reading.factors((2**inputs.bits, 2**weights.bits))
    error = np.square(table.differences(reading)[input_codes, weight_codes]).mean()
    power = np.square(input_codes).mean() + np.square(weight_codes).mean()
    return min(math.log(1 + 12 * error / power, 4), inputs.bits, weights.bits)
