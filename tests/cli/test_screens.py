"""Each command's screen fits 80 columns, and defines the columns that it shows."""

import re

import pytest


@pytest.mark.parametrize(
    ("command", "terms"),
    [
        ("run --dry-run", "cell seed time"),
        ("run --show-layers", "layer type operators arithmetic MACs"),
        ("vectors", "folder input output"),
        ("export", "mean std"),
        ("accumulators", "terms largest bound seen safe spec overflows"),
    ],
)
def test_a_screen_fits_and_defines_its_terms(command, terms, cli, small_data):
    flags = ["--models=mlp", "--data", small_data, "--epochs=1", "--device=cpu"]
    printed = cli(*command.split(), *flags, "--grid=w8a8/int24:requant").out
    assert all(len(line) <= 80 or " " not in line for line in printed.splitlines())
    for term in terms.split():
        assert re.search(f"(?m)^{term}  +[A-Z][a-z]* [a-z]", printed), term


def test_a_grid_with_no_layers_to_show_says_so(run):
    assert "no layers to show" in run("--grid=fp32", "--show-layers").out
