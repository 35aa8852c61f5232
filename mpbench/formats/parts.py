"""Reads each part of a spec as a format, a multiplier or an accumulator.

The registries of multipliers' and accumulators' names are here. Each name has a reader, since what
it stands for may depend on its options and on the operands. Any other name is a format's.

A stage is the format of a spec's products, or of its sums.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch

from mpbench.errors import InputError, nearest
from mpbench.formats import circuits
from mpbench.formats.accumulators import (
    Accumulator,
    ChunkedSum,
    ExactSum,
    KahanSum,
    SequentialSum,
    TreeSum,
)
from mpbench.formats.base import ChannelRanges, Format, Scale
from mpbench.formats.float_format import FLOAT32, FloatFormat, IntegerStage, RoundingMode, Specials
from mpbench.formats.matrix_units import GPUS
from mpbench.formats.multipliers import Multiplier, RoundedMultiplier
from mpbench.formats.names import FORMATS, INTEGER_SUM_BITS, POSIT_NAME, check_range, named_format
from mpbench.formats.options import Part
from mpbench.formats.product_tables import Circuit, TableMultiplier
from mpbench.formats.registry import Registry
from mpbench.formats.scaled_format import ScaledFormat, with_scale
from mpbench.formats.table_format import KernelFormat, TableFormat
from mpbench.formats.unit_parts import read_gpu, read_unit

MultiplierReader = Callable[[Part, Format], Multiplier]
AccumulatorReader = Callable[[Part, Format], Accumulator]

_HIGHEST_SCALED_EXPONENT = 63
_INTEGER_NAME = r"int[0-9]+"


def read_operands(part: Part) -> Format:
    """Reads the first part of a spec."""
    target = with_options(_format_named_by(part), part)
    element = target.kernel_format
    is_codebook_in_blocks = isinstance(element, TableFormat) and part.has("block")
    if element is None or not (part.take("scaled") or is_codebook_in_blocks):
        return target
    if element.largest <= 0:
        raise InputError(f"a scale needs a positive largest value, which {element.name} lacks")
    if element.max_exponent > _HIGHEST_SCALED_EXPONENT:
        raise InputError(
            f"a float32 scale would underflow in {element.name}'s range; leave :scaled out"
        )
    return _with_scale_options(with_scale(element), part)


def read_multiplier(part: Part, operands: Format) -> Multiplier:
    """Reads the middle part of a spec with three parts."""
    reader = MULTIPLIERS.find(part.name)
    if reader is not None:
        return reader(part, operands)
    if part.name and part.name not in FORMATS:
        hint = nearest(part.name, [*MULTIPLIERS.entries(), *FORMATS.entries()], cutoff=0.6)
        hint = hint or "; define your own with --multipliers or mpbench.register_multiplier"
        raise InputError(f"there is no multiplier {part.name!r}{hint}")
    return RoundedMultiplier(_read_stage(part))


def read_accumulator(part: Part, operands: Format, weights: Format | None = None) -> Accumulator:
    """Reads the last part of a spec with two or three parts. `weights` is for a mixed spec."""
    reader = ACCUMULATORS.find(part.name)
    if reader is read_gpu:  # whose instruction depends on both formats
        return read_gpu(part, operands, weights)
    if reader is not None:
        return reader(part, operands)
    return read_order(part, _read_stage(part))


def read_order(part: Part, stage: KernelFormat) -> Accumulator:
    """Returns the accumulator that adds in `stage`, in the order that the part's options give."""
    if part.take("kahan"):
        return KahanSum(stage)
    if fields := part.take("tree"):
        return TreeSum(stage, **fields)
    fields = part.take("chunk")
    return ChunkedSum(stage, **fields) if fields else SequentialSum(stage)


def as_stage(target: Format) -> KernelFormat:
    """Returns a format as that of a product or a sum, or raises an InputError that says why not."""
    if target.kernel_format is not None:
        return target.kernel_format
    cause = "has a scale" if target.is_scaled else "is rounded by its own code, outside the kernels"
    raise InputError(f"{target.name} {cause}, so it can only be the operands' format")


def names_matrix_unit(name: str) -> bool:
    """Whether a name is that of a matrix unit, which makes its own products."""
    return ACCUMULATORS.find(name) in (read_gpu, read_unit)


def misplaced_sum(name: str) -> InputError:
    """Returns the error for a matrix unit's name that does not follow the operands."""
    return InputError(f"{name} is a sum that follows the operands, as in 'fp16/a100'")


@singledispatch
def with_options(target: Format, part: Part) -> Format:
    """Returns a format as the part's options amend it. Each class takes those that suit it."""
    return target


@with_options.register
def _float_with_options(target: FloatFormat, part: Part) -> Format:
    if target.is_fixed and part.take("symmetric"):
        target = replace(target, specials=Specials.NONE)
    fields = part.take("rounding", "random_bits", "saturate")
    if not target.has_integer_codes:
        fields |= part.take("underflow", "own_bias")
    if target.specials is Specials.IEEE:
        fields |= part.take("specials")
    return _checked_for_kernels(replace(target, **fields))


@with_options.register
def _table_with_options(target: TableFormat, part: Part) -> Format:
    return replace(target, **part.take("rounding", "random_bits", "saturate"))


@with_options.register
def _scaled_with_options(target: ScaledFormat, part: Part) -> Format:
    if target.scale is Scale.ROW:
        return replace(target, **part.take("least_table"))
    part.take("saturate")  # accepted and ignored, as a scaled format always saturates
    element = _checked_for_kernels(replace(target.element, **part.take("rounding", "random_bits")))
    return _with_scale_options(replace(target, element=element), part)


def _with_scale_options(target: ScaledFormat, part: Part) -> ScaledFormat:
    """Applies the options that say which elements share a scale, and what fixes it."""
    if target.scale is Scale.POWER_OF_TWO:
        return replace(target, **part.take("block", "round_up"))
    if target.has_float_scales:
        target = replace(target, **part.take("block"))
    fields = part.take("calibrated", "per_tensor")
    if fields and not target.can_calibrate:
        raise InputError("each block finds its own scale, so blockN takes no range or pertensor")
    if "per_tensor" in fields and isinstance(fields.get("calibrated"), ChannelRanges):
        raise InputError("pertensor takes one range, and not one for each channel")
    return replace(target, **fields)


def _checked_for_kernels(target: KernelFormat) -> KernelFormat:
    """Returns the format as it is, or raises an InputError if no kernel can round to it."""
    if isinstance(target, TableFormat):
        return target
    if target.max_exponent > FLOAT32.max_exponent or target.step_exponent < FLOAT32.step_exponent:
        raise InputError(f"with a bias of {target.bias}, its values do not all fit float32")
    if target.man == 0 and target.rounding is RoundingMode.ODD:
        raise InputError("rounding to odd takes a format with a fraction bit")
    return target


def _format_named_by(part: Part) -> Format:
    if names_matrix_unit(part.name):
        raise misplaced_sum(part.name)
    if part.name in ("exact", "quire"):
        raise InputError(f"{part.name} is a sum, which comes last, as in 'posit8/{part.name}'")
    if part.name not in FORMATS and part.name in MULTIPLIERS:
        raise InputError(f"{part.name} is a multiplier, as in 'int8/{part.name}/int32'")
    return named_format(part.name)


def _read_stage(part: Part) -> KernelFormat:
    return as_stage(with_options(_format_named_by(part), part))


def _read_integer_stage(part: Part, operands: Format) -> IntegerStage:
    if not (operands.is_scaled and operands.element.has_integer_codes):
        raise InputError(
            f"{part.name} adds the integer codes of a scaled format, such as intN, uintN, bfpN "
            f"or mxint8; {operands} takes a float sum, such as e8m23"
        )
    bits = int(part.name.removeprefix("int"))
    check_range("an integer sum's width", bits, INTEGER_SUM_BITS)
    part.take("saturate")  # accepted and ignored, as intN saturates unless it wraps
    return IntegerStage.of(bits, operands, **part.take("wraps"))


def _read_integer_multiplier(part: Part, operands: Format) -> Multiplier:
    return RoundedMultiplier(_read_integer_stage(part, operands))


def _read_integer_accumulator(part: Part, operands: Format) -> Accumulator:
    stage = replace(_read_integer_stage(part, operands), **part.take("requant"))
    return read_order(part, stage)


def table_reader(circuit: Circuit) -> MultiplierReader:
    """Returns the reader of a circuit's name. The spec checks the operands, once it has both."""
    return lambda part, operands: TableMultiplier(circuit, **part.take("swapped"))


def _truncated_reader(match: re.Match[str]) -> MultiplierReader:
    check_range("truncN's N", int(match[1]), circuits.TRUNCATED_COLUMNS)
    return table_reader(circuits.truncated(int(match[1])))


def _drum_reader(match: re.Match[str]) -> MultiplierReader:
    check_range("drumK's K", int(match[1]), circuits.DRUM_BITS)
    return table_reader(circuits.drum(int(match[1])))


def _read_exact(part: Part, operands: Format) -> Accumulator:
    """Reads `exact`, whose other options say how its result is rounded."""
    out = part.take("out").get("out", FLOAT32)
    return ExactSum(as_stage(with_options(out, part)))


def _read_quire(part: Part, operands: Format) -> Accumulator:
    if not (isinstance(operands, TableFormat) and re.fullmatch(POSIT_NAME, operands.name)):
        raise InputError(f"quire follows a posit with no scale; for {operands.name}, write exact")
    return ExactSum(as_stage(with_options(operands.values, part)))


def _built_in_multipliers() -> Registry[MultiplierReader]:
    multipliers = Registry[MultiplierReader]()
    multipliers.add_family(_INTEGER_NAME, lambda match: _read_integer_multiplier)
    multipliers.add_family(r"trunc([0-9]+)", _truncated_reader)
    multipliers.add_family(r"drum([0-9]+)", _drum_reader)
    multipliers.add("mitchell", table_reader(circuits.MITCHELL))
    return multipliers


def _built_in_accumulators() -> Registry[AccumulatorReader]:
    accumulators = Registry[AccumulatorReader]()
    accumulators.add_family(_INTEGER_NAME, lambda match: _read_integer_accumulator)
    accumulators.add("exact", _read_exact)
    accumulators.add("quire", _read_quire)
    accumulators.add("unit", read_unit)
    for gpu in GPUS:
        accumulators.add(gpu, read_gpu)
    return accumulators


MULTIPLIERS = _built_in_multipliers()
ACCUMULATORS = _built_in_accumulators()
