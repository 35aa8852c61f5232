"""Text and tables fit the terminal, and break where a reader would break them."""

import io

from rich.console import Console

from mpbench.report.terminal import Grid, print_grid, print_pivot, say_message, say_wrapped

MODEL = "timm:mobilenetv4_conv_small.e2400_r224_in1k"


def lines_of(printer, *arguments, width=80, is_terminal=False):
    file = io.StringIO()
    printer(Console(file=file, width=width, force_terminal=is_terminal), *arguments)
    return file.getvalue().splitlines()


def test_a_path_is_never_broken():
    path = "mpbench-runs/" * 9
    assert lines_of(say_wrapped, f"Saved {path} for you.") == ["Saved", path, "for you."]


def test_a_message_wraps_on_a_terminal_and_not_in_a_log():
    assert len(lines_of(say_message, "word " * 20)) == 1
    assert len(lines_of(say_message, "word " * 20, is_terminal=True)) == 2


def test_a_long_name_breaks_after_its_punctuation():
    _, _, *lines = lines_of(print_grid, Grid(["model", "n"], [[MODEL, "1"]], labels=1), width=27)
    assert [line.split()[0] for line in lines] == [
        "timm:mobilenetv4_conv_",
        "small.e2400_r224_in1k",
    ]


def test_a_pivot_has_several_long_names_side_by_side():
    grid = Grid(["top-1", *[MODEL] * 8], [["e4m3fn:scaled/h100", *["71.07"] * 8]], labels=1)
    lines = lines_of(print_pivot, grid)
    assert max(map(len, lines)) <= 80
    assert [line.count("71.07") for line in lines if line.startswith("e4m3fn")] == [4, 4]
