"""`mpbench.explain`, `search` and `accumulators`."""

from pathlib import Path

import pytest
import torch
from studies import unwrapped
from torch.nn.functional import l1_loss
from user_objects import classified_by, measured_by, small_cnn

import mpbench
from mpbench.analysis.findings import read_findings
from mpbench.errors import InputError

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder

PNG = b"\x89PNG"


def overflowing(outputs):
    """Its first layer's outputs pass 448, which is the most that e4m3fn holds."""
    model = small_cnn(outputs).eval()
    with torch.no_grad():
        model[0].weight *= 1000
        model[1].running_var *= 1e6
    return model


@pytest.fixture(params=["top1", "l1_loss"])
def given(request):
    """The keywords of a classifier or of a regression, and the name of its metric."""
    model = overflowing(4)
    if request.param == "top1":
        keys = {"data": classified_by(model)}
    else:
        keys = {"data": measured_by(model), "metric": l1_loss}
    return keys | {"models": {"<mine>": model}, "progress": False}, request.param


def test_explain_finds_the_layer_and_a_remedy_that_run_repeats(given, cli):
    keys, metric = given
    findings = mpbench.explain(grid="e4m3fn", **keys)
    worst = findings.to_frame().iloc[0]
    assert (worst.model, worst.format, worst.layer) == ("<mine>", "e4m3fn", "0")
    frame = mpbench.run(**keys, **findings.keywords)
    assert frame[metric][1] == pytest.approx(findings.finding.remedy.score, rel=1e-6)
    assert abs(frame[f"{metric}_diff"][1]) < {"top1": 11, "l1_loss": 0.05}[metric]

    assert "grid=[" in str(findings)
    assert "--grid" not in str(findings)
    assert "&lt;mine&gt;" in findings._repr_html_()
    assert findings.plot()._repr_png_().startswith(PNG)
    assert "<mine> in e4m3fn" in cli("report", "mpbench-runs/default", "--write=md,html").out


def test_search_keeps_the_metric_and_its_suite_runs(given, cli):
    keys, metric = given
    max_drop = {"top1": 20, "l1_loss": 0.05}[metric]
    best = mpbench.search(grid=["e4m3fn", "fp16"], max_drop=max_drop, **keys)
    choices = best.to_frame().set_index("choice")
    assert choices.verdict["e4m3fn"] == "too lossy"
    assert choices["drop"][choices.best].item() <= max_drop
    frame = mpbench.run(**keys, **best.keywords)
    assert abs(frame[f"{metric}_diff"][1]) < 2 * max_drop
    assert mpbench.run(best.suite_path, **keys)[metric].equals(frame[metric])
    assert "Best: " in str(best)
    assert "Best: " in cli("report", "mpbench-runs/default", "--write=html").out
    assert best.plot()._repr_png_().startswith(PNG)


def test_accumulators_gives_widths_that_run_takes(given):
    keys, metric = given
    findings = mpbench.accumulators(grid=["int8", "int4"], samples=8, **keys)
    layers = findings.to_frame()
    assert list(layers.format) == ["int8", "int8", "int4", "int4"]
    assert (layers.observed_width <= layers.safe_width).all()
    with pytest.raises(InputError, match=r"findings\[0\]"):
        findings.keywords  # noqa: B018
    frame = mpbench.run(**keys, **findings[0].keywords).set_index("format")
    assert frame[metric]["safe"] == frame[metric]["original"]
    assert findings.plot()._repr_png_().startswith(PNG)


def test_names_give_the_commands_finding(study, small_data, no_remedies):
    printed = study("explain", "mlp", "--grid=e5m2", "--epochs=1", "--limit=20").out
    keys = {"grid": "e5m2", "epochs": 1, "limit": 20, "device": "cpu", "progress": False}
    findings = mpbench.explain(models="mlp", data=small_data, **keys)
    assert list(read_findings(Path("mpbench-runs/default"))) == [findings.finding]
    assert "--grid e5m2" in unwrapped(printed)
    assert "grid=['e5m2']" in unwrapped(str(findings))


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        ("explain", {"grid": "fp32"}, "nothing to explain"),
        ("explain", {"samples": 0}, "samples is a whole number"),
        ("explain", {"jobs": 2}, "takes no jobs="),
        ("search", {"max_drop": "1"}, "max_drop"),
        ("search", {"max_drop": -1}, "max_drop"),
        ("search", {"cost": "byte"}, "bytes"),
        ("search", {"metric": torch.nn.CrossEntropyLoss()}, "give `max_drop`"),
        ("accumulators", {"max_drop": 1}, "no keyword 'max_drop'"),
    ],
)
def test_bad_input_is_refused_in_keywords(function, keys, message):
    model = small_cnn()
    keys = {"models": model, "data": classified_by(model), "grid": ["e5m2", "fp16"]} | keys
    with pytest.raises(InputError, match=message) as refusal:
        getattr(mpbench, function)(**keys)
    assert "--" not in str(refusal.value)
