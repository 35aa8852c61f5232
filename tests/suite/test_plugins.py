"""A format, a transform and a task from outside the package, each in a file of tests/plugins."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from brightness_task import Brightness
from helpers import accuracy_figures, start

import mpbench
from mpbench.errors import InputError
from mpbench.suite.config import load_config
from mpbench.suite.entries import entries_of
from mpbench.tasks import registry

TWO_WORKERS = ["--jobs=2", "--threads=1"]


def test_a_format_in_two_workers(run, results):
    grid = "--grid=finite8/fp16,e4m3:finite/fp16,shifts/fp16"
    flags = ["--plugins=my_formats", grid, "--batch-size=16"]
    run(*flags, *TWO_WORKERS, "--out=workers")
    run(*flags, "--threads=1", "--out=alone")
    rows = results("workers")
    baseline, named, spelled_out, shifts = rows
    assert accuracy_figures(rows) == accuracy_figures(results("alone"))
    assert named["top1"] == spelled_out["top1"]
    assert named["agreement"] == spelled_out["agreement"]
    assert shifts["operand_bits"] == "8"
    assert shifts["mac_coverage"] == "100.0"
    assert 50 < float(shifts["agreement"]) < float(baseline["agreement"])


def test_a_transform_in_two_workers(run, results):
    flags = ["--plugins=pruning_transform", "--grid=e5m9-10+prune,fp32+erase", "--batch-size=16"]
    run(*flags, *TWO_WORKERS, "--out=workers")
    run(*flags, "--threads=1", "--out=alone")
    rows = results("workers")
    baseline, _, pruned, erased = rows
    assert [row["format"] for row in rows] == ["fp32", "e5m9+prune", "e5m10+prune", "fp32+erase"]
    assert accuracy_figures(rows) == accuracy_figures(results("alone"))
    assert abs(float(pruned["top1"]) - float(baseline["top1"])) < 10
    assert float(erased["top1"]) == 10  # every logit is zero, and a tie goes to class 0


@pytest.mark.parametrize("command", ["explain", "search"])
def test_a_users_step_is_not_studied(cli, small_data, command):
    flags = ["--models=mlp", "--data", small_data, "--plugins=pruning_transform"]
    assert "has a step too" in cli(command, *flags, "--grid=e2m1/fp32+prune", status=2).err


def test_a_task_in_two_workers(run, results):
    flags = ["--plugins=brightness_task", "--task=brightness", "--grid=fp16,e2m1", "--opt=adam"]
    printed = run(*flags, "--batch-size=16", *TWO_WORKERS, "--out=out").out
    baseline, half, narrow = (float(row["mae"]) for row in results("out"))
    assert "mean error" in printed
    assert "top1" not in results("out")[0]
    assert baseline == pytest.approx(half, abs=0.002)
    assert baseline < 0.05 < narrow

    # A report runs no plugin, and still has the figures.
    report = start("report", "out", "--out=report")
    _, messages = report.communicate()
    assert messages == ""
    assert report.returncode == 0
    assert Path("report/report.csv").read_text() == Path("out/results.csv").read_text()


def test_a_task_trains_in_each_format_and_its_weights_load(run, results):
    flags = ["--plugins=brightness_task", "--task=brightness", "--grid=fp16", "--opt=adam"]
    run(*flags, "--mode=train", "--out=trained")
    run(*flags, "--checkpoint", next(Path("trained/weights").glob("*fp16*")))
    assert results()[1]["mae"] == results("trained")[1]["mae"]


def test_a_task_is_explained_and_searched_though_its_outputs_overflow(study, cli, results):
    flags = ["--plugins=brightness_task", "--task=brightness", "--opt=adam", "--batch-size=16"]
    assert "Remedy:" in study("explain", "mlp", *flags, "--grid=e2m1/fp32").out
    study("search", "mlp", *flags, "--grid=e2m1/fp32,int8", "--max-drop=0.01", "--out=found")
    cli("run", "found/best.yaml", "--out=found")
    baseline, best = (float(row["mae"]) for row in results("found"))
    assert best < baseline + 0.02


def test_an_edited_plugin_is_another_record(cli, small_data):
    command = [sys.executable, "-m", "mpbench", "run", "--models=mlp", "--data", small_data]
    for text in ("# one", "# another"):
        Path("mine.py").write_text(text)
        done = subprocess.run([*command, "--grid=fp32", "--plugins=mine"], capture_output=True)
        assert b"1 cells computed" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"plugins": "no_such_module"}, "--plugins: cannot import the plugin 'no_such_module'"),
        ({"plugins": "pruning_transform", "grid": "fp16+prun"}, "did you mean 'prune'"),
        ({"plugins": "./mine.py"}, "named as a module, such as 'mine'"),
        ({"recipes": {"mine": {"spec": "e4m2/fp16+prune"}}}, "goes only in a grid"),
        ({"task": "clasification"}, "--task: .*did you mean 'classification'"),
    ],
)
def test_an_unknown_name_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        load_config(None, flags)


def test_a_plus_in_a_number_is_no_step():
    (_, entry) = entries_of(load_config(None, {"grid": "int8:range0..1e+2"}))
    assert entry.columns.operands == "int8:range0.0..100.0"


def test_what_a_key_could_not_cover_is_refused():
    @dataclass(frozen=True)
    class Mask(mpbench.Transform):
        mask: torch.Tensor

    with pytest.raises(InputError, match="not a Tensor"):
        mpbench.register_transform("mask", Mask(torch.ones(3)))
    load_config(None, {"plugins": "pruning_transform"})
    with pytest.raises(InputError, match="already a transform 'prune'"):
        mpbench.register_transform("prune", mpbench.Transform())


def test_an_attribute_that_is_no_field_is_refused():
    class Scale(mpbench.Transform):
        def __init__(self, factor):
            self.factor = factor

    with pytest.raises(InputError, match="would miss 'factor'"):
        mpbench.register_transform("scale", Scale(2))


@pytest.fixture
def tasks(monkeypatch):
    """Takes back the tasks that a test registers."""
    monkeypatch.setattr(registry, "_TASKS", dict(registry._TASKS))
    monkeypatch.setattr(registry, "_FINGERPRINTS", dict(registry._FINGERPRINTS))
    return registry._TASKS


def brightness_with(**attributes):
    task = Brightness()
    vars(task).update(attributes)
    return task


def test_a_tasks_attributes_are_in_the_key(run, tasks):
    for gain, computed in ((1, "1 cells computed"), (1, "0 cells"), (50, "1 cells computed")):
        tasks.pop("gain", None)
        mpbench.register_task("gain", brightness_with(gain=gain))
        assert computed in run("--task=gain", "--grid=fp32", "--epochs=1").err


class Careless(Brightness):
    def __init__(self, scores):
        self.scores = scores

    def score(self, outputs, targets):
        return self.scores


@pytest.mark.parametrize(
    ("task", "status", "message"),
    [
        (brightness_with(metrics=(mpbench.Metric("slowdown", ""),)), 2, "name of a column"),
        (Careless(0.5), 1, "Careless.score must return a dict"),
        (Careless({"mae": 0.5}), 1, "must give 'mae' one value for each"),
        (Careless({"error": torch.ones(16).numpy()}), 1, "gave nothing for 'mae'"),
    ],
)
def test_a_mistake_in_a_task_is_named(run, tasks, task, status, message):
    mpbench.register_task("mistaken", task)
    flags = ["--task=mistaken", "--grid=fp32", "--epochs=1", "--limit=16", "--batch-size=16"]
    printed = run(*flags, status=status)
    assert message in " ".join((printed.out + printed.err).split())


def test_metrics_must_be_a_tuple():
    with pytest.raises(InputError, match="needs a tuple of Metric"):
        mpbench.register_task("lone", brightness_with(metrics=mpbench.Metric("mae", "")))
