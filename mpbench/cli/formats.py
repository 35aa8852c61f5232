"""`mpbench formats`: spells specs out, and shows the ranges of formats and multipliers' errors."""

import math
from dataclasses import replace
from typing import Annotated

import typer
from rich.console import Console

from mpbench.formats import (
    FLOAT32,
    Format,
    KernelFormat,
    ScaledFormat,
    Spec,
    Specials,
    TableFormat,
    expand_grid,
    parse_format,
    parse_spec,
    registered_from_outside,
)
from mpbench.formats.entry_points import FORMAT_GROUP, MULTIPLIER_GROUP, installed
from mpbench.formats.float_format import NAMED_FORMATS, Requant, fixed_point
from mpbench.formats.matrix_units import GPUS, find_instruction
from mpbench.formats.names import FORMATS, named_format
from mpbench.formats.product_tables import Circuit, Reading
from mpbench.formats.registration import circuit_named
from mpbench.formats.scaled_format import NAMED_SCALED
from mpbench.report.precision_plot import print_precision_plot
from mpbench.report.terminal import Grid, Legend, print_grid, print_legend, say_wrapped
from mpbench.suite.config import load_definitions
from mpbench.suite.keys import Definitions

_EXAMPLES = ("e5m2", "e4m3", "e4m2", "binary8p4", "fixed8.4", "posit8", "hif8")
_SUITE_SUFFIXES = (".yaml", ".yml")
_RANGE_MEANINGS = {
    "format": "eXmY has X exponent bits and Y fraction bits, so fp16 is e5m10.",
    "bits": "The width of one value, without any scale.",
    "largest": "The largest finite value.",
    "normal": "The smallest value that has full precision.",
    "step": "The smallest value above zero.",
    "epsilon": "The gap between 1 and the next value.",
    "specials": "The special values that it has codes for.",
    "overflow": "What a value past the largest becomes.",
}
_ERROR_MEANINGS = {
    "operands": "The integers that it multiplies.",
    "mean error": "The mean size of a product's error, over all pairs of codes.",
    "worst error": "The largest such error.",
    "bias": "The mean error with its sign.",
    "wrong %": "Percent of products that are not exact.",
    "power": "The multiplier's power, if its definition gives one.",
}
_SPECIALS = {
    Specials.IEEE: "inf NaN -0",
    Specials.NAN_ONLY: "NaN -0",
    Specials.UNSIGNED_ZERO: "NaN",
    Specials.NONE: "-0",
    Specials.P3109: "inf NaN",
    Specials.TWOS_COMPLEMENT: "",
}
_GRAMMAR = (
    "Also: eXmY (X from 2 to 8, Y from 1 to 23), fixedW.F, positN, positNesE, binaryKpP with se, "
    "sf, ue or uf, and superXmYbB.",
    f"With scales: intN, uintN, bfpN, FORMAT:scaled, {', '.join(NAMED_SCALED)}.",
    "A spec is FORMAT, OPERANDS/SUM (exact products) or OPERANDS/PRODUCT/SUM.",
    "The operands may be WEIGHTS@INPUTS. wNaM, as in w4a8, is intN@uintM.",
    "A product of integers may be an approximate multiplier: truncN, drumK, mitchell.",
    f"A sum may be intN, exact, quire, unit:termsN:bitsF, or a GPU: {', '.join(GPUS)}.",
    "Options follow a colon: sat nosub ftz rz ru rd ra ro sr srN chunkN treeN kahan biasN finite "
    "blockN ceil wrap requant requant1 pertensor promoteN out-fp16 swapped.",
    "Your own: --formats mine=-1,0,1 and --multipliers cheap=FILE, or a suite's keys.",
    "`mpbench formats SPEC` spells one out, and plots its formats' precision.",
)


def formats(
    spec: Annotated[
        str | None,
        typer.Argument(
            help="Specs or multipliers, as in e4m3fn/fp16:sr,posit8; or a suite's file."
        ),
    ] = None,
    *,
    suite: Annotated[
        str | None, typer.Option(metavar="FILE", help="A suite whose own names SPEC may hold.")
    ] = None,
    own_formats: Annotated[
        list[str] | None, typer.Option("--formats", metavar="NAME=VALUES", help="As for `run`.")
    ] = None,
    multipliers: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="As for `run`.")
    ] = None,
    plugins: Annotated[list[str] | None, typer.Option(metavar="A,B", help="As for `run`.")] = None,
) -> None:
    """Spell a spec out, and show each format's range and precision, or a multiplier's errors."""
    console = Console()
    if suite is None and spec is not None and spec.lower().endswith(_SUITE_SUFFIXES):
        suite, spec = spec, None
    flags = {"formats": own_formats, "multipliers": multipliers, "plugins": plugins}
    definitions = load_definitions(suite, flags)
    items = [*definitions.formats, *definitions.multipliers] if spec is None else spec.split(",")
    if items:
        _print_items(console, [item.strip().lower() for item in items], definitions)
    else:
        _print_overview(console, definitions)


def _print_overview(console: Console, definitions: Definitions) -> None:
    _print_ranges(console, _listed_formats())
    circuits = filter(None, map(circuit_named, registered_from_outside()))
    _print_errors(
        console, [pair for circuit in circuits for pair in _readings(circuit)], definitions
    )
    console.print()
    for line in _GRAMMAR:
        say_wrapped(console, line)
    if offered := installed(FORMAT_GROUP, MULTIPLIER_GROUP):
        say_wrapped(console, f"From installed packages: {', '.join(sorted(offered))}.")


def _print_items(console: Console, items: list[str], definitions: Definitions) -> None:
    """Describes specs, and multipliers that are named alone."""
    circuits = {item: circuit_named(item) for item in items}
    readings = [pair for circuit in filter(None, circuits.values()) for pair in _readings(circuit)]
    ranges: dict[str, list[str]] = {}
    plotted: dict[str, KernelFormat] = {}
    for text in expand_grid(item for item in items if circuits[item] is None):
        parsed = parse_spec(text)
        say_wrapped(console, text, "bold")
        for role, meaning in (_meanings(parsed) | _instruction_lines(text, parsed)).items():
            say_wrapped(console, meaning, label=f"  {role:<9} ")
        warning = _overflow_warning(parsed)
        if warning:
            say_wrapped(console, warning, "yellow", label="  ")
        ranges |= _formats_in(parsed)
        plotted |= _formats_to_plot(parsed)
        if table := parsed.table:
            reading = table.reading_for(parsed.operands, parsed.weight_format)
            readings.append((table.circuit, reading.swapped if table.swapped else reading))
    if ranges:
        console.print()
        _print_ranges(console, ranges)
    _print_errors(console, list(dict.fromkeys(readings)), definitions)
    if plotted:
        console.print()
        print_precision_plot(console, plotted)


def _readings(circuit: Circuit) -> list[tuple[Circuit, Reading]]:
    """Pairs a circuit with the signs that suit it. A built-in one is shown signed and unsigned."""
    if circuit.reading is not None:
        return [(circuit, circuit.reading)]
    return [(circuit, Reading(is_signed, is_signed)) for is_signed in (True, False)]


def _print_errors(
    console: Console, readings: list[tuple[Circuit, Reading]], definitions: Definitions
) -> None:
    if not readings:
        return
    rows = []
    for circuit, reading in readings:
        errors = circuit.errors(reading)
        power = definitions.power_of(circuit)
        figures = [f"{errors.mean:.2f}", str(errors.worst), f"{errors.bias:.2f}"]
        figures += [f"{100 * errors.share_wrong:.2f}", "" if power is None else f"{power:g}"]
        rows.append([circuit.name, reading.operands_text(circuit.shape), *figures])
    console.print()
    print_grid(console, Grid(["multiplier", *_ERROR_MEANINGS], rows, labels=2))
    console.print()
    print_legend(console, Legend.of(_ERROR_MEANINGS))


def _listed_formats() -> dict[str, list[str]]:
    """Returns the table's cells for each common or registered format, by name."""
    names = [name for name, target in NAMED_FORMATS.items() if target.specials != Specials.P3109]
    ranges = {name: _range_cells(parse_format(name)) for name in (*names, *_EXAMPLES)}
    for name in registered_from_outside():
        if name in FORMATS:
            target = named_format(name)
            ranges[f"{name}*" if target.is_scaled else name] = _range_cells(target)
    return ranges


def _label(side: Format) -> str:
    """Names an operand's format. A * marks a scaled one."""
    return f"{side.name}*" if side.is_scaled else str(side)


def _formats_in(spec: Spec) -> dict[str, list[str]]:
    """Returns the table's cells for each format in a spec, by name."""
    ranges = {_label(side): _range_cells(side) for side in spec.sides.values()}
    for stage in spec.stages:
        ranges[str(stage)] = _range_cells(_as_named(stage))
    # A matrix unit's result overflows to infinity, although it is rounded toward zero.
    if spec.accumulator.unit:
        ranges[str(spec.sum)][-1] = "inf"  # the overflow column
    return ranges


def _formats_to_plot(spec: Spec) -> dict[str, KernelFormat]:
    """Returns a spec's formats by name, without float32 and integer sums, which dwarf the rest."""
    sides = [side for side in spec.sides.values() if not side.is_opaque]
    plotted = {_label(side) if side.is_scaled else side.name: side.element for side in sides}
    for stage in spec.stages:
        if not stage.counts_codes and stage.values != FLOAT32:
            plotted.setdefault(stage.name, stage)
    return plotted


def _meanings(spec: Spec) -> dict[str, str]:
    if spec.is_float32:
        return {"baseline": "the model as it is"}
    operands = {"operands": spec.operands.describe()}
    if spec.is_mixed:
        operands = {f"{role}s": side.describe() for role, side in spec.sides.items()}
    meanings = operands | {
        "products": spec.accumulator.describe_products(spec.multiplier),
        "sums": spec.accumulator.describe(),
    }
    if spec.requant:
        times = "twice" if spec.requant is Requant.TWICE else "once"
        meanings["outputs"] = (
            f"{spec.operands.name}, by an int32 bias, multiplier and shift; rounded {times}"
        )
    return meanings


def _instruction_lines(text: str, spec: Spec) -> dict[str, str]:
    """Returns the lines that say which instruction a spec models, if its text names a GPU."""
    gpu = text.split("/")[-1].split(":")[0]
    unit = spec.accumulator.unit
    if unit is None or gpu not in GPUS:
        return {}
    instruction = find_instruction(gpu, spec.operands, unit.out, spec.weights)
    output = "fp16" if instruction.unit.out else "float32"
    models = f"the {gpu}'s {instruction.name} with {output} output"
    if instruction.unit != unit:
        models += ", amended: these are not the GPU's bits"
    return {"models": models, "same as": str(spec)}


def _overflow_warning(spec: Spec) -> str | None:
    """Returns a warning if a product of scaled elements can overflow the product or sum format."""
    if not (spec.is_scaled and spec.stages):
        return None
    # A side with no scale is not stretched to fill its range, so counts as values of about 1.
    product = math.prod(side.element.largest for side in spec.sides.values() if side.is_scaled)
    inputs, weights = spec.operands.element, spec.weight_format.element
    if spec.table:
        differences = spec.table.differences(
            spec.table.reading_for(spec.operands, spec.weight_format)
        )
        codes = tuple(round(side.largest / side.smallest) for side in (inputs, weights))
        product += float(differences[codes]) * inputs.smallest * weights.smallest
    stages = spec.for_factors(inputs, weights).stages
    narrowest, resolved = min(
        zip(spec.stages, stages, strict=True), key=lambda pair: pair[1].largest
    )
    if product <= resolved.largest:
        return None
    if narrowest.counts_codes:
        product /= resolved.smallest
    if spec.accumulator.is_exact and narrowest is spec.sum:  # whose products may still cancel
        return f"At full scale a product reaches {product:g}: past the result's {narrowest}."
    return f"At full scale a product reaches {product:g}: past {narrowest}."


def _as_named(stage: KernelFormat) -> KernelFormat:
    """Returns a product or sum format with the values its name suggests: whole numbers for intN."""
    if stage.counts_codes:
        return replace(fixed_point(stage.bits, fraction_bits=0), wraps=stage.wraps)
    return stage


def _print_ranges(console: Console, ranges: dict[str, list[str]]) -> None:
    rows = [[name, *cells] for name, cells in ranges.items()]
    print_grid(console, Grid(list(_RANGE_MEANINGS), rows, labels=1))
    meanings = dict(_RANGE_MEANINGS)
    if any(name.endswith("*") for name in ranges):
        meanings["*"] = "Marks a scaled format, whose figures are those before the scale."
    console.print()
    print_legend(console, Legend.of(meanings))


def _range_cells(target: Format) -> list[str]:
    """Returns a format's cells in the table, for the headings after its name."""
    if target.is_opaque:
        return [str(target.bits), *[""] * (len(_RANGE_MEANINGS) - 2)]
    element = target.element
    if isinstance(element, TableFormat):
        has = {"inf": element.table.has_infinity, "NaN": element.table.has_nan}
        specials = " ".join(name for name in has if has[name])
        sizes = [f"{element.largest:g}", "", _size_text(element.smallest), ""]
        return [str(target.bits), *sizes, specials, _overflow(element)]
    step = _size_text(element.smallest)
    if element.exp == 1:  # whose step never changes
        sizes = [f"{element.largest:.10g}", "", step, ""]
    else:
        normal, epsilon = _size_text(element.min_normal), f"2^{-element.man}"
        sizes = [f"{element.largest:g}", normal, step, epsilon]
    is_integer = isinstance(target, ScaledFormat) and target.is_integer
    specials = "" if is_integer else _SPECIALS[element.specials]
    return [str(target.bits), *sizes, specials, _overflow(element)]


def _size_text(size: float) -> str:
    """Writes a power of two as one, and any other size to three digits."""
    exponent = math.log2(size)
    return f"2^{exponent:.0f}" if exponent.is_integer() else f"{size:.3g}"


def _overflow(element: KernelFormat) -> str:
    if element.wraps:
        return "wraps"
    if element.hides_overflow:
        return "largest"
    return "NaN" if math.isnan(element.overflow) else "inf"
