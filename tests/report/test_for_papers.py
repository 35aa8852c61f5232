"""A report's opening, methods, figures and LaTeX fragments."""

import re
import subprocess
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from conftest import RELEASED_RUN
from helpers import has_booktabs
from PIL import Image

from mpbench.formats.costs import MeanBits
from mpbench.report.contents import Report, file_names
from mpbench.report.drawing import shared_style
from mpbench.report.latex import fragments
from mpbench.report.sections import read_sections
from mpbench.suite.records import Measurements
from mpbench.suite.store import Store
from mpbench.training.schedule import Schedule


def report_of(*results):
    """Makes a report of (model, format, operand bits, sum bits, gap, p-value, status)."""
    section = read_sections([Store(RELEASED_RUN)])[0]
    like = section.rows[0]
    rows = [
        replace(
            like,
            cell=replace(like.cell, model=model, format=name),
            bits=MeanBits(1, bits, bits, sum_bits, bits + sum_bits),
            figures={"top1": 80 + gap, "top1_diff": gap, "p_value": p_value},
            status=status,
        )
        for model, name, bits, sum_bits, gap, p_value, status in results
    ]
    return Report([replace(section, rows=rows)], [])


def test_the_cheapest_format_holds_its_accuracy():
    (chapter,) = report_of(
        ("a", "fp32", 32, 32, 0, None, "ok"),
        ("a", "lossy", 4, 16, -9, 0.001, "ok"),
        ("a", "diverged", 5, 16, -1, 0.5, "diverged"),
        ("a", "wide sum", 8, 32, 0, 1, "ok"),
        ("a", "scaled", 8.01, 28, -1, 0.3, "ok"),
        ("a", "half", 16, 16, 0, 1, "ok"),
        ("b", "better", 8, 32, 4, 0.01, "ok"),
        ("c", "fp32", 32, 32, 0, None, "ok"),
        ("c", "lossy", 4, 16, -9, 0.001, "ok"),
    ).chapters
    choices = [(row[0], row[1], row[-1]) for row in chapter.cheapest.rows]
    assert choices == [("a", "scaled", "half"), ("b", "better", "better"), ("c", "none", "")]
    assert "1 of the 9 results diverged" in chapter.opening


def test_equal_results_each_get_a_point_and_a_name():
    names = [f"int{bits}" for bits in range(20)]
    report = report_of(*(("a", name, 8, 32, -1, 0.5, "ok") for name in names))
    for plot in report.plots[:2]:
        with shared_style():
            figure = plot.draw()
            figure.draw_without_rendering()
            axes = figure.axes[0]
            labels = [*axes.texts, *axes.get_yticklabels()]
            boxes = [label.get_window_extent() for label in labels]
        assert set(names) <= {label.get_text() for label in labels}
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert len({tuple(point) for point in axes.lines[0].get_xydata()}) == len(names)


def test_a_table_that_outgrows_a_page_goes_on_and_loses_nothing():
    results = [(f"m{i}", f"f{j}", 8, 32, -1, 0.5, "ok") for i in range(13) for j in range(3)]
    texts = fragments(report_of(*results))
    for ending in ("-by-model", "-results"):
        (text,) = (text for name, text in texts.items() if name.endswith(ending))
        assert text.count(r"\toprule") == text.count(r"\caption{") == 2
        assert text.count("79.00") == len(results)


def test_a_paper_marks_a_result_within_noise_with_a_dagger():
    report = report_of(("a", "close", 8, 32, -1, 0.5, "ok"), ("a", "lossy", 4, 16, -9, 0.001, "ok"))
    tables = [text for name, text in fragments(report).items() if not name.endswith("-methods")]
    cheapest, by_model, results = tables
    assert r"79.00\rlap{$^\dagger$}" in by_model
    assert r"71.00 \\" in by_model
    for table in (cheapest, results):
        assert r"{$-$}1.00\rlap{$^\dagger$}" in table
    for table in tables:
        assert r"$^\dagger$" in re.search(r"\\caption.*", table)[0]
        assert r"\sim" not in table


def test_sections_on_other_samples_of_one_data_set_are_told_apart():
    (section,) = report_of(("a", "int8", 8, 32, 0, 1, "ok")).sections
    rows = [replace(row, cell=replace(row.cell, sample_id="0ther")) for row in section.rows]
    first, second = Report([section, replace(section, rows=rows)], []).chapters
    assert first.name != second.name
    assert first.title.endswith(f"(samples {section.rows[0].cell.sample_id})")
    assert second.title.endswith("(samples 0ther)")


def test_no_two_files_share_a_name():
    texts = ["../A b", "a-b", "a b 2", "雪", "雨"]
    assert file_names(texts) == ["a-b", "a-b--2", "a-b-2", "data", "data--2"]


def test_the_methods_come_from_the_records(run, small_data):
    run("--grid=e4m3fn/fp16,int8", "--calibration-samples=16", "--img-size=20", "--out=out")
    (section,) = read_sections([Store(Path("out"))])
    old = {"mpbench": "0.0.7", "torch": "1.2"}
    rows = [replace(row, identity=replace(row.identity, machine=old)) for row in section.rows]
    (chapter,) = Report([replace(section, rows=rows)], []).chapters
    assert chapter.title == f"{Path(small_data).name}, 100 samples"
    for words in (
        "In e4m3fn/fp16, the operands were e4m3fn, the products exact and the sums e5m10.",
        "1x20x20 images",
        "Calibration: for int8, mse on 16 training samples.",
        "mpbench 0.0.7 and PyTorch 1.2.",
    ):
        assert words in chapter.methods


@pytest.mark.parametrize("kind", ["pdf", "svg", "png", "tex"])
def test_a_figure_or_a_fragment_replaces_only_its_own(kind, cli):
    flags = ["report", RELEASED_RUN, "--out=paper", "--where=format=fp32", f"--write={kind}"]
    cli(*flags)
    cli(*flags)
    *others, mine = sorted(Path("paper").glob(f"*/*.{kind}"))
    if kind in ("pdf", "png"):
        Image.new("RGB", (4, 4)).save(mine)
    else:
        mine.write_text(mine.read_text().partition("\n")[2])
    contents = mine.read_bytes()
    others[0].unlink()
    assert f"{mine.name} is not a" in cli(*flags, status=2).err
    assert mine.read_bytes() == contents
    assert not others[0].exists()


def changed(report, change):
    """Gives a report of one section, with `change` applied to each row."""
    (section,) = report.sections
    return Report([replace(section, rows=list(map(change, section.rows)))], [])


def test_the_notes_on_many_models_and_formats_leave_no_name_in_doubt():
    def with_exceptions(row):
        method = "ptq" if row.cell.format == "f0" else "direct cast"
        inputs = replace(row.inputs, crop_pct=0.5 if row.cell.model == "m7" else 1)
        return replace(row, inputs=inputs, measurements=replace(row.measurements, method=method))

    results = [(f"m{i}", f"f{j}", 8, 32, -1, 0.5, "ok") for i in range(8) for j in range(20)]
    (chapter,) = changed(report_of(*results), with_exceptions).chapters
    notes = " ".join(chapter.captions)
    assert "m7: 1x28x28 images, centre crop 50.0%" in notes
    assert "Every other model: 1x28x28 images, mean" in notes
    assert "Every format but f0 is a direct cast" in notes


def test_a_failed_first_seed_does_not_hide_what_the_others_measured():
    def measured(row):
        if row.status == "failed":
            return replace(row, bits=None, figures={}, measurements=Measurements())
        measurements = replace(row.measurements, calibration="mse on 16 samples")
        return replace(row, cell=replace(row.cell, seed=1), measurements=measurements)

    seeds = [("a", "int8", 8, 32, 0, 1, status) for status in ("failed", "ok")]
    (chapter,) = changed(report_of(*seeds), measured).chapters
    assert "Calibration: mse on 16 samples." in chapter.methods


@pytest.mark.parametrize("opt", ["sgd", "adamw"])
def test_the_methods_give_the_learning_rate_that_was_used(opt, run, monkeypatch):
    rates = []
    make_optimizer = Schedule.optimizer

    def watched(schedule, weights):
        rates.append(schedule.lr)
        return make_optimizer(schedule, weights)

    def check(*flags, models="mlp"):
        flags = ["--grid=fp32", "--epochs=1", f"--opt={opt}", "--allow-chance", *flags]
        run("--out=out", *flags, models=models)
        assert f"peak learning rate {rates[-1]:g}," in Path("out/results.md").read_text()

    monkeypatch.setattr(Schedule, "optimizer", watched)
    check()
    (weights,) = Path("out/weights").iterdir()
    check("--mode=train")
    check("--mode=train", "--checkpoint", weights)
    check("--lr=0.003")
    check(models="helpers:Residual")
    assert len(set(rates)) == 3


@pytest.mark.skipif(not has_booktabs(), reason="needs Debian's texlive-latex-recommended")
@pytest.mark.parametrize(("models", "formats"), [(8, 36), (36, 1)])
def test_long_names_stay_within_a_papers_page(models, formats, tmp_path):
    model = "timm:mobilenetv4_conv_small.e2400_r224_in1k"
    spec = "e4m3fn:scaled@e5m2:scaled/unit:terms32:bits13:promote128"
    names = [spec, *(f"f{number}" for number in range(1, formats))]
    results = [(f"{model}{i}", name, 8, 32, -1, 0.5, "ok") for i in range(models) for name in names]

    def with_own_sum(row):
        arithmetic = replace(row.cell.arithmetic, sum=spec if row.cell.format == spec else "fp16")
        return replace(row, cell=replace(row.cell, arithmetic=arithmetic))

    texts = fragments(changed(report_of(*results), with_own_sum)).values()
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([preamble, *texts, r"\end{document}"]))
    flags = ["-no-shell-escape", "-halt-on-error", "-interaction=batchmode"]
    subprocess.run(["pdflatex", *flags, "paper"], cwd=tmp_path, capture_output=True, check=True)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert re.findall("Overfull.*|Float too large.*", log) == []
