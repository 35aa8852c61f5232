"""Computes a checked suite, and writes its tables."""

from mpbench.files import write_text
from mpbench.report.outputs import (
    check_run_folder,
    has_another_table,
    write_descriptions_early,
    write_results,
)
from mpbench.report.sections import Section, read_sections
from mpbench.suite.ledger import SuiteDisplay
from mpbench.suite.plan import Run
from mpbench.suite.runner import execute, record_machine
from mpbench.suite.slurm import run_on_slurm


def describe_run(run: Run) -> None:
    """Writes the suite's file and the machine's, once it is clear that they replace no other."""
    check_run_folder(run.store.folder)
    write_text(run.store.suite_path(run.suite_id), run.config.as_yaml())
    if run.config.launcher == "local":
        record_machine(run)
    with run.store.locked("results"):
        write_descriptions_early(run.store, run.suite_id)


def replaces_table(run: Run) -> bool:
    """Tells whether saving the run's results will replace the table of another suite."""
    with run.store.locked("results"):
        return has_another_table(run.store, run.suite_id)


def compute_cells(run: Run, display: SuiteDisplay, isolates_gpu: bool) -> None:
    """Computes the missing cells, here or on Slurm. `isolates_gpu` is as for `execute`."""
    if run.config.launcher == "slurm":
        run_on_slurm(run, display)
    else:
        execute(run, display, isolates_gpu)


def save_results(run: Run) -> list[Section]:
    """Writes results.csv and results.md, and gives what is in them."""
    # Shards that end together take turns, so that the last table has all their rows.
    with run.store.locked("results"):
        sections = read_sections([run.store], run.suite_id)
        write_results(sections, run.store, run.suite_id)
    return sections
