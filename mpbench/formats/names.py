"""The registry of formats' names, with the built-in ones."""

import re
from collections.abc import Callable

from mpbench.errors import InputError, nearest
from mpbench.formats.base import Format
from mpbench.formats.float_format import NAMED_FORMATS, FloatFormat, fixed_point
from mpbench.formats.matrix_units import GPUS
from mpbench.formats.registry import Registry
from mpbench.formats.scaled_format import (
    NAMED_SCALED,
    ScaledFormat,
    block_floating_point,
    signed_integers,
    unsigned_integers,
)
from mpbench.formats.tabled_families import (
    HIFLOAT8,
    NF4_ELEMENT,
    STANDARD_POSIT_EXPONENT_BITS,
    p3109,
    posit,
    supernormal,
)

EXP_BITS = range(2, 9)
MAN_BITS = range(1, 24)
FIXED_BITS = range(2, 26)
FIXED_FRACTION_BITS = range(65)
INTEGER_BITS = range(2, 17)
INTEGER_SUM_BITS = range(2, 33)

TABLED_BITS = range(3, 17)
POSIT_EXPONENT_BITS = range(5)

POSIT_NAME = r"posit([0-9]+)(?:es([0-9]+))?"
INTEGER_PAIR = re.compile(r"w([0-9]+)a([0-9]+)")  # short for the mixed operands intN@uintM

# Grid entries that are for a whole model, and so can be neither a format nor a rule's spec.
NATIVE_ENTRY = re.compile(r"native-(fp16|bf16)")
WHOLE_MODEL_ENTRY = re.compile(rf"wage.*|{NATIVE_ENTRY.pattern}")

_OTHER_NAMES = {
    "half": "fp16",
    "float16": "fp16",
    "fp8": "e4m3fn",
    "float8": "e4m3fn",
    "bfloat16": "bf16",
    "float32": "fp32",
    "fp4": "mxfp4",
}
_INTEGER_FAMILIES: dict[str, Callable[[int], ScaledFormat]] = {
    "int": signed_integers,
    "uint": unsigned_integers,
    "bfp": block_floating_point,
}


def named_format(name: str) -> Format:
    """Returns the format that a name stands for, with no options.

    Raises:
        InputError: There is none. The message says what the name is, or which one is nearest.
    """
    target = FORMATS.find(name)
    if target is None:
        raise InputError(_why_unknown(name))
    return target


def check_range(what: str, number: int, allowed: range) -> None:
    """Raises an InputError that gives the range, unless `number` is in it."""
    if number not in allowed:
        raise InputError(f"{what} is from {allowed[0]} to {allowed[-1]:,}, not {number}")


def _why_unknown(name: str) -> str:
    if re.fullmatch(r"e[0-9-]+m[0-9-]+|u?int[0-9]+-[0-9]+", name):
        return "a range names several formats, so only a grid can hold it"
    if re.fullmatch(r"[a-z]+[0-9]+-[a-z]*[0-9][a-z0-9]*", name):
        return "a range is like e5m2-10, int14-20 or a unit's bits13-15; list others one by one"
    if not name:
        return "a format's name is missing, such as 'e4m2' or 'fp16'"
    if "@" in name or INTEGER_PAIR.fullmatch(name):
        return f"{name} names the formats of both operands, so it can only begin a spec"
    if WHOLE_MODEL_ENTRY.fullmatch(name):
        return f"{name} is an entry of a grid, for a whole model, and no number format"
    if re.search(r"\+[a-z]", name):
        return (
            f"{name!r} has a step, which goes only in a grid, after a spec or a recipe's name; "
            "in Python, give it to mpbench.calibrate as steps="
        )
    if name.endswith("ptq"):
        return "ptq is a step, which follows a spec and a plus sign in a grid, as in w4a8+ptq"
    meant = f"int{name}" if name.isdecimal() else _OTHER_NAMES.get(name)
    if meant:
        return f"there is no format {name!r}; did you mean {meant!r}?"
    names = [*FORMATS.entries(), *GPUS, "int8", "uint8", "bfp8", "fixed8.4", "posit8", "posit16"]
    names += [f"e{exp}m{man}" for exp in EXP_BITS for man in MAN_BITS]
    hint = nearest(name, names, cutoff=0.6)
    if hint:
        return f"there is no format {name!r}{hint}"
    return (
        f"there is no format {name!r}; define your own with --formats, a suite's `formats`, or "
        "mpbench.register_format"
    )


def _floating_point(match: re.Match[str]) -> FloatFormat:
    exp, man = int(match[1]), int(match[2])
    if exp in EXP_BITS and man in MAN_BITS:
        return FloatFormat(exp, man)
    closest = f"e{_clamped(exp, EXP_BITS)}m{_clamped(man, MAN_BITS)}"
    raise InputError(
        f"eXmY has 2 to 8 exponent bits and 1 to 23 mantissa bits; did you mean {closest!r}?"
    )


def _clamped(number: int, allowed: range) -> int:
    return min(max(number, allowed[0]), allowed[-1])


def _fixed_point(match: re.Match[str]) -> FloatFormat:
    bits, fraction_bits = int(match[1]), int(match[2])
    check_range("fixedW.F's W", bits, FIXED_BITS)
    check_range("fixedW.F's F", fraction_bits, FIXED_FRACTION_BITS)
    return fixed_point(bits, fraction_bits)


def _integers(match: re.Match[str]) -> ScaledFormat:
    family, bits = match[1], int(match[2])
    check_range(f"{family}N's N", bits, INTEGER_BITS)
    return _INTEGER_FAMILIES[family](bits)


def _posit(match: re.Match[str]) -> Format:
    bits, exponent_bits = int(match[1]), int(match[2] or STANDARD_POSIT_EXPONENT_BITS)
    check_range("positN's N", bits, TABLED_BITS)
    check_range("positNesE's E", exponent_bits, POSIT_EXPONENT_BITS)
    return posit(bits, exponent_bits)


def _p3109(match: re.Match[str]) -> Format:
    bits, precision = int(match[1]), int(match[2])
    suffix = match[3] or "se"
    check_range("binaryKpP's K", bits, TABLED_BITS)
    check_range("binaryKpP's P", precision, range(1, bits + 1))
    return p3109(bits, precision, is_signed="s" in suffix, has_infinity="e" in suffix)


def _supernormal(match: re.Match[str]) -> Format:
    exp, man, binades = map(int, match.groups())
    check_range("superXmYbB's X", exp, EXP_BITS)
    check_range("superXmYbB's Y", man, range(TABLED_BITS[-1] - exp))
    check_range("superXmYbB's B", binades, range(1, 2 ** (exp - 1)))
    return supernormal(exp, man, binades)


def _built_in_formats() -> Registry[Format]:
    formats = Registry[Format]()
    named: dict[str, Format] = {**NAMED_FORMATS, **NAMED_SCALED}
    named |= {tabled.name: tabled for tabled in (HIFLOAT8, NF4_ELEMENT)}
    for name, target in named.items():
        formats.add(name, target)
    formats.add_family(r"e([0-9]+)m([0-9]+)", _floating_point)
    formats.add_family(r"fixed([0-9]+)\.([0-9]+)", _fixed_point)
    formats.add_family(r"(int|uint|bfp)(0|[1-9][0-9]*)", _integers)
    formats.add_family(POSIT_NAME, _posit)
    formats.add_family(r"binary([0-9]+)p([0-9]+)([su][ef])?", _p3109)
    formats.add_family(r"super([0-9]+)m([0-9]+)b([0-9]+)", _supernormal)
    return formats


FORMATS = _built_in_formats()
