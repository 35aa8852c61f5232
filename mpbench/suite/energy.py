"""Estimates the energy of a model's MACs from a table of picojoules. Nothing here imports torch.

The built-in figures are Horowitz's ("Computing's energy problem", ISSCC 2014), with the curves that
QKeras fits to his integer ones.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from mpbench.errors import InputError
from mpbench.formats import parse_format, parse_spec
from mpbench.formats.costs import Datapath, MacCount, circuit_name, factors_name
from mpbench.formats.mixed import split_sides
from mpbench.formats.registration import circuit_named

BUILT_IN_SOURCE = "Horowitz (ISSCC 2014), 45 nm"

_FLOAT_MULTIPLY = {"fp16": 1.1, "fp32": 3.7}
_FLOAT_ADD = {"fp16": 0.4, "fp32": 0.9}
_INTEGER = re.compile(r"u?int([1-9][0-9]{0,2})")
_PICOJOULES_IN_A_MICROJOULE = 1e6
_FLOAT32 = "fp32"


class NoPriceError(InputError):
    """A table has no figure for some arithmetic. The message says how to give one."""


@dataclass(frozen=True)
class EnergyTable:
    """Picojoules for each operation, by the names that a `Datapath` has.

    Attributes:
        source: Where the figures are from, in words.
        extends: Whether the built-in figures serve where it has none.
        mac: Figures for whole MACs, which win over the other two.
    """

    source: str = BUILT_IN_SOURCE
    extends: bool = True
    multiply: Mapping[str, float] = field(default_factory=dict)
    add: Mapping[str, float] = field(default_factory=dict)
    mac: Mapping[str, float] = field(default_factory=dict)

    def microjoules(self, counts: Sequence[MacCount]) -> float:
        """Prices some MACs, and raises NoPriceError if a figure is missing."""
        return sum(map(self._picojoules, counts)) / _PICOJOULES_IN_A_MICROJOULE

    def mac_picojoules(self, datapath: Datapath) -> float:
        """Prices one MAC, and raises NoPriceError if a figure is missing."""
        if str(datapath) in self.mac:
            return self.mac[str(datapath)]
        if datapath.is_fused:
            raise self._no_price(f"a MAC in {datapath}", "mac", "SPEC")
        return self._multiply(datapath.multiplier) + datapath.additions * self._add(datapath.adder)

    def _picojoules(self, count: MacCount) -> float:
        total = count.macs * self.mac_picojoules(count.datapath)
        if str(count.datapath) in self.mac:  # which covers the blocks too
            return total
        if count.block_sums:
            total += count.block_sums * self._add(_FLOAT32)
        if count.block_scalings:
            total += count.block_scalings * self._multiply(_FLOAT32)
        return total

    def _multiply(self, name: str) -> float:
        figure = self.multiply.get(name, _built_in_multiply(name) if self.extends else None)
        if figure is None:
            raise self._no_price(f"a multiplication in {name}", "multiply", name)
        return figure

    def _add(self, name: str) -> float:
        figure = self.add.get(name, _built_in_add(name) if self.extends else None)
        if figure is None:
            raise self._no_price(f"an addition in {name}", "add", name)
        return figure

    def _no_price(self, operation: str, section: str, name: str) -> NoPriceError:
        figure = f"{section}: {{{name}: 0.5}}"
        remedy = f"add its picojoules to your table, as in {figure}"
        if self == BUILT_IN:
            remedy = (
                "give its picojoules in a file for --energy, or as in "
                f"--energy '{{extend: true, {figure}}}'"
            )
        return NoPriceError(f"the energy table has no figure for {operation}; {remedy}")


BUILT_IN = EnergyTable()


def _built_in_multiply(name: str) -> float | None:
    weight, _, input = name.rpartition("@")
    widths = [_INTEGER.fullmatch(factor) for factor in (weight or input, input)]
    if not (widths[0] and widths[1]):
        return _FLOAT_MULTIPLY.get(name)
    bits = math.sqrt(int(widths[0][1]) * int(widths[1][1]))
    return 0.002995 * bits**2 + 0.001042 * bits


def _built_in_add(name: str) -> float | None:
    integer = _INTEGER.fullmatch(name)
    return 0.003125 * int(integer[1]) if integer else _FLOAT_ADD.get(name)


def _format_name(text: str) -> str:
    integer = _INTEGER.fullmatch(text)  # which as a sum is wider than any format
    return f"int{integer[1]}" if integer else circuit_name(parse_format(text))


def _multiplier_name(text: str) -> str:
    if circuit := circuit_named(text):
        return circuit.name
    weight, input = split_sides(text)
    return factors_name(_format_name(weight or input), _format_name(input))


def _adder_name(text: str) -> str:
    return "exact" if text in ("exact", "quire") else _format_name(text)


def _mac_name(text: str) -> str:
    return str(Datapath.of(parse_spec(text)))


def _by_name(figures: Mapping[str, float], name_of: Callable[[str], str]) -> dict[str, float]:
    """Puts figures under the names that a `Datapath` has."""
    named: dict[str, float] = {}
    for text, figure in figures.items():
        name = name_of(text.strip().lower())
        if named.setdefault(name, figure) != figure:
            raise ValueError(f"{text!r} is a second figure for {name}; keep one")
    return named


def _naming(name_of: Callable[[str], str]) -> AfterValidator:
    """Checks each name, and leaves it as it was typed."""

    def checked(figures: dict[str, float]) -> dict[str, float]:
        _by_name(figures, name_of)
        return figures

    return AfterValidator(checked)


_Figures = dict[str, Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]]


class EnergyFigures(BaseModel):
    """The user's own figures, as the key `energy` holds them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: Annotated[str, Field(min_length=1, max_length=200)] = "the suite's own figures"
    extend: bool = False  # so that figures of two processes are never mixed unasked
    multiply: Annotated[_Figures, _naming(_multiplier_name)] = {}
    add: Annotated[_Figures, _naming(_adder_name)] = {}
    mac: Annotated[_Figures, _naming(_mac_name)] = {}

    @model_validator(mode="after")
    def _check_not_empty(self) -> "EnergyFigures":
        if not (self.multiply or self.add or self.mac):
            raise ValueError("it needs picojoules under multiply, add or mac")
        return self

    def table(self) -> EnergyTable:
        """Gives the table, which needs none of the suite's formats to be read."""
        return EnergyTable(
            source=f"{self.source}, and {BUILT_IN_SOURCE}" if self.extend else self.source,
            extends=self.extend,
            multiply=_by_name(self.multiply, _multiplier_name),
            add=_by_name(self.add, _adder_name),
            mac=_by_name(self.mac, _mac_name),
        )
