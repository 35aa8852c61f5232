"""The manual's page on Python, and the example notebook."""

import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from studies import unwrapped

ROOT = Path(__file__).parents[2]


@pytest.mark.usefixtures("cli")  # for its empty folder
def test_the_manuals_examples_run(capsys):
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
        assert set(names["frame"].status) == {"ok"}
    printed = unwrapped(capsys.readouterr().out)
    for text in "top1_diff", "lower mae is better", "Sequential in e5m2", "safe_width":
        assert text in printed


def test_the_notebook_runs_and_shows_its_tables_as_html(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    def shown_by(source):
        (cell,) = (cell for cell in notebook.cells if source in cell.source)
        return cell.outputs[-1].data

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {output.output_type for output in outputs} == {"display_data", "execute_result"}
    assert not any("<progress" in output.data.get("text/html", "") for output in outputs)
    table = shown_by('mpbench.run(grid=["fp16"')
    assert re.search("<td[^>]*>e4m3fn/fp16</td>", table["text/html"])
    assert "5 cells computed" in table["text/plain"]
    assert "Remedy: " in shown_by("mpbench.explain(")["text/html"]
    assert "image/png" in shown_by("findings.plot()")
    assert "Best: " in shown_by("mpbench.search(")["text/html"]
