"""What runs inside a worker process, and the messages that it sends to its parent."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from mpbench.errors import DisplayClosed, MpbenchError
from mpbench.ops.float32 import strict_float32
from mpbench.suite.cells import complete
from mpbench.suite.identity import identity_of
from mpbench.suite.keys import Config
from mpbench.suite.ledger import Failure, PendingCell, digest_or_failure
from mpbench.suite.machine import WorkerSlot, has_sticky_error
from mpbench.suite.plan import Run
from mpbench.suite.records import Record
from mpbench.suite.starting_weights import StartingWeights
from mpbench.training.loop import Advance


@dataclass(frozen=True)
class WeightsJob:
    """Asks for a group's weights to be fetched or trained. Its outcome is their digest."""

    group: int


Job = PendingCell | WeightsJob
Outcome = Record | str | Failure  # the str is a digest of weights


@dataclass(frozen=True)
class Began:
    """The worker has started up and taken its job, so the timeout runs from now."""


@dataclass(frozen=True)
class Said:
    """A line for the display."""

    text: str


@dataclass(frozen=True)
class Working:
    """The start of a progress bar."""

    what: str
    total: int


@dataclass(frozen=True)
class Advanced:
    """More parts of the progress bar's work are done."""

    count: int


@dataclass(frozen=True)
class Done:
    """The job has ended."""

    outcome: Outcome
    is_spoilt: bool  # whether a CUDA error would fail every later job of this process


@dataclass(frozen=True)
class Fatal:
    """A fault that no other cell would escape, such as a full disk."""

    cause: str


Message = Began | Said | Working | Advanced | Done | Fatal


class _Parent:
    """The worker's end of the pipe, and its display. It raises DisplayClosed after a hang-up."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def next_job(self) -> Job:
        try:
            job: Job = self._connection.recv()
        except (EOFError, ConnectionError):
            raise DisplayClosed from None
        return job

    def send(self, message: Message) -> None:
        try:
            self._connection.send(message)
        except ConnectionError:
            raise DisplayClosed from None

    def say(self, text: str) -> None:
        self.send(Said(text))

    @contextmanager
    def working(self, what: str, total: int) -> Iterator[Advance]:
        self.send(Working(what, total))
        yield lambda count: self.send(Advanced(count))


def serve(connection: Connection, config: Config, slot: WorkerSlot) -> None:
    """Does one job after another, until the parent hangs up."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    parent = _Parent(connection)
    with suppress(DisplayClosed):
        try:
            _do_jobs(parent, config, slot)
        except (MpbenchError, OSError) as error:
            parent.send(Fatal(str(error)))


def _do_jobs(parent: _Parent, config: Config, slot: WorkerSlot) -> None:
    run = Run.plan(config, [slot])
    last_group = None
    weights = None
    while True:
        job = parent.next_job()
        parent.send(Began())
        if weights is None or job.group != last_group:
            weights = StartingWeights(run.group(job.group, parent))
            last_group = job.group
        with strict_float32(slot.device):
            outcome = _perform(job, weights)
        parent.send(Done(outcome, is_spoilt=has_sticky_error(slot.device)))


def _perform(job: Job, weights: StartingWeights) -> Outcome:
    digest = digest_or_failure(weights)
    if isinstance(job, WeightsJob) or isinstance(digest, Failure):
        return digest
    entry = weights.group.plan.entries[job.entry]
    # The parent made the cell's key earlier, and the weights or the data may have changed since.
    if identity_of(weights.group, entry, digest).key != job.cell.key:
        return Failure("its weights or data changed while the suite was running; run it again")
    return complete(weights, entry, job.identity)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
