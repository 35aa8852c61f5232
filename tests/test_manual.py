"""The examples in the README, the tutorial and the guides, and the generated pages.

A page's code blocks run in order, in one folder. A comment on the line before a block can mark it
`slow` or `not run`. A block that starts with a comment naming a file is saved under that name.
"""

import glob
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import write_reference
from helpers import has_booktabs

from mpbench.data.arrays import read_subset

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- (slow|not run)[^\n]*\n)?```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE
)
WEIGHTS = Path("mpbench-runs/default/weights")


@pytest.fixture(params=["quick", pytest.param("whole", marks=pytest.mark.slow)])
def extent(request, monkeypatch):
    """A quick run has only a part of the shipped images, and leaves out the slow blocks."""
    if request.param == "quick":
        data = read_subset()
        part = replace(data, train=data.train.sample(1280, 0), test=data.test.sample(300, 0))
        monkeypatch.setattr("mpbench.data.sources.read_subset", lambda: part)
    return request.param


@pytest.fixture(scope="session")
def trained_weights(tmp_path_factory):
    """Keeps the float32 weights that one page trained, for the next."""
    return tmp_path_factory.mktemp("weights")


def run_shell(script, cli):
    """Runs each command, mpbench's in this process, and returns what the last one printed."""
    printed = ""
    for line in script.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True)
        arguments = [match for word in words for match in glob.glob(word) or [word]]
        if program in ("mpbench", "scripts/mpbench"):
            printed = cli(*arguments).out
        elif program == "pdflatex":
            if has_booktabs():
                subprocess.run([program, *arguments], check=True, stdin=subprocess.DEVNULL)
        else:
            assert program == "scripts/test"  # which is what runs this
    return printed


def words_in(text):
    return set(re.findall(r"[A-Za-z][\w-]*", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.usefixtures("registry")
def test_a_pages_examples_run(page, extent, cli, capsys, monkeypatch, trained_weights):
    monkeypatch.setenv("COLUMNS", "200")  # so that no column is dropped
    (trained_weights / extent).mkdir(exist_ok=True)
    shutil.copytree(trained_weights / extent, WEIGHTS)
    names = {"__name__": "__main__"}
    printed = None
    for mark, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if mark == "not run" or (mark, extent) == ("slow", "quick"):
            printed = None
        elif language == "sh":
            printed = run_shell(code, cli)
        elif language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
        elif language != "text":
            Path(code.split()[1]).write_text(code, encoding="utf-8")
        elif printed is not None:
            # Figures depend on the machine, but a table's headings do not.
            first_line = code.splitlines()[0].partition(":")[0]
            assert words_in(first_line) <= words_in(printed), printed
    assert list(Path().rglob("results.csv"))
    shutil.copytree(WEIGHTS, trained_weights / extent, dirs_exist_ok=True)


@pytest.mark.parametrize("name", write_reference.PAGES)
def test_a_generated_page_is_current(name):
    stored = (write_reference.DOCS / name).read_text(encoding="utf-8")
    assert stored == write_reference.PAGES[name](), "run python scripts/write_reference.py"
