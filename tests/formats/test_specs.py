"""Specs, grids and the reference arithmetic of the self-check."""

import math
import random

import cases
import oracle
import pytest
import torch

from mpbench.errors import InputError
from mpbench.formats import expand_grid, parse_format, parse_spec
from mpbench.formats.settings import parse_rule
from mpbench.kernels import reference
from mpbench.kernels.arithmetic import Arithmetic


@pytest.mark.parametrize(
    ("text", "operands", "product", "total"),
    [
        ("E4M2", "e4m2", "e4m2", "e4m2"),
        ("e4m3fn/fp16", "e4m3fn", "exact", "e5m10"),
        ("e4m3fn/e5m5/e5m10", "e4m3fn", "e5m5", "e5m10"),
        ("e4m3fn/fp32", "e4m3fn", "pytorch", "pytorch"),
        ("bf16/fp32:kahan", "e8m7", "exact", "e8m23:kahan"),
        ("bf16/bf16/fp32", "e8m7", "e8m7", "e8m23"),
        ("tf32:chunk8:sr3", "e8m10:sr3", "e8m10:sr3", "e8m10:sr3:chunk8"),
        ("fp32", "fp32", "pytorch", "pytorch"),
    ],
)
def test_specs_spell_out(text, operands, product, total):
    assert list(parse_spec(text).spelled_out().values()) == [operands, product, total]


@pytest.mark.parametrize(
    ("name", "largest", "smallest"),
    [("e4m2", 224, 2**-8), ("e4m3", 240, 2**-9), ("e4m3fn", 448, 2**-9), ("e2m1fn", 6, 0.5)],
)
def test_ranges(name, largest, smallest):
    assert (parse_format(name).largest, parse_format(name).smallest) == (largest, smallest)


def test_grids_expand_in_order_without_repeats():
    assert expand_grid(["E4-5m3", "e5m3-4:rz/e6m8-9", "e4m3"]) == [
        "e4m3",
        "e5m3",
        "e5m3:rz/e6m8",
        "e5m3:rz/e6m9",
        "e5m4:rz/e6m8",
        "e5m4:rz/e6m9",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("e9m2", "did you mean 'e8m2'"),
        ("fp61", "did you mean 'fp16'"),
        ("int8/coarse/int32", "define your own with --multipliers"),
        ("int8/mitchel/int32", "did you mean 'mitchell'"),
        ("w8a8/18", "did you mean 'int18'"),
        ("w8a8:wrap/int18", "wrap belongs on an integer sum"),
        ("e4m2:kahn", "did you mean 'kahan'"),
        ("e4m2:chunk4/fp16", "belong on the sum"),
        ("e4m2:chunk4:kahan", "keep one"),
        ("e4m2:rz:sr", "keep one"),
        ("e4m2:chunk0", "N in chunkN is from 1"),
        ("bf16/v100", "the pairs are fp16/v100, fp16/a100"),
        ("e4m3/b200", "no model of b200"),
        ("fp16/a100:in-e4m3fn", "takes an eXmY format"),
        ("fp16/a100:promote12", "a multiple of the unit's 8 terms"),
        ("fp16/unit:terms4", "needs its terms and bits"),
        ("fp16/int32", "adds the integer codes"),
        ("fp16/mxfp4", "can only be the operands"),
        ("uint4row/fp16", "goes with /fp32 only"),
        ("nvfp4:block4", "no meaning for nvfp4"),
        ("int8:block4:ceil", "no meaning for int8"),
        ("mxfp4:pertensor", "no meaning for mxfp4"),
        ("int8:block4:range0..1", "blockN takes no range"),
        ("int8:pertensor:range0..1_0..2", "pertensor takes one range"),
        ("int8:range0..1_1..2", "a range holds zero"),
        ("int8:range0..1_", "a range is two numbers"),
        ("int8:chunk4", "belong on the sum"),
        ("e4m3:bias200", "do not all fit float32"),
        ("bf16:scaled", "would underflow"),
        ("fixed26.3", "W is from 2 to 25"),
        ("e4m2//fp16", "name is missing"),
        ("e5m9-2", "low to high"),
        ("e2-8m1-23/e2-8m1-23", "more than 1000"),
        ("e4m2" + ":sat" * 99, "at most 200"),
    ],
)
def test_bad_specs(text, message):
    with pytest.raises(InputError, match=message):
        expand_grid([text])


def test_any_text_gives_a_spec_that_prints_as_itself_or_a_clean_error():
    names = "e4m2 fp32 e8m23 e4m3fn int8 uint4row mxfp4 fixed8.4 h100 unit:terms4:bits9 int16"
    options = ":sr :rz :sat :kahan :chunk :wrap :scaled :bias3 :block4 :ceil :range-1..2e-05"
    words = [*names.split(), *options.split(), ":promote64", ":out-bf16"]
    words += ["/", "/", "7", "-", ":", ",", "weight=", "=", "٣", " ", "\0"]
    draw = random.Random(0)
    parsed_count = 0
    for _ in range(8000):
        start = draw.choice(["e4m3fn", "int8", "bfp4", "fp16/", "int8/"])
        text = start + "".join(draw.choices(words, k=draw.randint(0, 3)))
        try:
            spec = parse_spec(parse_rule(text).get("spec", "fp32"))
        except InputError as error:
            assert "\n" not in str(error)  # noqa: PT017
        else:
            parsed_count += 1
            assert parse_spec(str(spec)) == spec
    assert parsed_count > 300


@pytest.mark.parametrize("text", cases.SPECS)
def test_the_self_checks_reference_equals_mpfr(text):
    spec = parse_spec(text)
    generator = torch.Generator().manual_seed(0)
    for index, flavour in enumerate(cases.FLAVOURS):
        factors = cases.data((2, 12), text, flavour, generator)
        a, b = oracle.quantize(factors, spec.operands).tolist()
        bias = a[0]
        pairs = list(zip(a[1:], b[1:], strict=True))
        arithmetic = Arithmetic(spec.operands, spec.operands, spec)
        actual = reference.dot(pairs, bias, arithmetic, seed=5, index=index)
        expected = oracle.accumulate(pairs, spec, bias, seed=5, index=index)
        assert actual == expected or (math.isnan(actual) and math.isnan(expected))


def test_a_grid_takes_ranges_of_integers():
    assert expand_grid(["int8/int14-16:wrap"]) == [f"int8/int{n}:wrap" for n in (14, 15, 16)]
    assert expand_grid(["int3-4@uint7-8"]) == [
        "int3@uint7",
        "int3@uint8",
        "int4@uint7",
        "int4@uint8",
    ]
    for bad in ("int8/int20-14", "int8/int14-9999999999", "int8-17"):
        with pytest.raises(InputError, match="bad spec"):
            expand_grid([bad])
