"""Reads specs and grids from text."""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from mpbench.errors import InputError, nearest
from mpbench.formats.floats import MAX_RANDOM_BITS, NAMED_FORMATS, FloatFormat, Rounding, Underflow
from mpbench.formats.spec import Spec

MAX_SPEC_LENGTH = 200
MAX_GRID_SIZE = 1000
MAX_CHUNK = 2**31

_EXP_BITS = range(2, 9)
_MAN_BITS = range(1, 24)
_WIDTHS = re.compile(r"e([0-9]+)m([0-9]+)")
_RANGES = re.compile(r"\be([0-9]+)(?:-([0-9]+))?m([0-9]+)(?:-([0-9]+))?\b")
_COUNTED = re.compile(r"(sr|chunk)([0-9]+)")

# Each option sets one thing, and nothing may be set twice.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "sat": ("saturation", {"saturate": True}),
    "nosub": ("underflow", {"underflow": Underflow.NO_SUBNORMALS}),
    "ftz": ("underflow", {"underflow": Underflow.FLUSH}),
    "kahan": ("way of summing", {"kahan": True}),
    **{m.value: ("rounding", {"rounding": m}) for m in Rounding if m is not Rounding.EVEN},
}


def parse_spec(text: str) -> Spec:
    """Reads `operands[/[product/]sum]`, where each part is `name{:option}`."""
    return _parse_spec(_normalised(text))


def parse_format(text: str) -> FloatFormat:
    """Reads a lone format with its options."""
    spec = parse_spec(text)
    if "/" in text:
        lone = str(spec.operands)
        raise InputError(f"{text!r} has several formats, and rounding takes one, such as {lone!r}")
    return spec.operands


def expand_grid(entries: Iterable[str]) -> list[str]:
    """The grid's specs in lower case, with ranges such as `e5m2-10` written out and no repeats."""
    specs: dict[str, None] = {}
    for entry in entries:
        text = _normalised(entry)
        choices = [_expand_part(part, text) for part in text.split("/")]
        if len(specs) + math.prod(map(len, choices)) > MAX_GRID_SIZE:
            raise InputError(f"the grid has more than {MAX_GRID_SIZE} specs")
        for parts in itertools.product(*choices):
            spec = "/".join(parts)
            parse_spec(spec)
            specs[spec] = None
    return list(specs)


def _normalised(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"a spec is text such as 'e4m2', not {type(text).__name__}")
    if len(text) > MAX_SPEC_LENGTH:
        raise InputError(f"a spec has at most {MAX_SPEC_LENGTH} characters: {text[:40]!r}...")
    return text.strip().lower()


def _expand_part(part: str, spec: str) -> list[str]:
    match = _RANGES.match(part)
    if not match or "-" not in match[0]:
        return [part]
    exp_low, exp_high = int(match[1]), int(match[2] or match[1])
    man_low, man_high = int(match[3]), int(match[4] or match[3])
    if exp_low > exp_high or man_low > man_high:
        raise InputError(f"bad spec {spec!r}: a range runs from low to high, as in 'e5m2-10'")
    try:
        _named(f"e{exp_low}m{man_low}")
        _named(f"e{exp_high}m{man_high}")
    except InputError as error:
        raise InputError(f"bad spec {spec!r}: {error}") from None
    widths = itertools.product(range(exp_low, exp_high + 1), range(man_low, man_high + 1))
    return [f"e{exp}m{man}{part[match.end() :]}" for exp, man in widths]


@lru_cache(maxsize=4096)
def _parse_spec(text: str) -> Spec:
    try:
        return _assemble(text.split("/"))
    except InputError as error:
        raise InputError(f"bad spec {text!r}: {error}") from None


def _assemble(parts: list[str]) -> Spec:
    if len(parts) > 3:
        raise InputError("it has at most three parts, operands/product/sum")
    formats, orders = zip(*map(_parse_part, parts), strict=True)
    if any(orders[:-1]):
        raise InputError("chunkN and kahan belong on the sum, which is the last part")
    if parts[-1] == "fp32" and len(parts) < 3:
        return Spec(formats[0])
    product = None if len(parts) == 2 else formats[len(parts) // 2]
    return Spec(formats[0], product, formats[-1], **orders[-1])


def _parse_part(part: str) -> tuple[FloatFormat, dict[str, Any]]:
    """A format, and the fields of Spec that say how to sum in it."""
    name, *options = part.split(":")
    base = _named(name)
    seen: dict[str, str] = {}
    fields: dict[str, Any] = {}
    for option in options:
        kind, settings = _option(option)
        if kind in seen:
            raise InputError(f"{seen[kind]!r} and {option!r} both set the {kind}; keep one")
        seen[kind] = option
        fields |= settings
    order: dict[str, Any] = {key: fields.pop(key) for key in ("chunk", "kahan") if key in fields}
    return replace(base, **fields), order


def _named(name: str) -> FloatFormat:
    if name in NAMED_FORMATS:
        return NAMED_FORMATS[name]
    if match := _WIDTHS.fullmatch(name):
        exp, man = int(match[1]), int(match[2])
        if exp in _EXP_BITS and man in _MAN_BITS:
            return FloatFormat(exp, man)
        exp = min(max(exp, _EXP_BITS[0]), _EXP_BITS[-1])
        man = min(max(man, _MAN_BITS[0]), _MAN_BITS[-1])
        raise InputError(
            f"eXmY has 2 to 8 exponent bits and 1 to 23 mantissa bits; did you mean 'e{exp}m{man}'?"
        )
    if _RANGES.fullmatch(name):
        raise InputError("a range names several formats, so only a grid can hold it")
    if not name:
        raise InputError("a format's name is missing, such as 'e4m2' or 'fp16'")
    names = [*NAMED_FORMATS, *(f"e{exp}m{man}" for exp in _EXP_BITS for man in _MAN_BITS)]
    raise InputError(f"there is no format {name!r}{nearest(name, names)}")


def _option(option: str) -> tuple[str, dict[str, Any]]:
    if option in _OPTIONS:
        return _OPTIONS[option]
    match = _COUNTED.fullmatch(option)
    if not match:
        raise InputError(f"there is no option {option!r}{nearest(option, [*_OPTIONS, 'chunk64'])}")
    count = int(match[2])
    if match[1] == "sr":
        if not 1 <= count <= MAX_RANDOM_BITS:
            raise InputError(f"srN takes 1 to {MAX_RANDOM_BITS} random bits; 'sr' has them all")
        return "rounding", {"rounding": Rounding.STOCHASTIC, "random_bits": count}
    if not 1 <= count <= MAX_CHUNK:
        raise InputError(f"chunkN takes 1 to {MAX_CHUNK} terms, as in 'chunk64'")
    return "way of summing", {"chunk": count}
