"""Bits and energy, against figures that are worked out by hand."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from conftest import RELEASED_RUN
from studies import saved_finding, unwrapped
from torch import nn

import mpbench
from mpbench.conversion.counting import count_by_arithmetic
from mpbench.formats import parse_spec
from mpbench.formats.costs import Datapath, MeanBits, bits_given_up
from mpbench.report.result_plots import plots_of_results
from mpbench.report.sections import read_sections
from mpbench.report.summary import Summary
from mpbench.suite.energy import EnergyFigures, EnergyTable, NoPriceError
from mpbench.suite.starting_weights import StartingWeights
from mpbench.suite.store import Store

# In picojoules: 0.002995 * 64 + 0.001042 * 8, and the same with 32 and its root.
INT8, W4A8, ADD32 = 0.200016, 0.1017344, 0.1
FIRST, SECOND = 784 * 40, 40 * 10  # the MACs of `two_layers`
MACS = FIRST + SECOND
MODEL = {"models": "test_costs:two_layers"}


def two_layers():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 40), nn.ReLU(), nn.Linear(40, 10))


def counts_of(model, spec, example, **settings):
    converted = mpbench.convert(model, spec, **settings).eval()
    return [count for layer in count_by_arithmetic(converted, example).values() for count in layer]


@pytest.fixture
def run_two_layers(run):
    flags = ["--in-chans=1", "--epochs=1", "--allow-chance", "--calibration=minmax"]
    return lambda *more, **options: run(*flags, *more, **MODEL, **options)


@pytest.mark.parametrize(
    ("spec", "weight", "input"),
    [
        ("fp32", 32, 32),
        ("int8", 8 + 32 / 40, 8 + 32 / 40),
        ("w4a8", 4 + 32 / 40, 8 + (32 + 8) / 40),
        ("fp32,weight=int4", 4 + 32 / 40, 32),
        ("mxfp4", 4 + 2 * 8 / 40, 4 + 2 * 8 / 40),  # the second block is short
        ("nvfp4", 4 + 3 * 8 / 40 + 32 / 120, 4 + (3 * 8 + 32) / 40),
        ("int4:block8@fp16", 4 + 32 / 8, 16),
        ("uint4row", 4 + 2 * 16 / 40, 4 + 2 * 16 / 40),
    ],
)
def test_an_operand_has_its_own_width_and_its_share_of_the_scales(spec, weight, input):
    bits = MeanBits.of(counts_of(nn.Linear(40, 3), spec, torch.randn(1, 40)))
    expected = 120, weight, input, 32, (weight + input) / 2 + 32
    assert tuple(vars(bits).values()) == pytest.approx(expected)


@pytest.mark.parametrize(("spec", "scales"), [("int8", 4), ("int8:pertensor", 1)])
def test_a_depthwise_input_has_a_scale_for_each_channel(spec, scales):
    (count,) = counts_of(nn.Conv2d(4, 4, 3, groups=4), spec, torch.randn(1, 4, 5, 5))
    assert (count.macs, count.weight_bits) == (4 * 9 * 9, pytest.approx(8 + 32 / 9))
    assert count.input_bits == pytest.approx(8 + scales * 32 / 100)


def test_a_weight_on_the_left_is_still_the_weight():
    class Left(nn.Linear):
        def forward(self, x):
            return self.weight @ x.T

    (count,) = counts_of(Left(40, 3), "fp16@fp32", torch.randn(1, 40))
    assert (count.weight_bits, count.input_bits) == (16, 32)


def test_only_products_count_whether_or_not_they_are_simulated():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(1, 4, 1), nn.GroupNorm(2, 4), nn.AvgPool2d(2))
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x):
            tokens = self.stem(x).flatten(2).mT
            return self.attention(tokens, tokens, tokens, need_weights=False)[0]

    example = torch.randn(1, 1, 4, 6)
    macs = 24 * 4 + 4 * (6 * 4 * 4) + 2 * (6 * 6 * 4)
    assert MeanBits.of(count_by_arithmetic(Mixed().eval(), example)[""]).macs == macs
    assert MeanBits.of(counts_of(Mixed(), "fp16/fp32", example, ops=["norm", "pool"])).macs == macs


def test_a_table_multiplier_gives_up_bits_by_its_error():
    assert bits_given_up(parse_spec("int8/int32")) == 0
    assert bits_given_up(parse_spec("int8/mitchell/int32")) == pytest.approx(3.0, abs=0.05)


@pytest.mark.parametrize(
    ("spec", "picojoules"),
    [
        ("fp32", 3.7 + 0.9),
        ("fp16", 1.1 + 0.4),
        ("fp16/fp32", 1.1 + 0.9),
        ("fp16:kahan", 1.1 + 4 * 0.4),
        ("int8", INT8 + ADD32),
        ("uint8/int32", INT8 + ADD32),
        ("int8/int16", INT8 + 0.05),
        ("int8/e8m23", INT8 + 0.9),
        ("w4a8", W4A8 + ADD32),
        ("fixed8.4", INT8 + 0.025),
    ],
)
def test_the_built_in_price_of_a_mac(spec, picojoules):
    price = EnergyTable().mac_picojoules(Datapath.of(parse_spec(spec)))
    assert price == pytest.approx(picojoules, abs=1e-7)


@pytest.mark.parametrize(
    ("spec", "figures", "picojoules"),
    [
        ("e4m3fn:scaled", {"multiply": {"E4M3FN": 0.25}}, 0.25 + 0.9),
        ("nf4", {"multiply": {"nf4": 0.1}}, 1.0),
        ("bf16", {"multiply": {"e8m7": 0.5}, "add": {"bf16": 0.25}}, 0.75),
        ("posit8/quire", {"multiply": {"posit8": 0.5}, "add": {"quire": 1}}, 1.5),
        ("int4@fp16/fp16", {"multiply": {"int4@fp16": 0.5}}, 0.9),
        ("int8/mitchell/int32", {"multiply": {"mitchell": 0.05}}, 0.15),
        ("fp16/a100", {"mac": {"fp16/a100": 0.7}}, 0.7),
    ],
)
def test_what_has_no_basis_has_no_price_until_it_is_given_one(spec, figures, picojoules):
    datapath = Datapath.of(parse_spec(spec))
    with pytest.raises(NoPriceError, match="--energy"):
        EnergyTable().mac_picojoules(datapath)
    table = EnergyFigures(extend=True, **figures).table()
    assert table.mac_picojoules(datapath) == pytest.approx(picojoules)


@pytest.mark.parametrize(("spec", "a_block"), [("mxint8", 0.9), ("int8:block32", 0.9 + 3.7)])
def test_blocks_are_charged_for_joining_their_sums(spec, a_block):
    counts = counts_of(nn.Linear(40, 3), spec, torch.randn(1, 40))
    picojoules = 120 * (INT8 + ADD32) + 3 * 2 * a_block
    assert EnergyTable().microjoules(counts) == pytest.approx(picojoules / 1e6)


def test_the_columns_weight_each_layer_by_its_macs(run_two_layers):
    printed = run_two_layers("--grid=w4a8,e4m3fn/fp32,native-fp16", "--layer=last=fp32").out
    assert "estimate of the arithmetic alone, from Horowitz" in unwrapped(printed)
    assert "charged a 32-bit integer add" in unwrapped(printed)
    frame = mpbench.load_results("mpbench-runs/default").set_index("format")
    assert set(frame.macs) == {MACS}
    row = frame.loc["w4a8"]
    assert row.mac_weight_bits == pytest.approx((FIRST * (4 + 32 / 784) + SECOND * 32) / MACS)
    assert row.mac_input_bits == pytest.approx((FIRST * (8 + 40 / 784) + SECOND * 32) / MACS)
    assert (row.operand_bits, row.sum_bits, row.mac_sum_bits) == (6, 32, 32)
    assert row.energy_uj == pytest.approx((FIRST * (W4A8 + ADD32) + SECOND * 4.6) / 1e6)
    assert frame.energy_uj["fp32"] == pytest.approx(MACS * 4.6 / 1e6)
    assert frame.energy_uj["native-fp16"] == pytest.approx(MACS * 2 / 1e6)
    assert frame.loc["e4m3fn/fp32", ["energy_uj", "energy_source"]].isna().all()

    (section,) = read_sections([Store(Path("mpbench-runs/default"))])
    plots = plots_of_results(section.rows, Summary(section.task, section.rows))
    captions = " ".join(plot.caption for plot in plots)
    assert "the weights' bits" in captions
    assert "Horowitz (ISSCC 2014), 45 nm. 1 of 4 results have no price" in captions


def test_a_trained_model_costs_what_it_is_evaluated_in(run_two_layers, run, results):
    run_two_layers("--mode=train", "--grid=fp16/fp32", "--eval-spec=int8")
    assert float(results()[1]["energy_uj"]) == pytest.approx(MACS * 0.3e-6, rel=1e-3)
    run("--mode=train", "--epochs=1", "--grid=wage", "--limit=8", models="wage_small")
    assert float(results()[1]["bits_per_mac"]) == (2 + 8) / 2 + 32


def test_a_fit_adds_no_macs(run_two_layers, results):
    run_two_layers("--grid=mxfp4,mxfp4+ptq", "--calibration-samples=16")
    assert [row["macs"] for row in results()] == [str(MACS)] * 3


def test_another_table_computes_nothing_and_stays_with_the_run(run_two_layers, cli, results):
    run_two_layers("--grid=int8")
    Path("cells.yaml").write_text("multiply: {uint8: 0.05}\nadd: {int32: 0.02}\n")
    assert "0 cells computed" in run_two_layers("--grid=int8", "--energy=cells.yaml").err
    rows = results()
    assert rows[0]["energy_uj"] == ""  # since the table replaces the built-in one
    assert float(rows[1]["energy_uj"]) == pytest.approx(MACS * 0.07e-6, rel=1e-3)
    assert rows[1]["energy_source"].endswith("from cells.yaml")
    Path("cells.yaml").unlink()
    cli("report", "mpbench-runs/default", "--write=csv")
    assert results() == rows
    again = cli("run", "mpbench-runs/default/last-run.yaml", "--out=mpbench-runs/default")
    assert "0 cells computed" in again.err
    assert [row["energy_uj"] for row in results()] == [row["energy_uj"] for row in rows]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("multiply: {e4m3fm: 1}", "line 1: multiply: "),
        ("add: {int8: 1}\nmultiplies: {int8: 1}", "line 2: there is no key 'multiplies'"),
        ("add:\n  int8: -1", "line 2: int8: it should be greater"),
        ("add:\n  int8: 0,5", "line 2: int8: it should be a valid number"),
        ("add: {int8: 1, uint8: 2}", "'uint8' is a second figure for int8"),
        ("source: ours", "it needs picojoules"),
        ("- 1", "should hold keys and values"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(table, message, cli):
    Path("suites").mkdir()
    Path("suites/cells.yaml").write_text(table)
    Path("suites/mine.yaml").write_text("include: quick\nenergy: cells.yaml\n")
    for arguments in (["--energy=suites/cells.yaml"], ["suites/mine.yaml"]):
        assert message in unwrapped(cli("run", *arguments, status=2).err)


def test_released_records_have_empty_costs_and_are_still_plotted(cli):
    shutil.copytree(RELEASED_RUN, "old")
    cli("report", "old", "--out=shown", "--write=json,html")
    (section,) = json.loads(Path("shown/report.json").read_text())["sections"]
    assert [(row["bits_per_mac"], row["energy_uj"]) for row in section["rows"]] == [(None,) * 2] * 4
    assert "no count of their MACs" in Path("shown/report.html").read_text()


@pytest.mark.parametrize(("cost", "column"), [("macs", "bits_per_mac"), ("energy", "energy_uj")])
def test_search_and_the_results_have_one_cost(cost, column, study, cli):
    table = "--energy={extend: true, add: {int32: 0.25}}"
    flags = ["--grid=int3,int5,int12", "--max-drop=4", "--calibration=minmax", "--out=found"]
    study("search", "planted", *flags, f"--cost={cost}", table)
    finding = saved_finding("search")
    cli("run", "found/best.yaml")
    assert mpbench.load_results("found")[column][1] == pytest.approx(finding.best.cost)
    if cost == "energy":
        assert "estimate of the arithmetic alone" in finding.cost
        assert json.loads(shlex.split(finding.origin.flags)[-1])["add"] == {"int32": 0.25}


def test_search_refuses_what_has_no_price(study, monkeypatch):
    flags = ["--cost=energy", "--grid=int8", "--layer=fc=bf16/fp32"]
    error = unwrapped(study("search", "planted", *flags, status=2).err)
    assert "layer 'fc' of int8 has no price" in error
    monkeypatch.setattr(StartingWeights, "check", lambda _: pytest.fail("weights were made"))
    error = study("search", "mlp", "--cost=energy", "--grid=int8,e4m3fn/fp16", status=2).err
    assert "e4m3fn/fp16 has no price" in unwrapped(error)
    assert "--energy '{extend: true, multiply: {e4m3fn: 0.5}}'" in unwrapped(error)
