"""The throughput columns of a suite, and their mark."""

import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from conftest import RELEASED_RUN
from helpers import accuracy_figures, assert_same_weights
from torch import nn

from mpbench.suite.store import Store
from mpbench.training import timing

OUT = Path("mpbench-runs/default")


def with_dropout(num_classes=10, in_chans=1):
    layers = nn.Conv2d(in_chans, 2, 7, 7), nn.BatchNorm2d(2), nn.Dropout(), nn.AdaptiveAvgPool2d(4)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, num_classes))


@pytest.fixture
def steady_clock(monkeypatch):
    """Makes every timed batch take a second."""
    monkeypatch.setattr(timing, "perf_counter", count().__next__)
    monkeypatch.setattr(timing, "heap_end", lambda: 0)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_turns_change_no_result(mode, run, results, monkeypatch, steady_clock):
    flags = [f"--mode={mode}", "--grid=e5m2:sr", "--epochs=2", "--batch-size=16", "--allow-chance"]
    model = "test_throughput:with_dropout"
    monkeypatch.setattr(timing, "_STEADY_BUDGET", 100)  # a turn after every batch
    run(*flags, "--out=turns", models=model)
    for row in results("turns"):
        assert (row["slowdown"], row["slowdown_spread"], row["noisy"]) == ("1.0", "0.0", "False")

    monkeypatch.setattr(timing, "_STEADY_BUDGET", 0)
    monkeypatch.setattr(timing, "_BUDGET", 0)
    run(*flags, "--out=none", models=model)
    assert [row["noisy"] for row in results("none")] == ["False", "True"]
    assert accuracy_figures(results("turns")) == accuracy_figures(results("none"))
    assert_same_weights("turns", "none")


def set_measurements(**measurements):
    store = Store(OUT)
    of_baseline = {"samples_per_sec": 900.0, "slowdown_spread": 0.0}
    for cell in store.read_cells():
        record = store.reusable_record(cell.key)
        changes = of_baseline if cell.columns.format == "fp32" else measurements
        store.write_record(replace(record, measurements=replace(record.measurements, **changes)))


def test_tables_show_the_paired_figure_and_mark_a_noisy_one(run, cli, results):
    run("--grid=fp16", "--epochs=1", "--allow-chance")
    set_measurements(samples_per_sec=1000.0, slowdown=3.0, slowdown_spread=4.0)
    assert "?" not in cli("report", OUT, "--write=csv").out
    row = results()[1]
    assert (row["samples_per_sec"], row["slowdown"], row["noisy"]) == ("300.0", "3.0", "False")

    set_measurements(slowdown_spread=25.0)
    texts = [cli("report", OUT, "--write=md,html,tex").out]
    texts += [(OUT / f"report.{suffix}").read_text() for suffix in ("md", "html", "tex")]
    for text in texts:
        assert "?300" in text
        assert "?300." not in text
        assert "?3.0" in text
        assert "marks a timing that is too noisy" in text.lower()

    set_measurements(batch_size=8)  # as after memory ran out, so the baseline's row is no guide
    assert "?1,000 " in cli("report", OUT, "--write=csv").out


def test_an_old_record_keeps_its_ratio_and_is_marked(cli, results):
    shutil.copytree(RELEASED_RUN, "old")
    before = [row["slowdown"] for row in results("old")]
    assert "Marks a timing" in cli("report", "old", "--write=csv").out
    assert [(row["slowdown"], row["noisy"]) for row in results("old")] == [
        (slowdown, "True") for slowdown in before
    ]


def test_a_turn_that_runs_out_of_memory_leaves_the_batch_size_alone(run, results, monkeypatch):
    def too_large(_network):
        raise MemoryError

    monkeypatch.setattr("mpbench.suite.baselines.copy_of", too_large)
    monkeypatch.setattr(timing, "_STEADY_BUDGET", 100)
    run("--grid=fp16", "--epochs=1", "--batch-size=16", "--allow-chance")
    row = results()[1]
    assert (row["status"], row["batch_size"], row["noisy"]) == ("ok", "16", "True")
