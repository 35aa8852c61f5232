"""Uncertainty, and how `mpbench report` merges, filters and pivots runs."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from scipy import stats

import mpbench
from mpbench.report.result_plots import plots_of_results
from mpbench.report.sections import read_sections
from mpbench.report.summary import Summary
from mpbench.suite.store import Store
from mpbench.tasks.statistics import mcnemar_p, wilson_interval


@pytest.fixture
def run(cli, small_data):
    def run(out, *flags):
        suite = ["--models=mlp", "--data", small_data, "--batch-size=16"]
        return cli("run", *suite, "--out", out, *flags)

    return run


@pytest.mark.parametrize(("correct", "samples"), [(0, 10), (207, 250), (1000, 1000), (1, 50_000)])
def test_the_interval_is_wilsons(correct, samples):
    expected = stats.binomtest(correct, samples).proportion_ci(method="wilson")
    assert wilson_interval(correct, samples) == pytest.approx(
        [100 * end for end in expected], abs=1e-9
    )


@pytest.mark.parametrize(("gained", "lost"), [(0, 1), (3, 3), (2, 12), (0, 200), (9000, 9300)])
def test_the_paired_test_is_exact(gained, lost):
    assert mcnemar_p(gained, lost) == pytest.approx(
        stats.binomtest(gained, gained + lost).pvalue, rel=1e-8
    )


def test_only_gaps_within_noise_are_marked(run):
    printed = run("out", "--grid=fp16,e2m1").out
    assert re.search("(?m)^fp16 .*~", printed)
    assert not re.search("(?m)^fp32 .*~", printed)
    assert not re.search("(?m)^e2m1 .*~", printed)
    frame = mpbench.load_results("out").set_index("format")
    assert frame.p_value["e2m1"] < 1e-6
    assert frame.p_value["fp16"] > 0.5
    assert (frame.top1_low <= frame.top1).all()
    assert (frame.top1 < frame.top1_high).all()


def test_runs_merge_only_on_the_same_samples(run, cli):
    run("a", "--grid=e4m2,fp16")
    run("b", "--grid=bf16,e4m2", "--layer=fc1=fp32")
    run("c", "--limit=50")
    assert "not compared" not in cli("report", "a", "b", "--write=json").out
    (section,) = json.loads(Path("mpbench-report/report.json").read_text())["sections"]
    formats = [row["format"] for row in section["rows"]]
    assert formats == ["fp32", "e4m2 (a)", "fp16", "bf16", "e4m2 (b)"]
    printed = cli("report", "a", "c", "--write=md,tex").out
    assert "not compared" in printed
    assert re.search(r"== a.*100 samples.*== c.*50 samples", printed, re.DOTALL)
    assert mpbench.load_results("a", "c").sample_id.nunique() == 2


@pytest.mark.parametrize(
    ("flag", "formats"),
    [
        ("--epochs=1", ["fp32", "e4m2", "fp32", "e4m2"]),
        ("--layer=fc1=fp32", ["fp32", "e4m2 (a)", "fp32", "e4m2 (b)"]),
        ("--epochs=2", ["fp32 (a)", "e4m2 (a)", "fp32 (b)", "e4m2 (b)"]),
    ],
)
def test_only_seeds_of_one_experiment_are_averaged(flag, formats, run):
    run("a", "--grid=e4m2", "--epochs=1")
    run("b", "--grid=e4m2", "--epochs=1", "--seed=1", flag)
    assert mpbench.load_results("a", "b").format.tolist() == formats


def test_a_damaged_list_of_cells_is_named(run, cli):
    run("a", "--grid=e4m2")
    (listed,) = Path("a/cells").iterdir()
    listed.write_text(listed.read_text()[:50])
    assert f"{listed} is damaged" in cli("report", "a", status=2).err
    assert "0 cells computed" in run("a", "--grid=e4m2").err
    assert "e4m2" in cli("report", "a", "--write=none").out


def test_filters_and_a_pivot_that_fits_the_terminal(cli, small_data, results):
    models = "lenet5,mlp,wage_small,helpers:Residual,timm:test_resnet,timm:test_efficientnet_evos"
    grid = "e5m2-4/fp32,e4m3fn:scaled/unit:terms16:bits13:promote128"
    flags = ["--epochs=1", "--limit=20", "--allow-chance"]
    printed = cli("run", "--models", models, "--data", small_data, "--grid", grid, *flags)
    pivoted = cli(
        "report", "mpbench-runs/default", "--pivot=top1", "--where=format=e5*,FP32", "--write=csv"
    )
    assert max(map(len, (printed.out + pivoted.out).splitlines())) <= 80
    assert pivoted.out.count("e5m3/fp32") == 1  # the names wrap, so one table holds them
    assert "e4m3fn" not in pivoted.out
    assert len(results()) == 30
    assert len(Path("mpbench-runs/default/report.csv").read_text().splitlines()) == 25
    refused = cli("report", "mpbench-runs/default", "--where=model=mpl", status=2)
    assert "did you mean 'mlp'" in refused.err


def test_a_plot_says_when_it_has_no_room_for_every_model(run):
    run("out", "--grid=fp32")
    (section,) = read_sections([Store(Path("out"))])
    (row,) = section.rows
    rows = [replace(row, cell=replace(row.cell, model=f"model{i}")) for i in range(11)]
    heat_map, against_bits, *_ = plots_of_results(rows, Summary(section.task, rows))
    assert "Only" not in heat_map.caption
    assert "Only the first 10 of 11 models" in against_bits.caption
