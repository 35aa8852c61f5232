"""`mpbench formats` on tables of values and of products."""

import io
from pathlib import Path

import numpy as np
import pytest
from own_arithmetic import COARSE, SIGNED, new_name
from rich.console import Console

from mpbench.formats import parse_format
from mpbench.formats.table_format import TableFormat, ValueTable
from mpbench.report.precision_plot import precision_by_binade, print_precision_plot


def test_precision_follows_each_formats_definition():
    e4m3fn = precision_by_binade(parse_format("e4m3fn"))
    assert e4m3fn == {-9: 1, -8: 2, -7: 3} | dict.fromkeys(range(-6, 9), 4)
    assert precision_by_binade(parse_format("int4").element) == {0: 1, 1: 2, 2: 3}
    hif8 = precision_by_binade(parse_format("hif8"))
    assert [hif8[exponent] for exponent in (-20, -15, -7, -3, 3, 4, 8)] == [1, 2, 3, 4, 4, 3, 2]
    posit8 = precision_by_binade(parse_format("posit8"))
    assert [posit8[exponent] for exponent in (0, 4, 8, 12)] == [4, 3, 2, 1]
    assert posit8[22] < 1
    as_table = TableFormat(ValueTable("whole", tuple(map(float, range(-7, 8)))))
    assert precision_by_binade(as_table) == pytest.approx({0: 1, 1: 2, 2: 3})


@pytest.mark.parametrize("names", ["e2m1fn", "posit8,hif8,e4m3fn", "bf16,e4m3fn", "posit12,fp32"])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_plot_fits_80_columns_and_its_axis_marks_each_range(names, encoding):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    formats = {name: parse_format(name) for name in names.split(",")}
    print_precision_plot(Console(file=file), formats)
    file.seek(0)
    lines = file.read().splitlines()
    assert max(map(len, lines)) <= 80
    assert all(any(line.startswith(f"{name}: up to") for line in lines) for name in formats)
    *_, last_bars, axis, labels = lines
    place_of_one = labels.index(" 1 ") + 1
    assert axis[place_of_one] == "+"
    assert last_bars[place_of_one] != " "


def test_a_suites_own_names_are_shown(cli):
    values, products = new_name(), new_name()
    np.save("coarse.npy", COARSE)
    Path("own.yaml").write_text(
        f"formats: {{{values}: [-1, 0, 1.5]}}\n"
        f"multipliers: {{{products}: {{table: coarse.npy, power: 0.25}}}}"
    )
    errors = abs(COARSE - np.outer(SIGNED, SIGNED))
    row = f"{products} int8 {errors.mean():.2f} {errors.max()}"
    words = " ".join(cli("formats", "own.yaml").out.split())
    assert f"{values} 2 1.5" in words
    assert f"{values}: up to" in words
    assert row in words
    assert " 0.25 " in words
    for spec in (products, f"int8/{products}:swapped/int32"):
        assert row in " ".join(cli("formats", spec, "--suite=own.yaml").out.split())


def test_warnings_of_overflow_know_tables_and_exact_sums(cli):
    assert "reaches 16129" in cli("formats", "int8/int14").out
    assert "reaches 14400" in cli("formats", "int8/drum4/int14").out  # 120 * 120
    assert "reaches" not in cli("formats", "e5m2:scaled/exact,posit8/quire,w8a8/mitchell/int32").out
    assert "past the result's e5m10" in cli("formats", "e4m3fn:scaled/exact:out-fp16").out


@pytest.mark.parametrize(
    "specs", ["e4m3fn:scaled/h100,posit8/quire", "nvfp4,w4a8/int18:requant", "bf16:sr:nosub:sat"]
)
def test_a_spelled_out_spec_fits_80_columns(specs, cli):
    assert max(map(len, cli("formats", specs).out.splitlines())) <= 80
