import math
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from mpbench.formats import (
    FloatFormat,
    Rounding,
    Spec,
    Specials,
    Underflow,
    expand_grid,
    parse_spec,
)
from mpbench.formats.floats import NAMED_FORMATS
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
}
_GRAMMAR = """
Any eXmY is a format, with 2 to 8 exponent bits and 1 to 23 mantissa bits.
A spec is FORMAT, OPERANDS/SUM (exact products) or OPERANDS/PRODUCT/SUM.
Options follow a colon: sat nosub ftz rz ru rd ra ro sr srN chunkN kahan.
`mpbench formats SPEC` spells one out."""


def formats(
    spec: Annotated[
        str | None, typer.Argument(help="A spec or a grid, such as e4m3fn/fp16:sr.")
    ] = None,
) -> None:
    """Spell a spec out, and show each format's range, smallest step and special values."""
    console = Console()
    if spec is None:
        common = {name: parse_spec(name).operands for name in ("e5m2", "e4m3", "e4m2")}
        console.print(_ranges(NAMED_FORMATS | common))
        print(_GRAMMAR)
        return
    used: dict[str, FloatFormat] = {}
    for text in expand_grid(spec.split(",")):
        parsed = parse_spec(text)
        say(console, text, "bold")
        for role, meaning in _meanings(parsed).items():
            say(console, f"  {role:<9} {meaning}")
        used |= {str(part): part for part in parsed.formats}
    console.print()
    console.print(_ranges(used))


def _meanings(spec: Spec) -> dict[str, str]:
    if spec.is_baseline:
        return {"baseline": "the model as it is"}
    if spec.sum is None:
        pytorch = "PyTorch's float32 kernel, in its own order"
        return {"operands": _rounded(spec.operands), "products": pytorch, "sums": pytorch}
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


def _rounded(part: FloatFormat) -> str:
    how = _ROUNDINGS[part.rounding].format(part.random_bits) + _UNDERFLOWS[part.underflow]
    return f"{part.name}, rounded {how}{', saturating' if part.saturates else ''}"


def _ranges(named: dict[str, FloatFormat]) -> Table:
    headings = ["bits", "largest", "min normal", "min step", "epsilon", "specials", "overflow"]
    table = new_table(["format"], headings)
    for name, part in named.items():
        stops = part.saturates or part.rounding in (Rounding.ZERO, Rounding.ODD)
        overflow = "largest" if stops else "NaN" if math.isnan(part.overflow) else "inf"
        powers = [f"2^{math.log2(x):.0f}" for x in (part.min_normal, part.smallest, 2.0**-part.man)]
        cells = [name, part.bits, f"{part.largest:g}", *powers, _SPECIALS[part.specials], overflow]
        table.add_row(*map(plain, cells))
    return table
