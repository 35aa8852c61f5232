"""`mpbench accumulators`, the suites that it writes, and its part of a report."""

import tarfile
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from rich.console import Console
from torch import nn

import mpbench
from mpbench.analysis import sizing
from mpbench.analysis.editing import conversion_of
from mpbench.analysis.findings import read_findings
from mpbench.analysis.probe import Probe, routes_of
from mpbench.analysis.resizing import with_sums_to_size, with_widths
from mpbench.conversion.audit import audit
from mpbench.report.progress import ProgressDisplay
from mpbench.suite.config import load_config
from mpbench.suite.entries import entries_of
from mpbench.suite.plan import Run
from mpbench.transforms.base import Context

OUT = Path("mpbench-runs/default")


@pytest.fixture
def size(study):
    """Sizes `mlp` on all of 24 samples, and returns the output, the finding and the suite."""

    def size(grid, *flags):
        few = "--limit=24", "--samples=24", "--calibration-samples=32"
        printed = study("accumulators", "mlp", "--grid", grid, *few, *flags)
        (finding,) = read_findings(OUT)
        (suite,) = (OUT / "accumulators").iterdir()
        return printed.out, finding, suite

    return size


def logits_of_recipes(suite):
    run = Run.check_for_study(load_config(str(suite), {"device": "cpu"}), models_by_flag=False)
    probe = Probe(run.group(0, ProgressDisplay(Console(quiet=True))))
    (samples,) = probe.group.images.scoring_sets(calibrates=True)
    entries = probe.group.plan.entries[1:]
    logits = {}
    for entry in entries:
        batches = probe.batches(probe.build_model(entry, samples), samples)
        logits[entry.label] = torch.cat([outputs for outputs, _ in batches])
    return logits


def rules_of(suite, recipe):
    return yaml.safe_load(suite.read_text())["recipes"][recipe]["layer"]


@pytest.mark.parametrize(
    ("grid", "flags", "written"),
    [
        ("w8a8", ["--calibration=percentile", "--percentile=99"], "int8@uint8/int{}"),
        ("int8/int32:wrap", ["--data-dtype=uint8"], "int8/int{}:wrap"),
        ("w8a8/int32:requant", [], "int8@uint8/int{}:requant"),
    ],
)
def test_the_new_widths_give_the_logits_of_int32(size, grid, flags, written):
    printed, finding, suite = size(grid, *flags)
    assert ("sized as if with /int32" in " ".join(printed.split())) == (grid == "w8a8")
    assert all(layer.observed_width < layer.safe_width < 32 for layer in finding.layers)
    assert all(layer.from_weights for layer in finding.layers)
    for recipe in ("safe", "observed"):
        widths = {layer.name: getattr(layer, f"{recipe}_width") for layer in finding.layers}
        assert rules_of(suite, recipe) == {name: written.format(widths[name]) for name in widths}
    logits = logits_of_recipes(suite)
    assert logits["safe"].equal(logits["original"])
    assert logits["observed"].equal(logits["original"])

    first = finding.layers[0]
    document = yaml.safe_load(suite.read_text())
    document["recipes"]["observed"]["layer"][first.name] = written.format(first.observed_width - 1)
    Path("narrower.yaml").write_text(yaml.safe_dump(document))
    assert not logits_of_recipes("narrower.yaml")["observed"].equal(logits["original"])


def test_the_suite_runs_from_any_folder_and_the_report_has_the_finding(size, cli, monkeypatch):
    printed, finding, suite = size("int8/int14")
    table = printed[printed.index("\nlayer") : printed.index("\nSaved")]
    assert max(map(len, table.splitlines())) <= 80
    assert finding.layers[0].overflows > 0
    out, suite = OUT.resolve(), suite.resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "observed" in cli("run", suite, "--device=cpu").out

    texts = [
        cli("report", out, "--write=md,html").out,
        *((out / f"report.{end}").read_text() for end in ("md", "html")),
    ]
    for text in texts:
        assert "Accumulators: mlp in int8/int14" in text
        assert f"{finding.layers[0].overflows:,}" in text
        assert "made on other" not in text
    assert "The width of each layer" in texts[-1]


def test_a_refitted_model_is_safe_at_the_suites_widths(size, cli, monkeypatch):
    measure = sizing.measure_accumulators

    def as_if_the_first_fit_needed_less(model, batches):
        monkeypatch.setattr(sizing, "measure_accumulators", measure)
        found = measure(model, batches)
        layers = [replace(layer, safe_width=layer.safe_width - 2) for layer in found.layers]
        return replace(found, layers=layers)

    monkeypatch.setattr(sizing, "measure_accumulators", as_if_the_first_fit_needed_less)
    printed, finding, suite = size("w4a8+clip+bias")
    assert set(finding.widened) == {layer.name for layer in finding.layers}
    assert "wider sums than the table" in " ".join(printed.split())

    cli("accumulators", suite, "--grid=safe", "--samples=1", "--device=cpu")
    (again,) = [each for each in read_findings(OUT) if "in safe" in each.title]
    assert "+clip+bias" in again.origin.flags
    assert all(layer.safe_width == layer.width for layer in again.layers)


def test_both_models_are_bounded_where_each_half_calibrates_the_other(
    size, cli, validation_only, monkeypatch
):
    size("w8a8")
    (weights,) = (OUT / "weights").glob("*.safetensors")
    measure, bounds = sizing.measure_accumulators, []

    def noting(model, batches):
        found = measure(model, batches)
        bounds.append(found.layers[0].worst)
        return found

    monkeypatch.setattr(sizing, "measure_accumulators", noting)
    model = "--models=mlp", "--checkpoint", weights, "--data", validation_only, "--device=cpu"
    cli("accumulators", *model, "--grid=w4a8+gptq", "--samples=5", "--out=halves")
    (finding,) = read_findings(Path("halves"))
    (first_low, first_high), (second_low, second_high) = bounds[:2]
    assert bounds[0] != bounds[1]
    assert finding.layers[0].worst == (min(first_low, second_low), max(first_high, second_high))
    assert finding.samples == 5


def test_a_layer_that_needs_more_than_int32_is_not_called_safe(size):
    printed, finding, suite = size("int16")
    assert finding.unsafe == [layer.name for layer in finding.layers]
    assert "may still overflow" in " ".join(printed.split())
    assert set(rules_of(suite, "safe").values()) == {"int16/int32"}


def test_a_float_sum_gets_exponent_bits_and_a_rule_is_kept(size):
    printed, finding, suite = size("e4m3fn:scaled/fp16", "--layer=last=fp16/fp32")
    first = finding.layers[0]
    assert first.overflows > 0
    assert first.width == 5 < first.observed_width <= first.safe_width
    assert rules_of(suite, "safe")[first.name] == f"e4m3fn:scaled/e{first.safe_width}m10"
    (last,) = finding.left_out
    assert rules_of(suite, "safe")[last] == "e5m10/fp32"
    assert "Not sized, since PyTorch adds" in printed


def test_other_rules_get_another_suite_and_a_replaced_suite_is_named(study):
    def size(*flags):
        return study("accumulators", "mlp", "--grid=int8", "--limit=8", "--epochs=1", *flags).err

    assert "replace" not in size() + size() + size("--layer=last=int4")
    assert len(list((OUT / "accumulators").iterdir())) == 2
    assert "mlp-int8.yaml held other widths or settings" in size("--calibration=minmax")


def test_a_pattern_of_shards_is_found_from_any_folder(cli, validation_only, monkeypatch):
    home = validation_only.with_name("home [1]")
    home.mkdir()
    monkeypatch.chdir(home)
    with tarfile.open("val-0.tar", "w") as shard:
        for image in sorted(validation_only.glob("*/*.png"))[::5]:
            image.with_suffix(".cls").write_text(image.parent.name)
            for path in image, image.with_suffix(".cls"):
                shard.add(path, path.name)
    model = "--models=helpers:Residual", "--pretrained", "--allow-chance", "--device=cpu"
    cli("accumulators", *model, "--data=val-*.tar", "--grid=int8")
    (suite,) = (home / OUT / "accumulators").iterdir()
    monkeypatch.chdir(validation_only)
    assert "Evaluated on 20 samples" in cli("run", suite, "--device=cpu").out


def test_a_file_of_the_users_is_not_replaced(study):
    path = OUT / "accumulators" / "mlp-int8.yaml"
    path.parent.mkdir(parents=True)
    path.write_text("grid: [fp16]\n")
    assert "would be overwritten" in study("accumulators", "mlp", "--grid=int8", status=2).err
    assert path.read_text() == "grid: [fp16]\n"


class Outer(nn.Module):
    """Multiplies by itself, around layers that do too."""

    def __init__(self, names):
        super().__init__()
        self.inner = nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = nn.functional.linear(self.inner(x), self.weight)
        return (x @ x.T @ x).softmax(1)


def test_each_rule_reaches_its_own_layer_and_changes_only_the_sum():
    names = ["a*", "ab", "a:c", "a_c", "[a]", "a", "kept", "floats"]
    model = nn.Sequential(OrderedDict(last=Outer(names), first=nn.Linear(4, 4)))
    rules = ["*.kept=fp32", "*.floats=weight=e4m3", "*.ab=int4,output=e5m2", "op:softmax=e8m23"]
    _, entry = entries_of(load_config(None, {"grid": "int8", "layer": rules}))
    entry = with_sums_to_size(entry)
    x = torch.randn(3, 4)

    def converted(entry):
        return conversion_of(entry).apply(model, Context(x))

    before = routes_of(converted(entry))
    sized = [(f"last.inner.{name}", "linear") for name in names[:-2]]
    sized += [("last", "linear"), ("last", "matmul"), ("first", "linear")]
    widths = {key: 10 + number for number, key in enumerate(sized)}
    counted = audit(mpbench.convert(model, "fp32"), x)
    after = routes_of(converted(with_widths(entry, converted(entry), counted, widths)))
    for (name, kind), width in widths.items():
        assert str(after[name][kind]) == str(before[name][kind]).replace("int32", f"int{width}")
        assert after[name][kind].forward.sum.bits == width
    assert "linear" not in after["last.inner.kept"]
    assert str(after["last.inner.floats"]["linear"]) == "int8,weight=e4m3"
    assert after["last"]["softmax"] == before["last"]["softmax"]
