"""Keys, pickles and exports hold text, so a format's text must name that format and no other."""

import math
import random
from dataclasses import replace
from functools import partial

import oracle
import pytest
import torch
from oracle import assert_same_bits

import mpbench
from mpbench.errors import InputError
from mpbench.formats import (
    FLOAT32,
    ChunkedSum,
    ExactMultiplier,
    FloatFormat,
    KahanSum,
    MatrixUnitSum,
    RoundedMultiplier,
    RoundingMode,
    SequentialSum,
    Spec,
    Specials,
    Underflow,
    parse_format,
    parse_spec,
)
from mpbench.formats.float_format import NAMED_FORMATS, as_integer_stage, fixed_point
from mpbench.formats.matrix_units import MatrixUnit
from mpbench.formats.scaled_format import with_scale

FLOAT_SPECIALS = [kind for kind in Specials if kind is not Specials.TWOS_COMPLEMENT]


def random_format(draw):
    """Draws any format that the kernels can round to."""
    options = {"random_bits": draw.choice([24, 3]), "saturate": draw.random() < 0.3}
    options["rounding"] = draw.choice([RoundingMode.EVEN] * 4 + list(RoundingMode))
    if draw.random() < 0.25:
        bits = draw.randint(3, 25)
        fraction_bits = draw.choice([0, 12, draw.randint(0, 40)])
        return replace(fixed_point(bits, fraction_bits, draw.random() < 0.5), **options)
    while True:
        exp = draw.randint(2, 8)
        man = draw.choice([1, 2, 3, draw.randint(1, 23)])
        bias = draw.choice([None, None, 2 ** (exp - 1) + draw.randint(-2, 2)])
        options["underflow"] = draw.choice(list(Underflow))
        target = FloatFormat(exp, man, draw.choice(FLOAT_SPECIALS), own_bias=bias, **options)
        if target.max_exponent <= 127 and target.step_exponent >= -149:
            return target


def random_operands(draw):
    target = random_format(draw)
    if draw.random() < 0.5 or target.max_exponent > 63:
        return target
    calibrated = draw.choice([None, (-draw.random(), 10 ** draw.uniform(-120, 30))])
    return replace(with_scale(target), calibrated=calibrated)


def random_unit(draw):
    return MatrixUnit(
        terms=draw.randint(1, 128),
        bits=draw.randint(1, 40),
        nearest=draw.random() < 0.5,
        out=draw.choice([None, FLOAT32, FloatFormat(5, 10)]),
        floor=draw.choice([None, 0, -133]),
        rounds_sum=draw.random() < 0.5,
        interleaved=draw.random() < 0.5,
        widened=draw.choice([None, FloatFormat(5, 10)]),
    )


def test_every_format_is_read_back_from_its_text():
    draw = random.Random(0)
    drawn = [random_operands(draw) for _ in range(3000)]
    for target in [*NAMED_FORMATS.values(), *drawn]:
        assert parse_format(str(target)) == target


def test_every_spec_is_read_back_from_its_text():
    draw = random.Random(0)
    for _ in range(1000):
        operands = random_operands(draw)
        unit = random_unit(draw)
        product = draw.choice([None, operands.element, random_format(draw)])
        total = draw.choice([operands.element, random_format(draw)])
        multiplier = ExactMultiplier() if product is None else RoundedMultiplier(product)
        accumulator = draw.choice([SequentialSum(total), ChunkedSum(total, 7), KahanSum(total)])
        with_stages = Spec(operands, multiplier, accumulator)
        for spec in (
            Spec(operands),
            with_stages,
            with_stages.map_stages(partial(as_integer_stage, operands=operands)),
            Spec(operands, accumulator=MatrixUnitSum(unit, unit.terms * draw.randint(0, 2))),
        ):
            assert parse_spec(str(spec)) == spec


@pytest.mark.parametrize(
    "name",
    ["e4m3fn", "e2m1fn", "e3m2fn", "e5m2fnuz", "binary8p1", "fixed8.4", "e4m3fn:bias3:scaled"],
)
def test_formats_keep_their_usual_names(name):
    assert str(parse_format(name)) == name


def test_a_format_added_to_the_named_ones_reaches_the_kernels_unchanged(registry):
    mpbench.register_format("e4m3_all_finite", FloatFormat(4, 3, Specials.NONE))
    x = torch.tensor([480.0, 1e6])
    assert mpbench.quantize(x, "e4m3_all_finite").tolist() == [480, 480]
    assert mpbench.matmul(x, torch.ones(2), "e4m3_all_finite/fp16").item() == 960


@pytest.mark.parametrize(
    ("target", "largest"),
    [
        (FloatFormat(4, 3, Specials.NONE), 480),
        (FloatFormat(2, 1, Specials.NAN_ONLY), 4),
        (FloatFormat(3, 4, Specials.UNSIGNED_ZERO), 15.5),
        (FloatFormat(3, 2, Specials.P3109), 12),
        (FloatFormat(5, 2, Specials.P3109, own_bias=20), 3072),
        (fixed_point(8, 4, symmetric=True), 127 / 16),
    ],
    ids=str,
)
def test_quantize_takes_a_format_as_a_value(target, largest):
    x = torch.randn(300) * largest * 2.0 ** -torch.randint(0, 12, (300,))
    x[:2] = torch.tensor([largest, -math.inf])
    rounded = mpbench.quantize(x, target)
    assert rounded[0] == largest
    assert_same_bits(rounded + 0.0, oracle.quantize(x, target) + 0.0)


def test_quantize_takes_a_scaled_format_as_a_value():
    x = torch.randn(64)
    assert_same_bits(mpbench.quantize(x, parse_format("mxfp4")), mpbench.quantize(x, "mxfp4"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FloatFormat(9, 3), "2 to 8 exponent bits"),
        (lambda: FloatFormat(8, 3, Specials.NONE), "do not all fit float32"),
        (lambda: FloatFormat(4, 3, wraps=True), "wrap belongs on an integer sum"),
        (lambda: FloatFormat(4, 3, Specials.TWOS_COMPLEMENT), "has 1 exponent bit"),
        (lambda: replace(parse_format("mxfp4"), element=FloatFormat(3, 1)), "not the one"),
    ],
)
def test_a_value_with_no_text_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        mpbench.quantize(torch.ones(2), make())
