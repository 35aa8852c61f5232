"""`mpbench run`, from flags to tables."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import accuracy_figures

FIXED_COLUMNS = """
    model format mode dataset seed operands product sum backward rules ops status error top1 top5
    top1_diff agreement nonfinite samples batch_size device threads samples_per_sec slowdown
    slowdown_spread noisy
"""
RECORDS = Path("mpbench-runs/default/records")


def test_a_grid_makes_a_table_and_a_second_run_computes_nothing(run, results, cli):
    first = run("--grid", "E4M2,e5m10", "--layer", "last=fp16", "--batch-size", 16)
    assert "training it once in float32" in first.err
    rows = results()
    baseline, narrow, half = rows
    assert list(baseline)[:26] == FIXED_COLUMNS.split()
    assert [row["format"] for row in rows] == ["fp32", "e4m2", "e5m10"]
    assert [row["rules"] for row in rows] == ["", "last=fp16", "last=fp16"]
    for row in rows:
        assert row["status"] == "ok"
        assert row["samples"] == "100"
        assert row["mac_coverage"] == "100.0"
    assert float(baseline["top1"]) > 60
    assert float(narrow["top1_diff"]) == float(narrow["top1"]) - float(baseline["top1"])
    assert float(narrow["agreement"]) < 95 < float(half["agreement"])
    assert max(map(len, first.out.splitlines())) <= 80
    assert "simulation's" in first.out

    again = run("--grid", "e4m2,fp16,bf16", "--layer", "last=e5m10", "--batch-size", 16)
    assert "1 cells computed, 3 reused" in again.err
    assert "training" not in again.err
    assert results()[1] == narrow | {"rules": "last=e5m10"}
    assert "e4m2, fp16, bf16: rules last=e5m10." in again.out
    assert again.out.startswith(cli("report", "mpbench-runs/default", "--write=none").out)
    repeated = cli("run", "mpbench-runs/default/last-run.yaml", "--out", RECORDS.parent)
    assert "0 cells computed" in repeated.err


@pytest.mark.parametrize(
    ("change", "computed"),
    [(["--ops=pool"], 1), (["--layer=fc1=fp32"], 1), (["--limit=50"], 2), (["--lr=0.01"], 2)],
)
def test_no_stale_record_is_reused(run, change, computed):
    run("--grid=e4m2")
    assert f"{computed} cells computed" in run("--grid=e4m2", *change).err
    assert len(list(RECORDS.iterdir())) == 2 + computed


def test_damaged_files_are_made_again_and_newer_ones_refused(run, results):
    run("--grid=e4m2")
    before = accuracy_figures(results())
    for path in (next(RECORDS.iterdir()), *RECORDS.parent.glob("weights/*")):
        path.write_bytes(path.read_bytes()[:200])
    assert "1 cells computed" in run("--grid=e4m2").err
    assert accuracy_figures(results()) == before
    next(RECORDS.iterdir()).write_text('{"version": 99}')
    assert "format version 99" in run("--grid=e4m2", status=2).err


def test_an_escape_fails_its_cell_and_the_others_run(run, results):
    Path("s.yaml").write_text(
        "grid: [e5m10, kept]\nrecipes: {kept: {spec: fp16, layer: hidden=fp32}}\nallow_chance: true"
    )
    printed = run("s.yaml", "--epochs=1", models="helpers:Leaky", status=1)
    assert "layer 'hidden' (Function) ran mm in float32" in printed.out
    _, leaky, kept = results("mpbench-runs/s")
    assert leaky["status"] == "failed"
    assert leaky["top1"] == ""
    assert 99 < float(leaky["mac_coverage"]) < 100
    assert kept["status"] == "ok"
    assert float(kept["mac_coverage"]) == 100
    assert "1 cells computed" in run("s.yaml", "--epochs=1", models="helpers:Leaky", status=1).err


def test_previews_run_nothing(run):
    flags = ["--grid=e4m2", "--layer=fc2=fp16,weight=e4m3", "--ops=activation"]
    shown = run(*flags, "--show-layers").out
    assert re.search(r"fc2 +Linear +linear +e5m10,weight=e4m3 +12,288", shown)
    assert re.search(r"relu1 +ReLU +activation +e4m2", shown)
    assert "113,600 MACs a sample, 100%" in shown
    assert "4 of 4 cells to compute" in run("--grid=e4m2", "--seed=0,1", "--dry-run").out
    assert not RECORDS.parent.exists()
    run("--grid=e4m2")
    assert "1 of 3 cells to compute" in run("--grid=e4m2,fp16", "--dry-run").out


def test_the_list_of_layers_shows_an_escape(run):
    shown = run("--grid=e4m2", "--show-layers", models="helpers:Leaky").out
    assert re.search(r"hidden +Function +ESCAPED +100", shown)


def test_names_stay_text(run, small_data, results):
    name = "=[red]a|b<i>\x1b"
    shutil.copytree(small_data, name)
    assert "=[red]a|b<i>\\x1b" in run("--grid=fp16", data=name).out
    assert results()[0]["dataset"] == f"'{name}"
    assert r"=\[red\]a\|b\<i\>" in (RECORDS.parent / "results.md").read_text()


@pytest.mark.gpu
def test_a_suite_on_the_gpu(cli, results, small_data):
    cli("run", "--models=lenet5", "--data", small_data, "--mode=train", "--grid=fp16", "--ops=all")
    assert {row["device"] for row in results()} == {"cuda:0"}
    assert {row["status"] for row in results()} == {"ok"}
