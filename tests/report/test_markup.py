"""Users' names stay text in every kind of report, and the LaTeX and the page work."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import has_booktabs

MARKUP = "=<img src=x onerror=document.title=1>$a_b$\\end{x}|[red]*&%é雪"


# Sorts by top-1 both ways, and leaves what it saw where --dump-dom will show it.
DRIVER = """<script>
const heading = [...document.querySelectorAll("th")].filter(th => th.textContent == "top-1")[1];
const column = () => [...heading.closest("table").tBodies[0].rows].map(r => +r.cells[heading.cellIndex].textContent);
const sorted = [0, 1].map(() => (heading.firstChild.click(), column()));
const seen = {sorted, title: document.title, images: document.images.length, text: document.body.textContent,
  plots: [...document.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect().height),
  unexplained: [...document.querySelectorAll("th:not([title])")].map(th => th.textContent),
  requests: performance.getEntriesByType("resource").length};
document.documentElement.textContent = JSON.stringify(seen);
</script>"""  # noqa: E501


@pytest.fixture
def marked_up(cli, small_data):
    """Writes a report of training, explain and search, with awkward names of data and a model."""
    shutil.copytree(small_data, MARKUP)
    training = ["--mode=train", "--grid=e4m2,fp16", "--seed=0,1", "--batch-size=16"]
    cli("run", "--models=mlp", "--data", MARKUP, "--out=out", *training)
    for command in ("explain", "search"):
        cli(command, "--models=mlp", "--data", small_data, "--grid=e3m1/fp32,fp16", "--out=out")
    start_of_string = json.dumps(MARKUP).removesuffix('"')
    for path in Path("out").glob("[cf]*s/*.json"):  # the lists of cells, and the findings
        path.write_text(re.sub('"mlp|"fc1', lambda _: start_of_string, path.read_text()))
    return lambda kinds: cli("report", "out", f"--write={kinds}")


def test_a_name_full_of_markup_stays_text(marked_up):
    assert MARKUP in marked_up("csv,json,md,html,svg").out
    with Path("out/report.csv").open(newline="", encoding="utf-8") as file:
        assert {row["model"] for row in csv.DictReader(file)} == {f"'{MARKUP}"}
    (section,) = json.loads(Path("out/report.json").read_text())["sections"]
    assert section["rows"][0]["model"] == MARKUP
    escaped = r"=\<img src=x onerror=document.title=1\>\$a_b\$\\end{x}\|\[red\]\*\&%é雪"
    assert escaped in Path("out/report.md").read_text()
    assert "<img" not in Path("out/report.html").read_text()
    (heat_map,) = Path("out/figures").glob("*-heat-map.svg")
    texts = list(ElementTree.parse(heat_map).getroot().itertext())
    assert any(text.startswith("=<img src=x") and text.endswith("[red]*&%é雪") for text in texts)


@pytest.mark.skipif(not has_booktabs(), reason="needs Debian's texlive-latex-recommended")
def test_the_latex_compiles_alone_and_in_a_paper(marked_up):
    marked_up("tex,pdf")
    tables = [rf"\input{{tables/{path.stem}}}" for path in Path("out/tables").iterdir()]
    figures = [
        rf"\includegraphics{{figures/{p.name}}}\par" for p in Path("out/figures").glob("*.pdf")
    ]
    assert len(tables) > 4
    assert len(figures) == 10
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("out/paper.tex").write_text("\n".join([preamble, *tables, *figures, r"\end{document}"]))
    flags = ["-no-shell-escape", "-halt-on-error", "-interaction=batchmode"]
    for name in ("report", "paper"):
        done = subprocess.run(["pdflatex", *flags, name], cwd="out", capture_output=True)
        assert done.returncode == 0, Path(f"out/{name}.log").read_text(errors="replace")[-2000:]
    assert r"\textbackslash{}end\{x\}" in Path("out/report.tex").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")
def test_the_page_in_a_browser(marked_up, tmp_path):
    marked_up("html")
    page = tmp_path / "driven.html"
    page.write_text(Path("out/report.html").read_text().replace("</body>", f"{DRIVER}</body>"))
    quiet = "gpu quic background-networking component-update sync"
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet.split())]
    flags.append(f"--user-data-dir={tmp_path / 'profile'}")
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    seen = json.loads(html.unescape(re.search(r"\{.*\}", shown.stdout, re.DOTALL)[0]))
    up, down = seen["sorted"]
    assert up == sorted(down)
    assert up != down
    assert seen["title"] == "mpbench report"
    assert seen["images"] == 0
    assert seen["requests"] == 0
    assert seen["unexplained"] == []
    assert all(words in seen["text"] for words in (MARKUP, "Explain: ", "Search: ", "by epoch"))
    assert len(seen["plots"]) == 10
    assert min(seen["plots"]) > 50
