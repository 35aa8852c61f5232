"""Runs a suite's missing cells: in this process or in workers."""

import json

from mpbench.files import write_text
from mpbench.ops.float32 import strict_float32
from mpbench.suite.cells import complete
from mpbench.suite.ledger import Ledger, SuiteDisplay, digest_or_failure
from mpbench.suite.machine import describe_machine
from mpbench.suite.plan import Run
from mpbench.suite.starting_weights import StartingWeights
from mpbench.suite.workers import run_in_workers


def record_machine(run: Run) -> None:
    """Writes a description of this machine into the suite's output folder."""
    machine = describe_machine(run.device) | {"device": run.slots[0].hardware}
    write_text(run.store.machine_path(run.suite_id), json.dumps(machine, indent=2) + "\n")


def execute(run: Run, display: SuiteDisplay, isolates_gpu: bool = True) -> None:
    """Computes each cell of the run's shard that has no record to reuse.

    Some CUDA errors spoil their whole process, so with `isolates_gpu` a GPU's cells run in one that
    can be replaced. That one knows only what the suite names.
    """
    ledger = Ledger(run, display)
    isolates = isolates_gpu and run.device.type == "cuda"
    try:
        if run.config.jobs or run.config.timeout or len(run.slots) > 1 or isolates:
            run_in_workers(ledger)
        else:
            with strict_float32(run.device):
                _run_here(ledger)
    finally:
        ledger.save()


def _run_here(ledger: Ledger) -> None:
    for number in ledger.groups:
        group = ledger.run.group(number, ledger.display)
        weights = StartingWeights(group)
        for pending in ledger.enter(number, group, digest_or_failure(weights)):
            record = complete(weights, group.plan.entries[pending.entry], pending.identity)
            ledger.display.cell_ended(pending.cell, record, reused=False)
