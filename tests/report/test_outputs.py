"""What a command writes replaces nothing of the user's, and agrees with itself."""

import signal
import sys
from pathlib import Path

import pytest
import yaml
from conftest import RELEASED_RUN
from helpers import Residual, start, wait_until

from mpbench.conversion.convert import precisions_in

NOTES = "# Results\n\nOf my own experiment.\n"


class Exits(Residual):
    def forward(self, x):
        sys.exit(0)


class ExitsOnceConverted(Residual):
    def forward(self, x):
        if precisions_in(self):
            sys.exit(0)
        return super().forward(x)


class Waits(Residual):
    def forward(self, x):
        if precisions_in(self):
            Path("waiting").touch()
            signal.pause()
        return super().forward(x)


@pytest.mark.parametrize("name", ["results.csv", "results.md", "last-run.yaml", "machine.json"])
def test_a_run_leaves_a_users_file_alone(name, run):
    Path(name).write_text(NOTES)
    assert f"{name} is not a" in run("--grid=fp16", "--out=.", status=2).err
    assert [path.name for path in Path().iterdir()] == [name]
    assert Path(name).read_text() == NOTES


@pytest.mark.parametrize("suffix", ["csv", "json", "md", "tex", "html"])
def test_a_report_replaces_only_reports(suffix, cli):
    flags = ["report", RELEASED_RUN, "--out=paper", f"--write={suffix}"]
    cli(*flags, "--pivot=top1")
    cli(*flags)
    Path(f"paper/report.{suffix}").write_text(NOTES)
    assert f"report.{suffix} is not a table" in cli(*flags, status=2).err
    assert Path(f"paper/report.{suffix}").read_text() == NOTES


def test_the_benchmark_leaves_a_users_file_alone(cli):
    Path("config.json").write_text('{"version": 1}')
    assert "is not a benchmark's file" in cli("bench", "--out=config.json", status=2).err


def test_the_suite_file_and_the_table_agree_after_a_kill(cli, run, results, small_data):
    def assert_both_name(model):
        suite = yaml.safe_load(Path("out/last-run.yaml").read_text())
        assert suite["models"] == [model]
        assert results("out")[0]["model"] == model

    run("--grid=fp16", "--out=out")
    flags = ["--pretrained", "--allow-chance", "--data", small_data, "--grid=e4m2", "--out=out"]
    second = start("run", "--models=test_outputs:Waits", "--device=cpu", *flags)
    wait_until(Path("waiting").exists)
    second.terminate()
    second.communicate()
    assert_both_name("mlp")
    cli("report", "out", "--write=none")
    assert_both_name("mlp")
    cli("report", "out", "--write=csv")
    assert_both_name("test_outputs:Waits")


@pytest.mark.parametrize(
    ("model", "statuses"),
    [("Exits", ["failed", "failed"]), ("ExitsOnceConverted", ["ok", "failed"])],
)
def test_a_model_that_exits_is_a_failed_row(model, statuses, run, results):
    models = f"test_outputs:{model},helpers:Residual"
    run("--grid=fp16", "--pretrained", "--allow-chance", models=models, status=1)
    assert [row["status"] for row in results()] == [*statuses, "ok", "ok"]
    assert results()[1]["error"] == "the model's code called sys.exit(0)"


def test_a_module_that_exits_as_it_is_imported_is_an_error(run, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("a_script.py").write_text("raise SystemExit(0)")
    assert "called sys.exit(0)" in run(models="a_script:model", status=2).err


def test_the_preprocessing_is_printed_and_recorded(run, results):
    printed = run("--grid=fp16", "--img-size=20", "--mean=0.25", "--std=0.5").out
    assert "mlp: 1x20x20 images, mean 0.25, std 0.5." in printed
    columns = "input_size", "crop_pct", "mean", "std"
    assert [results()[1][name] for name in columns] == ["1x20x20", "1.0", "0.25", "0.5"]


def test_an_export_prints_its_preprocessing(cli, small_data):
    flags = ["--models=mlp", "--data", small_data, "--grid=fp16", "--device=cpu"]
    printed = cli("export", *flags, "--img-size=20", "--mean=0.25", "--std=0.5").out
    assert "mlp: 1x20x20 images, mean 0.25, std 0.5." in printed
