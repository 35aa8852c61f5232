"""What `--help` shows."""

import shlex

import pytest
import typer

from mpbench.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_the_terminal_and_ends_with_examples_that_parse(name, cli):
    text = cli(name, "--help").out
    assert max(map(len, text.splitlines())) <= 80
    heading, *examples = text.split("\n\n")[-1].splitlines()
    assert heading.startswith("Example")
    assert examples
    for example in examples:
        program, command, *arguments = shlex.split(example)
        assert (program, command) == ("mpbench", name)
        COMMANDS[name].make_context(name, arguments)


def test_options_stand_under_their_topics(cli):
    def sections(command):
        return dict(part.partition(":\n")[::2] for part in cli(command, "--help").out.split("\n\n"))

    assert "--grid" in sections("run")["What to run"]
    assert "--epochs" in sections("run")["Training"]
    assert "--dry-run" in sections("run")["Options"]
    assert "--out FILE" in sections("export")["Options"]
