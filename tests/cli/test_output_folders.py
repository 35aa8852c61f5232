"""An output folder that holds several runs, or that is moved."""

import shutil
from pathlib import Path

import numpy as np

QUICK = ("--epochs=1", "--allow-chance")


def test_a_replaced_table_is_announced_and_report_all_shows_every_run(run, cli, results):
    assert "replaces" not in run("--grid=fp16,bf16", *QUICK, "--out=out").out
    assert "replaces" not in run("--grid=fp16,bf16", *QUICK, "--out=out", "--time=5").out
    printed = run("--grid=fp16", "--layer=last=e4m2", *QUICK, "--out=out").out
    assert "replaces an earlier one" in printed
    assert "mpbench report out --all" in printed
    assert "bf16" not in cli("report", "out", "--write=none").out

    cli("report", "out", "--all", "--write=csv")
    assert [row["format"] for row in results("out")] == ["fp32", "fp16"]
    shutil.copy("out/report.csv", "results.csv")
    baseline, plain, other, with_rule = results(".")
    assert (baseline["format"], other["format"]) == ("fp32", "bf16")
    assert (plain["rules"], with_rule["rules"]) == ("", "last=e4m2")
    assert (plain["format"], with_rule["format"]) == ("fp16 (plain)", "fp16 (rules last=e4m2)")


def test_namesakes_with_the_same_rules_are_named_by_their_suites(run, cli, results):
    for calibration in ("minmax", "mse"):
        run("--grid=int8", f"--calibration={calibration}", *QUICK, "--out=out")
    cli("report", "out", "--all", "--write=csv")
    shutil.copy("out/report.csv", "results.csv")
    _, *namesakes = results(".")
    assert len(namesakes) == 2
    for row in namesakes:
        short_id = row["format"].removeprefix("int8 (suite ").removesuffix(")")
        (suite,) = Path("out/suites").glob(f"{short_id}*.yaml")
        assert f"calibration: {row['calibration'].split()[0]}" in suite.read_text()


def test_written_suites_run_after_their_folder_is_moved(cli, small_data, results):
    shutil.copytree(small_data, "found/data")
    np.save("found/mine.npy", np.linspace(-1, 1, 255))
    flags = ["--models=mlp", "--data=found/data", "--device=cpu", "--out=found", *QUICK]
    flags += ["--grid=int8", "--formats=moved_table=found/mine.npy", "--calibration=minmax"]
    cli("search", *flags, "--max-drop=100")
    cli("accumulators", *flags, "--samples=1")
    Path("found").rename("moved")

    assert "training" not in cli("run", "moved/best.yaml").err
    assert [row["status"] for row in results("moved")] == ["ok"] * 2
    cli("run", "moved/accumulators/mlp-int8.yaml")
    assert [row["status"] for row in results("moved")] == ["ok"] * 4
    assert not Path("found").exists()
