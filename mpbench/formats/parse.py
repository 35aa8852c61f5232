"""Reads specs, formats and grids from text.

A grid is the list of specs that a suite compares. A stage is the format of a spec's products, or of
its sums.
"""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from mpbench.errors import InputError
from mpbench.formats.accumulators import SequentialSum
from mpbench.formats.base import MAX_CHANNEL_RANGES, Format, Scale, abridged
from mpbench.formats.float_format import as_integer_stage
from mpbench.formats.integer_layers import checked_for_requant
from mpbench.formats.keys import FORMAT_KEYS, SPEC_KEYS
from mpbench.formats.matrix_units import BITS
from mpbench.formats.mixed import check_sides, split_sides
from mpbench.formats.multipliers import EXACT, RoundedMultiplier
from mpbench.formats.names import INTEGER_SUM_BITS, named_format
from mpbench.formats.options import Part
from mpbench.formats.parts import (
    misplaced_sum,
    names_matrix_unit,
    read_accumulator,
    read_multiplier,
    read_operands,
    read_order,
)
from mpbench.formats.specs import Spec

MAX_SPEC_LENGTH = 200  # besides any list of channels' ranges
_MAX_RANGES_LENGTH = 52 * MAX_CHANNEL_RANGES  # for two float64s and their separators
MAX_GRID_SIZE = 1000

_SEPARATOR = re.compile(r"([/@])")  # in a group, so that splitting keeps it
_WIDTH_RANGES = re.compile(r"\be([0-9]+)(?:-([0-9]+))?m([0-9]+)(?:-([0-9]+))?\b")
_INTEGER_RANGE = re.compile(r"(u?int)([0-9]+)-([0-9]+)\b")
_BITS_RANGE = re.compile(r":bits([0-9]+)-([0-9]+)\b")


def parse_spec(text: str) -> Spec:
    """Reads `[weights@]operands[/[product/]sum]`, where each part is `name{:option}`.

    Args:
        text: A spec such as "e4m3fn/fp16:chunk64", "int4@uint8/int32" or "w4a8", in any case.

    Returns:
        The spec, whose `str` parses to an equal one.

    Raises:
        InputError: The text is no spec. The message names the cause.
    """
    return _parse_spec(_normalised(text))


def parse_format(text: str) -> Format:
    """Reads a lone format with its options.

    Args:
        text: A format such as "e4m2:sat" or "mxfp4", in any case.

    Returns:
        The format, whose `str` parses to an equal one.

    Raises:
        InputError: The text is no format, or is a spec with several.
    """
    spec = parse_spec(text)
    if "/" in text or spec.is_mixed:
        lone = str(spec.operands)
        raise InputError(
            abridged(f"{text!r} has several formats, and rounding takes one, such as {lone!r}")
        )
    return spec.operands


def spec_with_key(key: str) -> Spec:
    """Returns the spec whose text a torch operation was given, parsing it only if need be."""
    return SPEC_KEYS.find(key) or parse_spec(key)


def format_with_key(key: str) -> Format:
    """Returns the format whose text a torch operation was given, parsing it only if need be."""
    return FORMAT_KEYS.find(key) or parse_format(key)


def expand_grid(entries: Iterable[str]) -> list[str]:
    """Writes out a grid's ranges, such as `e5m2-10` or `int8/int14-20`.

    Args:
        entries: Specs, whose parts may hold ranges.

    Returns:
        The specs in lower case and in order, with no repeats.

    Raises:
        InputError: A spec is bad, or there are too many.
    """
    specs: dict[str, None] = {}
    for entry in entries:
        text = _normalised(entry)
        choices = [_expand_part(part, text) for part in _SEPARATOR.split(text)]
        if len(specs) + math.prod(map(len, choices)) > MAX_GRID_SIZE:
            raise InputError(f"the grid has more than {MAX_GRID_SIZE} specs")
        for parts in itertools.product(*choices):
            spec = "".join(parts)
            parse_spec(spec)  # only to check it
            specs[spec] = None
    return list(specs)


def _normalised(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"a spec is text such as 'e4m2', not {type(text).__name__}")
    may_list_ranges = MAX_SPEC_LENGTH < len(text) <= _MAX_RANGES_LENGTH
    if len(abridged(text) if may_list_ranges else text) > MAX_SPEC_LENGTH:
        raise InputError(f"a spec has at most {MAX_SPEC_LENGTH} characters: {text[:40]!r}...")
    return text.strip().lower()


def _expand_part(part: str, spec: str) -> list[str]:
    """Writes out the range in one part: `e5m2-3:sat` gives `e5m2:sat` and `e5m3:sat`.

    A matrix unit's `:bits13-15` is a range too. `spec` is the whole text, for messages.
    """
    bits = _BITS_RANGE.search(part)
    if bits and int(bits[1]) <= int(bits[2]) <= BITS[-1]:
        counts = range(int(bits[1]), int(bits[2]) + 1)
        return [part.replace(bits[0], f":bits{count}") for count in counts]
    if integers := _INTEGER_RANGE.match(part):
        return _expand_integers(integers, spec)
    widths = _WIDTH_RANGES.match(part)
    if not widths or "-" not in widths[0]:
        return [part]
    exps = range(int(widths[1]), int(widths[2] or widths[1]) + 1)
    mans = range(int(widths[3]), int(widths[4] or widths[3]) + 1)
    if not exps or not mans:
        raise InputError(f"bad spec {spec!r}: a range runs from low to high, as in 'e5m2-10'")
    try:
        named_format(f"e{exps[0]}m{mans[0]}")
        named_format(f"e{exps[-1]}m{mans[-1]}")
    except InputError as error:
        raise InputError(f"bad spec {spec!r}: {error}") from None
    options = part[widths.end() :]
    return [f"e{exp}m{man}{options}" for exp, man in itertools.product(exps, mans)]


def _expand_integers(integers: re.Match[str], spec: str) -> list[str]:
    """Writes out a part that starts with a range of integers, such as `int14-20:wrap`."""
    family, low, high = integers[1], int(integers[2]), int(integers[3])
    if not low <= high <= INTEGER_SUM_BITS[-1]:
        raise InputError(
            f"bad spec {spec!r}: a range runs from low to high, and up to "
            f"{INTEGER_SUM_BITS[-1]} bits, as in 'int8/int14-20'"
        )
    options = integers.string[integers.end() :]
    return [f"{family}{bits}{options}" for bits in range(low, high + 1)]


@lru_cache(maxsize=4096)
def _parse_spec(text: str) -> Spec:
    try:
        first, *stage_texts = text.split("/")
        weight_text, input_text = split_sides(first)
        if weight_text is None:
            spec = _read_spec([input_text, *stage_texts])
        else:
            spec = _read_mixed_spec(weight_text, input_text, stage_texts)
        if spec.table:
            spec.table.reading_for(spec.operands, spec.weight_format)
        if spec.requant:
            for role, side in spec.sides.items():
                checked_for_requant(role, side)
    except InputError as error:
        raise InputError(abridged(f"bad spec {text!r}: {error}")) from None
    return spec


def _read_mixed_spec(weight_text: str, input_text: str, stage_texts: list[str]) -> Spec:
    """Reads W@X and what follows it, as the spec of X with the weights in W."""
    weight_part = Part(weight_text)
    weights = read_operands(weight_part)
    weight_part.finish()
    if weights.is_scaled and not stage_texts:  # as for any scaled format with no sum
        stage_texts = ["fp32"]
    spec = replace(_read_spec([input_text, *stage_texts], weights), weights=weights)
    check_sides(spec)
    return spec


def _read_spec(texts: list[str], weights: Format | None = None) -> Spec:
    """Reads a spec's parts, as in `e4m3`, `e4m3/fp32`, `e4m3/fp16` or `e4m3/e5m6/fp16`."""
    if len(texts) > 3:
        raise InputError("it has at most three parts, operands/product/sum")
    parts = [Part(text) for text in texts]
    operands = read_operands(parts[0])
    if len(parts) < 3 and texts[-1] == "fp32":
        spec = Spec(operands)  # PyTorch's own kernel multiplies and adds
    elif len(parts) == 1:
        spec = lone_format_spec(operands, parts[0])
    else:
        spec = _read_stages(operands, parts[1:], weights)
    for part in parts:
        part.finish()
    return spec


def lone_format_spec(operands: Format, part: Part | None = None) -> Spec:
    """Returns the spec of a lone format, which also rounds the products and the sums if it can.

    It cannot if it has scales or is the user's own code, and then PyTorch multiplies and adds.
    `part` holds any option for the order of the sum, as in `e4m3:kahan`.
    """
    stage = operands.kernel_format
    if stage is None:
        return Spec(operands)
    accumulator = SequentialSum(stage) if part is None else read_order(part, stage)
    return Spec(operands, RoundedMultiplier(stage), accumulator)


def _read_stages(operands: Format, parts: list[Part], weights: Format | None) -> Spec:
    """Reads the one or two parts that follow the operands."""
    if operands.scale is Scale.ROW:
        raise InputError(f"{operands.name} has an offset, so it goes with /fp32 only")
    has_product = len(parts) == 2
    multiplier = read_multiplier(parts[0], operands) if has_product else EXACT
    if has_product and names_matrix_unit(parts[-1].name):
        raise misplaced_sum(parts[-1].name)
    spec = Spec(operands, multiplier, read_accumulator(parts[-1], operands, weights))
    if any(stage.counts_codes for stage in spec.stages):
        # If one stage is intN, a fixed-point one with the same step is read as intN too.
        return spec.map_stages(lambda stage: as_integer_stage(stage, operands))
    return spec
