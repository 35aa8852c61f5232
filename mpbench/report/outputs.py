"""Writes a run's tables and reports, over earlier ones and never over anything else.

Beside the tables go copies of two files that the store keeps under each suite's id: the YAML file
that repeats the suite, and the description of the machine.
"""

from pathlib import Path

from mpbench.files import check_replaceable, write_text
from mpbench.report.contents import Report
from mpbench.report.files import as_csv, as_markdown
from mpbench.report.sections import Section
from mpbench.suite.store import Store

# How each kind of file starts, by its suffix.
_TABLE_SIGNATURES = {
    ".csv": rb"model,format,mode,dataset,seed,operands,product,sum,",
    ".json": rb'\{"version": \d+, "sections": ',
    ".md": rb"# Results\n(\Z|.*\n### Cells\n\n\| model \| format \| mode \|)",
    # The second form is that of 0.1.0.
    ".tex": rb"% Written by mpbench report\."
    rb"|\\documentclass\{article\}\n\\usepackage\[landscape,margin=1cm\]\{geometry\}\n",
    ".html": rb"<!DOCTYPE html>\n[^\n]*<title>mpbench report</title>",
    ".svg": rb"<!-- mpbench report -->\n<svg",
    ".pdf": rb"%PDF.*/Creator \(mpbench report\)\s*/Producer \(Matplotlib",
    ".png": rb"\x89PNG.{29}.{4}tEXtSoftware\x00mpbench report",
}
_TABLES = ("results.csv", "results.md")
_SUITE_FILE = "last-run.yaml"
_MACHINE_FILE = "machine.json"


def check_table_path(path: Path) -> None:
    """Raises InputError if writing a table or figure there would replace another kind of file."""
    kind = "figure" if path.suffix in (".svg", ".pdf", ".png") else "table"
    check_replaceable(path, _TABLE_SIGNATURES[path.suffix], f"a {kind} that mpbench wrote")


def check_run_folder(folder: Path) -> None:
    """Raises InputError if a run's files would replace any of the user's."""
    for name in _TABLES:
        check_table_path(folder / name)
    check_replaceable(
        folder / _SUITE_FILE, rb"grid:.*\ncalibration_samples: ", "a suite that mpbench wrote"
    )
    check_replaceable(
        folder / _MACHINE_FILE, rb'\{.*"kernels": .*"mpbench": ', "a file that mpbench wrote"
    )


def write_descriptions_early(store: Store, suite_id: str) -> None:
    """Copies both descriptions as a run starts, unless another suite's table is there."""
    last_run = store.folder / _SUITE_FILE
    has_table = any((store.folder / name).exists() for name in _TABLES)
    repeats = last_run.exists() and last_run.read_bytes() == store.suite_path(suite_id).read_bytes()
    if repeats or not has_table:
        _copy_suite_and_machine(store, suite_id)


def has_another_table(store: Store, suite_id: str) -> bool:
    """Tells whether the folder's tables are those of another suite."""
    last_run = store.folder / _SUITE_FILE
    if not last_run.exists() or not (store.folder / _TABLES[0]).exists():
        return False
    own_file = store.suite_path(suite_id)
    others = [path for path in own_file.parent.glob("*.yaml") if path != own_file]
    shown = last_run.read_bytes()
    return shown != own_file.read_bytes() and any(path.read_bytes() == shown for path in others)


def write_results(sections: list[Section], store: Store, suite_id: str) -> None:
    """Writes a suite's tables, and the files that describe them."""
    check_run_folder(store.folder)
    tables = as_csv(sections), as_markdown(Report(sections, []))
    # The old tables go first, so that a kill cannot leave them beside another suite's file.
    for name in _TABLES:
        (store.folder / name).unlink(missing_ok=True)
    _copy_suite_and_machine(store, suite_id)
    for name, table in zip(_TABLES, tables, strict=True):
        write_text(store.folder / name, table)


def _copy_suite_and_machine(store: Store, suite_id: str) -> None:
    copies = {_SUITE_FILE: store.suite_path(suite_id), _MACHINE_FILE: store.machine_path(suite_id)}
    for name, source in copies.items():
        if source.exists():
            write_text(store.folder / name, source.read_text(encoding="utf-8"))
