import math
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from mpbench.formats import (
    FloatFormat,
    Format,
    Rounding,
    ScaledFormat,
    Spec,
    Specials,
    Underflow,
    expand_grid,
    parse_spec,
)
from mpbench.formats.floats import NAMED_FORMATS
from mpbench.formats.scaled import NAMED_SCALED
from mpbench.formats.units import GPUS
from mpbench.report.terminal import new_table, plain, say

_ROUNDINGS = {
    Rounding.EVEN: "to nearest, ties to even",
    Rounding.AWAY: "to nearest, ties away from zero",
    Rounding.ZERO: "toward zero",
    Rounding.UP: "up",
    Rounding.DOWN: "down",
    Rounding.ODD: "to odd",
    Rounding.STOCHASTIC: "stochastically with {} random bits",
}
_UNDERFLOWS = {
    Underflow.GRADUAL: "",
    Underflow.NO_SUBNORMALS: ", no subnormals",
    Underflow.FLUSH: ", subnormal results flushed to zero",
}
_SPECIALS = {
    Specials.IEEE: "inf NaN -0",
    Specials.NAN_ONLY: "NaN -0",
    Specials.UNSIGNED_ZERO: "NaN",
    Specials.NONE: "-0",
    Specials.P3109: "inf NaN",
    Specials.TWOS_COMPLEMENT: "",
}
_GRAMMAR = f"""
Also: eXmY (X from 2 to 8, Y from 1 to 23), fixedW.F and binary8pN.
With scales: intN, uintN, bfpN, FORMAT:scaled, {", ".join(NAMED_SCALED)}.
A spec is FORMAT, OPERANDS/SUM (exact products) or OPERANDS/PRODUCT/SUM.
A sum may be intN, unit:termsN:bitsF, or a GPU: {", ".join(GPUS)}.
Options follow a colon: sat nosub ftz rz ru rd ra ro sr srN chunkN kahan biasN
blockN ceil wrap promoteN. `mpbench formats SPEC` spells one out."""


def formats(
    spec: Annotated[
        str | None, typer.Argument(help="A spec or a grid, such as e4m3fn/fp16:sr.")
    ] = None,
) -> None:
    """Spell a spec out, and show each format's range, smallest step and special values."""
    console = Console()
    if spec is None:
        common = {
            name: parse_spec(name).operands.element
            for name in ("e5m2", "e4m3", "e4m2", "binary8p4", "fixed8.4")
        }
        named = {name: one for name, one in NAMED_FORMATS.items() if not name.startswith("binary")}
        console.print(_ranges(named | common))
        console.print(plain(_GRAMMAR))
        return
    used: dict[str, FloatFormat] = {}
    for text in expand_grid(spec.split(",")):
        parsed = parse_spec(text)
        say(console, text, "bold")
        for role, meaning in _meanings(parsed).items():
            say(console, f"  {role:<9} {meaning}")
        used |= {_element_name(parsed.operands): parsed.operands.element}
        used |= {str(part): part for part in parsed.formats[1:]}
    console.print()
    console.print(_ranges(used))


def _meanings(spec: Spec) -> dict[str, str]:
    if spec.is_baseline:
        return {"baseline": "the model as it is"}
    if spec.sum is None:
        pytorch = "PyTorch's float32 kernel, in its own order"
        return {"operands": _rounded(spec.operands), "products": pytorch, "sums": pytorch}
    if unit := spec.unit:
        how = "rounded to nearest" if unit.nearest else "cut toward zero"
        runs = f"runs of {unit.terms} terms, {how} {unit.bits} bits below the largest exponent"
        promoted = f"; added in float32 every {spec.chunk} terms" * bool(spec.chunk)
        sums = f"a matrix unit: {runs}, giving {unit.result.name}{promoted}"
        return {"operands": _rounded(spec.operands), "products": "exact", "sums": sums}
    order = (
        "Kahan-compensated"
        if spec.kahan
        else f"in runs of {spec.chunk}"
        if spec.chunk
        else "in order"
    )
    return {
        "operands": _rounded(spec.operands),
        "products": _rounded(spec.product) if spec.product else "exact (fused with the sum)",
        "sums": f"{_rounded(spec.sum)}; {order}",
    }


def _element_name(target: Format) -> str:
    return f"{target.name} element" if isinstance(target, ScaledFormat) else str(target)


def _rounded(target: Format) -> str:
    part = target.element
    how = _ROUNDINGS[part.rounding].format(part.random_bits) + _UNDERFLOWS[part.underflow]
    how += ", wrapping" if part.wraps else ", saturating" if part.saturates else ""
    if isinstance(target, ScaledFormat):
        blocks = f" for each {target.block} elements" * bool(target.block)
        how += f"; {target.bits} bits, with {target.scale.value}{blocks}"
    return f"{target.name}, rounded {how}"


def _ranges(named: dict[str, FloatFormat]) -> Table:
    headings = ["bits", "largest", "min normal", "min step", "epsilon", "specials", "overflow"]
    table = new_table(["format"], headings)
    for name, part in named.items():
        stops = part.saturates or part.rounding in (Rounding.ZERO, Rounding.ODD)
        overflow = "largest" if stops else "NaN" if math.isnan(part.overflow) else "inf"
        powers = [f"2^{math.log2(x):.0f}" for x in (part.min_normal, part.smallest, 2.0**-part.man)]
        overflow = "wraps" if part.wraps else overflow
        span = (
            f"{part.lowest:.10g} to {part.largest:.10g}" if part.is_fixed else f"{part.largest:g}"
        )
        powers = ["", powers[1], ""] if part.exp == 1 else powers  # whose step never changes
        bits = "" if name.endswith("element") else part.bits
        cells = [name, bits, span, *powers, _SPECIALS[part.specials], overflow]
        table.add_row(*map(plain, cells))
    return table
