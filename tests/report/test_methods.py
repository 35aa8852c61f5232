"""What tables say of direct casts, of `+ptq`, and of rounded gradients."""

import json
import shutil
from pathlib import Path

import pytest

from mpbench.migrations.records import record_from_version_1

RELEASED_RUN = Path(__file__).parents[1] / "fixtures" / "released" / "run"


def words(text):
    return " ".join(text.split())


def test_direct_casts_get_a_sentence_and_no_column(run, results):
    table = words(run("--grid=int8,int2,e2m1,e2m5", "--epochs=2", "--calibration=minmax").out)
    assert [row["method"] for row in results()] == ["", *["direct cast"] * 4]
    assert "Every format is a direct cast" in table
    assert "method" not in table
    # int8 loses nothing, and the floats have no scales.
    assert "what is lost in int2: add +ptq in the grid, as in int2+ptq." in table
    assert "gradients" not in table


def test_a_narrow_integer_sum_is_pointed_to_accumulators_and_not_to_ptq(run):
    table = words(run("--grid=int8/int12", "--epochs=2", "--calibration=minmax").out)
    assert "The sums may overflow in int8/int12: mpbench accumulators" in table
    assert "+ptq" not in table


def test_an_empty_energy_names_the_missing_figure(run):
    table = words(run("--grid=bf16/fp32", "--epochs=2").out)
    assert "empty in bf16/fp32: the energy table has no figure for a multiplication in" in table


def test_rows_that_differ_get_a_column_in_every_kind_of_table(run, cli, results):
    plugin = ("--plugins=pruning_transform", "--epochs=1")
    table = words(run("--grid=int8,int8+prune", *plugin).out)
    assert [row["method"] for row in results()] == ["", "direct cast", "prune"]
    assert "int8 direct" in table
    assert "int8+prune prune" in table
    rows = {"md": "| int8 | direct |", "tex": "int8 & direct &", "html": "<td>direct</td>"}
    cli("report", "mpbench-runs/default", "--out=shown")
    for suffix, row in rows.items():
        assert row in Path(f"shown/report.{suffix}").read_text()
    assert (
        "int8: direct cast"
        in cli("report", "mpbench-runs/default", "--pivot=top1", "--write=none").out
    )


def test_training_says_which_formats_round_their_gradients(run, results):
    flags = ("--mode=train", "--epochs=1", "--grid=int8,native-bf16")
    table = words(run(*flags).out)
    assert {row["method"] for row in results()} == {"trained"}
    assert "int8: gradients are rounded too; --backward fp32 keeps them in float32." in table
    assert "direct cast" not in table
    assert "gradients" not in run(*flags, "--backward=fp32").out


def test_released_records_are_direct_casts(cli):
    shutil.copytree(RELEASED_RUN, "old")
    cli("report", "old", "--out=shown")
    (section,) = json.loads(Path("shown/report.json").read_text())["sections"]
    assert [row["method"] for row in section["rows"]] == [None, *["direct cast"] * 3]


@pytest.mark.parametrize(("start", "method"), [(64, "trained"), (32, "fine-tuned")])
def test_released_training_is_told_from_fine_tuning(start, method):
    record = json.loads(next((RELEASED_RUN / "records").iterdir()).read_text())
    # The first 64 digits are the digest of no weights at all.
    weights = record["identity"]["weights"][:start].ljust(64, "0")
    record["identity"] |= {"training": {"data": "0"}, "weights": weights}
    assert record_from_version_1(record)["measurements"]["method"] == method


def test_a_loss_with_no_obvious_remedy_is_pointed_to_explain(run):
    table = words(run("--grid=fp16,e2m1fn", "--epochs=2").out)
    assert table.count("Next:") == 1
    assert "Next: To find why mlp loses accuracy in e2m1fn" in table
    assert "Next:" not in run("--grid=fp16", "--epochs=2").out


def test_the_legend_has_the_columns_and_marks_that_are_shown_and_no_others(cli):
    def terms(*flags):
        printed = cli("report", RELEASED_RUN, "--write=none", *flags).out
        legend = printed.split("\n\n")[1]
        return [line.split("  ")[0] for line in legend.splitlines() if not line.startswith(" ")]

    columns = ["top-1", "95% ±", "vs fp32", "top-5", "agree", "samples/s", "slowdown"]
    assert terms() == [*columns, "~", "?"]
    assert terms("--pivot=top1_diff") == ["vs fp32", "~"]
    assert terms("--pivot=top1") == ["top-1", "~"]
